"""Writes out what one of transformers' mask functions computes, so that two can be compared.

They are closures, into which torch.compile cannot look. Comparing their results instead would take
time and memory for each pair of tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class _Term:
    """It stands for an index, and has only the operations that a sliding window needs."""

    device = None

    def __init__(self, text: str) -> None:
        self.text = text

    def _with(self, sign: str, other: _Term | int) -> _Term:
        return _Term(f"({self.text} {sign} {other.text if isinstance(other, _Term) else other})")

    def __sub__(self, other: _Term | int) -> _Term:
        return self._with("-", other)

    def __gt__(self, other: _Term | int) -> _Term:
        return self._with(">", other)

    def __ge__(self, other: _Term | int) -> _Term:
        return self._with(">=", other)

    def __le__(self, other: _Term | int) -> _Term:
        return self._with("<=", other)

    def __and__(self, other: _Term) -> _Term:
        return self._with("&", other)

    def __abs__(self) -> _Term:
        return _Term(f"|{self.text}|")

    def new_ones(self, *arguments: Any, **options: Any) -> _Term:
        return _Term("1")

    def to(self, device: None) -> _Term:
        return self


def formula_of(function: Callable[..., Any]) -> str | None:
    """None for a function that does anything else, such as reading a tensor."""
    try:
        text: str = function(_Term("batch"), _Term("head"), _Term("query"), _Term("key")).text
    except (AttributeError, IndexError, TypeError):
        return None
    return text
