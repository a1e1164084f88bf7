"""The model that `load` returns."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._spec.errors import InputError, blaming
from precast.llm._buffers import Buffers, Capacity, pages_for
from precast.llm._description import Decoder
from precast.llm._detokenizer import Detokenizer
from precast.llm._layers import Weights
from precast.llm._options import Options, as_size
from precast.llm._prompts import Encoder, is_one_prompt
from precast.llm._sampling import Sampling
from precast.llm._scheduler import STEP_TOKENS, Piece, Request, Scheduler, capacity_for
from precast.llm._step import Steps

_USUAL_MAX_TOKENS = 256
_LEAST_USUAL_CACHE_TOKENS = 32768


class Model:
    """A decoder with its tokenizer. Calls share nothing but the weights, so they may overlap."""

    def __init__(
        self,
        decoder: Decoder,
        weights: Weights,
        encoder: Encoder,
        sampling: Sampling,
        options: Options,
    ) -> None:
        self._decoder, self._weights, self._encoder = decoder, weights, encoder
        self._sampling, self._max_batch = sampling, options.max_batch
        self._cache_tokens = options.cache_tokens or max(decoder.context, _LEAST_USUAL_CACHE_TOKENS)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its new text may have together."""
        return min(self._decoder.context, self._cache_tokens)

    def generate(self, prompts: Any, **settings: Any) -> Any:
        """The new text for one prompt, or a list of texts for a list. See `stream` for settings."""
        pieces = self.stream(prompts, **settings)
        is_one = is_one_prompt(prompts)
        texts = [io.StringIO() for _ in range(1 if is_one else len(prompts))]
        for piece in pieces:
            texts[piece.prompt].write(piece.text)
        return texts[0].getvalue() if is_one else [text.getvalue() for text in texts]

    def stream(
        self,
        prompts: Any,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        stop_tokens: Sequence[int] | None = None,
        chat: bool | None = None,
        template_variables: Mapping[str, Any] | None = None,
        keep_special_tokens: bool = False,
    ) -> Iterator[Piece]:
        """A piece for each new token, with its `prompt`'s number, `token`, `text` and `finish`.

        A prompt is a string, a list of messages or a list of token ids. Every prompt is checked
        before this returns. A setting that is left out has the model's own value.

        Args:
            max_tokens: The most new tokens for each prompt. Left out, it is 256 or what fits.
            temperature: 0 takes the likeliest token. This and the next three are as in `sample`.
            seed: Prompt i draws with `seed + i`. Left out, it is random.
            stop: Strings at which a text ends. They are not a part of it.
            stop_tokens: The ids at which a text ends, in place of the model's.
            chat: Whether a string is a user's message. Left out, it is if there is a template.
            template_variables: More values for the chat template, such as `enable_thinking`.
            keep_special_tokens: Whether the text shows special tokens.
        """
        numbers = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        numbers["repetition_penalty"] = repetition_penalty
        sampling = self._sampling.for_call(numbers, stop, stop_tokens)
        if max_tokens is not None:
            max_tokens = as_size(max_tokens, "max_tokens")
        requests = []
        for number, prompt in enumerate([prompts] if is_one_prompt(prompts) else prompts):
            with blaming(f"prompt {number}"):
                ids, is_chat = self._encoder.encode(prompt, chat, template_variables)
                self._check_fit(len(ids), max_tokens or 1)
            count = max_tokens or min(_USUAL_MAX_TOKENS, self.context - len(ids))
            continued = [] if is_chat else ids.tolist()
            text = Detokenizer(
                self._encoder.tokenizer, continued, sampling.stop, keep_special_tokens
            )
            requests.append(Request(number, ids, count, text))
        if not requests:
            return iter(())
        capacity = capacity_for(requests, self._max_batch, self._cache_tokens)
        return Scheduler(self._steps(capacity, sampling), requests, sampling).pieces()

    def encode(
        self,
        prompt: Any,
        *,
        chat: bool | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The token ids that the model reads for one prompt."""
        with blaming("prompt"):
            return list(self._encoder.encode(prompt, chat, template_variables).ids.tolist())

    def logits(self, prompt: Any) -> NDArray[np.float32]:
        """The logits [tokens, vocabulary] after each token of one prompt."""
        ids = self.encode(prompt)
        with blaming("prompt"):
            self._check_fit(len(ids), 0)
        size, pages = min(len(ids), STEP_TOKENS), pages_for(len(ids))
        # A step has logits for each of its sequences. All but the first are empty here, and each
        # points at another token of that one.
        capacity = Capacity(tokens=size, sequences=size, length=len(ids), pages=pages)
        steps = self._steps(capacity, Sampling())
        buffers, logits = steps.buffers, np.empty((len(ids), self._decoder.vocabulary), np.float32)
        buffers.page_table[0], buffers.last_tokens[:] = np.arange(pages), np.arange(size)
        for start in range(0, len(ids), size):
            count = len(chunk := ids[start : start + size])
            buffers.tokens[:count], buffers.query_starts[1:] = chunk, count
            buffers.lengths[0] = start + count
            steps.run(count, count)
            logits[start : start + count] = buffers.logits[:count]
        return logits

    def _check_fit(self, prompt_tokens: int, new_tokens: int) -> None:
        if prompt_tokens + new_tokens <= self.context:
            return
        is_cache = self.context < self._decoder.context
        limit = "cache_tokens" if is_cache else "the model's context"
        room = self.context - prompt_tokens
        fix = f"lower max_tokens to {room}" if room > 0 else "shorten the prompt"
        raise InputError(
            f"its {prompt_tokens} tokens and {new_tokens} new ones do not fit, since {limit} is "
            f"{self.context}: {fix}{', or raise cache_tokens' if is_cache else ''}"
        )

    def _steps(self, capacity: Capacity, sampling: Sampling) -> Steps:
        buffers = Buffers(self._decoder, self._weights, capacity)
        return Steps(self._decoder, self._weights, buffers, sampling)

    def __repr__(self) -> str:
        layers, dtype = len(self._decoder.blocks), self._weights.dtype
        return f"<decoder of {layers} layers in {dtype} on the CPU, for {self.context} tokens>"
