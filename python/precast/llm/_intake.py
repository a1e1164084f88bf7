"""Checks a call's prompts and settings, and makes its requests. None of that needs the weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from precast._spec.errors import InputError, blaming
from precast.llm._detokenizer import Detokenizer
from precast.llm._options import as_size
from precast.llm._prompts import Encoder, is_one_prompt
from precast.llm._sampling import Sampling
from precast.llm._scheduler import Request

_USUAL_MAX_TOKENS = 256
_LEAST_USUAL_CACHE_TOKENS = 32768


@dataclass(frozen=True)
class Intake:
    encoder: Encoder
    sampling: Sampling  # the model's own
    model_context: int
    asked_cache_tokens: int | None

    @property
    def cache_tokens(self) -> int:
        return self.asked_cache_tokens or max(self.model_context, _LEAST_USUAL_CACHE_TOKENS)

    @property
    def context(self) -> int:
        return min(self.model_context, self.cache_tokens)

    def read(
        self,
        prompts: Any,
        *,
        max_tokens: int | None,
        stop: object,
        chat: bool | None,
        keep_special_tokens: bool,
        stop_tokens: object = None,
        template_variables: Mapping[str, Any] | None = None,
        **numbers: Any,
    ) -> tuple[list[Request], Sampling]:
        """The arguments are those of `Model.stream`."""
        sampling = self.sampling.for_call(numbers, stop, stop_tokens)
        if max_tokens is not None:
            max_tokens = as_size(max_tokens, "max_tokens")
        requests = []
        for number, prompt in enumerate([prompts] if is_one_prompt(prompts) else prompts):
            with blaming(f"prompt {number}"):
                ids, is_chat = self.encoder.encode(prompt, chat, template_variables)
                self.check_fit(len(ids), max_tokens or 1)
            count = max_tokens or min(_USUAL_MAX_TOKENS, self.context - len(ids))
            continued = [] if is_chat else ids.tolist()
            text = Detokenizer(
                self.encoder.tokenizer, continued, sampling.stop, keep_special_tokens
            )
            requests.append(Request(number, ids, count, text))
        return requests, sampling

    def check_fit(self, prompt_tokens: int, new_tokens: int) -> None:
        if prompt_tokens + new_tokens <= self.context:
            return
        is_cache = self.context < self.model_context
        limit = "cache_tokens" if is_cache else "the model's context"
        room = self.context - prompt_tokens
        fix = f"lower max_tokens to {room}" if room > 0 else "shorten the prompt"
        raise InputError(
            f"its {prompt_tokens} tokens and {new_tokens} new ones do not fit, since {limit} is "
            f"{self.context}: {fix}{', or raise cache_tokens' if is_cache else ''}"
        )
