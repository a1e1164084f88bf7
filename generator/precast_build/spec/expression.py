"""Integer expressions that the dispatcher evaluates, such as a grid size or a modelled time.

A pack holds them as postfix text: `N 31 + 32 /`. Division rounds down.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}


def combine(symbol: str, left: Any, right: Any) -> Any:
    """Computes with numbers, and builds an expression from anything else."""
    if isinstance(left, int) and isinstance(right, int):
        return OPERATORS[symbol](left, right)
    return Expression(f"{left} {right} {symbol}")


@dataclass(frozen=True)
class Expression:
    """Lets one Python formula serve both the generator (on ints) and the dispatcher (as text)."""

    postfix: str

    def __str__(self) -> str:
        return self.postfix

    def __add__(self, other: Any) -> Any:
        return combine("+", self, other)

    def __sub__(self, other: Any) -> Any:
        return combine("-", self, other)

    def __rsub__(self, other: Any) -> Any:
        return combine("-", other, self)

    def __mul__(self, other: Any) -> Any:
        return combine("*", self, other)

    def __floordiv__(self, other: Any) -> Any:
        return combine("/", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return combine("/", other, self)

    def __mod__(self, other: Any) -> Any:
        return combine("%", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """The quotient, rounded up, of ints or of any kind of expression."""
    return (dividend + (divisor - 1)) // divisor


def round_up(value: Any, multiple: Any) -> Any:
    return ceil_div(value, multiple) * multiple


def fold(postfix: str, leaf: Callable[[str], Any], join: Callable[[str, Any, Any], Any]) -> Any:
    """Gives each word to `leaf`, and each operator with the results of its sides to `join`."""
    stack: list[Any] = []
    for token in postfix.split():
        if token in OPERATORS:
            right, left = stack.pop(), stack.pop()
            stack.append(join(token, left, right))
        else:
            stack.append(leaf(token))
    (result,) = stack
    return result


def evaluate(postfix: str, variables: Mapping[str, int]) -> int:
    return int(fold(postfix, lambda t: variables[t] if t in variables else int(t), combine))


def names_in(postfix: str) -> list[str]:
    """The words of an expression that are neither numbers nor operators."""
    words = postfix.split()
    return [word for word in words if word not in OPERATORS and not word.lstrip("-").isdecimal()]


def readable(postfix: str) -> str:
    def join(symbol: str, left: str, right: str) -> str:
        return f"{symbol}({left}, {right})" if symbol.isalpha() else f"({left} {symbol} {right})"

    return str(fold(postfix, str, join))
