"""The three kinds of prompt, which are a text, messages and token ids, and their tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray

from precast._spec.errors import InputError
from precast.llm._chat import ChatTemplate
from precast.llm._tokenizer import Tokenizer

_KINDS = "a string, a list of messages or a list of token ids"


class Encoded(NamedTuple):
    ids: NDArray[np.int32]
    is_chat: bool


def is_one_prompt(prompts: object) -> bool:
    if isinstance(prompts, str):
        return True
    if not _is_list(prompts):
        raise InputError(
            f"prompts is a {type(prompts).__name__}: pass {_KINDS}, or a list of those"
        )
    first = next(iter(prompts), None)
    return isinstance(first, Mapping | Integral)


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocabulary: int

    def encode(self, prompt: object, chat: bool | None, variables: object) -> Encoded:
        if isinstance(prompt, str) and (self.template is not None if chat is None else chat):
            prompt = [{"role": "user", "content": prompt}]
        if _is_list(prompt) and len(prompt) > 0 and isinstance(prompt[0], Mapping):
            return Encoded(self._checked(self._chat(prompt, chat, variables)), is_chat=True)
        if variables:
            raise InputError("template_variables is given, but no template is used: leave it out")
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt)
        if not _is_list(prompt):
            raise InputError(f"it is a {type(prompt).__name__}: pass {_KINDS}")
        return Encoded(self._checked(prompt), is_chat=False)

    def _chat(self, messages: Sequence[Any], chat: bool | None, variables: object) -> list[int]:
        if self.template is None:
            raise InputError(
                "the model has no chat template: pass plain text, not messages or chat=True"
            )
        if chat is not None and not chat:
            raise InputError("messages need the chat template: leave chat=False out, or pass text")
        for message in messages:
            is_message = isinstance(message, Mapping) and isinstance(message.get("role"), str)
            if not is_message or not message.keys() & {"content", "tool_calls"}:
                raise InputError(f"a message is {message!r:.60}: pass a dict with role and content")
            parts = message.get("content")
            if isinstance(parts, list) and not all(map(_is_text_part, parts)):
                raise InputError("a message has a part that is not text: pass only text")
        if variables is not None and not isinstance(variables, Mapping):
            raise InputError(f"template_variables is a {type(variables).__name__}: pass a dict")
        return self.template.encode(messages, variables or {})

    def _checked(self, ids: Sequence[Any]) -> NDArray[np.int32]:
        if len(ids) == 0:
            raise InputError("it has no tokens: pass some text")
        for token in ids:
            if not isinstance(token, Integral) or not 0 <= int(token) < self.vocabulary:
                raise InputError(
                    f"it has the token {token!r:.60}, but the model's ids are 0 to "
                    f"{self.vocabulary - 1}: pass ids of this model's tokenizer"
                )
        return np.array(ids, np.int32)


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text"
