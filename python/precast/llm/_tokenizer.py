"""A model's tokenizer, and how it is read from a tokenizer.json."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from precast._spec.errors import InputError
from precast._spec.quantization import read_json

FILES = ("tokenizer.json", "special_tokens_map.json")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as that") from error


def read_optional_json(path: Path) -> dict[str, Any]:
    """A broken link counts as a file, so that reading it names the cause."""
    return read_json(path) if path.exists() or path.is_symlink() else {}


def read_tokenizer(folder: Path) -> Tokenizer:
    if not (path := folder / "tokenizer.json").exists():
        raise InputError(
            f"{path} is missing: copy the model's there, or write it with transformers' "
            "AutoTokenizer.from_pretrained(model).save_pretrained(folder)"
        )
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # which is all that the library raises
        raise InputError(
            f"{path} cannot be read ({error}): download it again, or upgrade tokenizers"
        ) from error
    # A file may keep these from training, and they would silently change a prompt.
    backend.no_truncation()
    backend.no_padding()
    settings = read_optional_json(folder / "tokenizer_config.json")
    named = _named_tokens(read_optional_json(folder / "special_tokens_map.json"))
    return Tokenizer(backend, settings, named | _named_tokens(settings))


class Tokenizer:
    def __init__(
        self, backend: Any, settings: dict[str, Any], named_tokens: dict[str, str]
    ) -> None:
        self._tokenizer, self.settings, self.named_tokens = backend, settings, named_tokens
        added = self._tokenizer.get_added_tokens_decoder()
        special = {number: token.content for number, token in added.items() if token.special}
        self.special_ids: frozenset[int] = frozenset(special)
        self.special_texts: tuple[str, ...] = tuple(special.values())

    @property
    def end_token(self) -> int | None:
        text = self.named_tokens.get("eos_token")
        return None if text is None else self._tokenizer.token_to_id(text)

    def encode(self, text: str) -> list[int]:
        """With the tokens that the model wants around a plain text, such as its first."""
        return list(self._tokenizer.encode(_whole(text)).ids)

    def encode_chat(self, text: str, quoted: Sequence[int]) -> list[int]:
        """A special token at one of the sorted places `quoted` is encoded as ordinary text."""
        encoding = self._tokenizer.encode(_whole(text), add_special_tokens=False)
        ids: list[int] = []
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self.special_ids and bisect_left(quoted, start) < bisect_left(quoted, stop):
                ids += self._literal.encode(text[start:stop], add_special_tokens=False).ids
            else:
                ids.append(token)
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    @cached_property
    def _literal(self) -> Any:
        literal = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        literal.encode_special_tokens = True
        return literal


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Such as `bos_token`. A file holds each as its text, or as an object with `content`."""
    texts = {n: v.get("content") if isinstance(v, dict) else v for n, v in settings.items()}
    return {n: text for n, text in texts.items() if n.endswith("_token") and isinstance(text, str)}


def _whole(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode at character {error.start}: pass it as UTF-8"
        ) from None
    return text
