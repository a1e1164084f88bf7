"""Turns tokens into text as they come, without showing half a character or a stop string."""

from __future__ import annotations

from collections.abc import Sequence

from precast.llm._tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_MOST_PENDING = 64


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        continued: Sequence[int],
        stop: Sequence[str],
        keeps_special_tokens: bool,
    ) -> None:
        """`continued` has the tokens of a text that the new ones go on with."""
        self.has_stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        self._hidden = frozenset() if keeps_special_tokens else tokenizer.special_ids
        self._pending: list[int] = []  # tokens that end inside a character
        self._held = ""  # text that may be the start of a stop string
        # A token's text can depend on the one before it, as a leading space does.
        last = [token for token in continued[-_LONGEST_CHARACTER:] if token not in self._hidden]
        endings = (last[-count:] for count in range(1, len(last) + 1))
        self._context = next((e for e in endings if _BROKEN not in tokenizer.decode(e)), [])

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(_BROKEN) and len(self._pending) < _MOST_PENDING:
            return ""
        self._context, self._pending = self._pending, []
        return self._release(text)

    def rest(self) -> str:
        """What is still held back when the text ends."""
        if self.has_stopped:
            return ""
        text = self._release(self._pending_text())
        return text + self._held

    def _pending_text(self) -> str:
        before = self._tokenizer.decode(self._context)
        after = self._tokenizer.decode(self._context + self._pending)
        if after.startswith(before):
            return after[len(before) :]
        return self._tokenizer.decode(self._pending)  # A stray byte has spoilt those before it.

    def _release(self, text: str) -> str:
        text = self._held + text
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)]
        cut = next(
            (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stop)),
            len(text),
        )
        self._held = text[cut:]
        return text[:cut]
