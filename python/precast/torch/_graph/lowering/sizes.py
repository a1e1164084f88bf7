"""A size is an int, or a sympy expression over the program's dynamic dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from precast._spec.signature import LARGEST_INT32

Size = Any
Shape = tuple[Size, ...]

_SYMBOLS = {"Add": "+", "Mul": "*", "Min": "min", "Max": "max"}
_SYMBOLS |= {"FloorDiv": "/", "CleanDiv": "/", "Mod": "%", "PythonMod": "%"}
_ROUNDINGS = ("TruncToInt", "FloorToInt", "CeilToInt")
_LARGEST_DENOMINATOR = 1024
_LARGEST_LEAST = 256


class Unsupported(Exception):
    """Says why an operator cannot be compiled."""


def tidy(size: Size) -> Size:
    """The form in which equal sizes compare as equal."""
    if isinstance(size, int):
        return size
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    return tidy(math.prod(sizes))


def quotient(size: Size, divisor: Size) -> Size:
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    return tidy(functions.FloorDiv(sympy.sympify(size), sympy.sympify(divisor)))


def is_natural(size: Size) -> bool:
    """Whether it is sure not to be negative."""
    size = tidy(size)
    return bool(size >= 0 if isinstance(size, int) else size.is_nonnegative)


def is_multiple(size: Size, divisor: int) -> bool:
    return bool(size % divisor == 0 if isinstance(size, int) else tidy(size / divisor).is_integer)


def symbols_in(*sizes: Size) -> set[Any]:
    return {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}


def at(size: Size, values: Mapping[Any, int]) -> int:
    return size if isinstance(size, int) else int(size.xreplace(values))


def postfix(size: Size) -> str:
    if isinstance(size, int) or size.is_Integer or size.is_Symbol:
        return str(size)
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        symbol, parts = "*", [size.base] * int(size.exp)
    elif type(size).__name__ in _SYMBOLS:
        symbol, parts = _SYMBOLS[type(size).__name__], size.args
    else:
        raise Unsupported(f"the size {size} is more than whole-number arithmetic")
    return functools.reduce(lambda left, right: f"{left} {right} {symbol}", map(postfix, parts))


def dense_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass
class Range:
    least: int
    most: int | None
    usual: int


class Dimensions:
    """The range of each symbol."""

    def __init__(self, ranges: dict[Any, Range]) -> None:
        self.ranges = ranges
        self.usual = {symbol: item.usual for symbol, item in ranges.items()}

    def bounds(self, expression: Any, least: int = 1) -> Any:
        """With no dimension under `least`."""
        ranges = {
            symbol: ValueRanges(max(item.least, least), item.most or LARGEST_INT32)
            for symbol, item in self.ranges.items()
            if symbol in symbols_in(expression)
        }
        return bound_sympy(expression, ranges)

    def most(self, size: Size) -> int:
        """No array has more than LARGEST_INT32 elements."""
        return int(size if isinstance(size, int) else min(self.bounds(size).upper, LARGEST_INT32))

    def leasts_for(self, condition: Any) -> list[tuple[Any, int]] | None:
        """The least sizes that would ensure it, such as 3 for `(s0 + 1) // 2 != 1`, if any do."""
        if self.bounds(condition, least=2).lower:
            return []
        symbols = sorted(symbols_in(condition), key=str)
        for least in range(3, min([_LARGEST_LEAST, *(self.usual[s] for s in symbols)]) + 1):
            if self.bounds(condition, least).lower:
                return [(symbol, least) for symbol in symbols]
        return None

    def raise_least(self, symbol: Any, least: int) -> None:
        item = self.ranges[symbol]
        item.least, item.usual = max(item.least, least), max(item.usual, least)

    def require_natural(self, size: Size) -> None:
        """Tracing assumes that no dimension is 1. Where that matters, calls may not pass 1."""
        if (
            symbols_in(size := tidy(size))
            and self.bounds(size).lower < 0 <= self.bounds(size, 2).lower
        ):
            for symbol in symbols_in(size):
                self.raise_least(symbol, 2)


def _as_fraction(number: Any) -> tuple[Size, Size] | None:
    """Of sizes, if no rounding of floats can move the number past a whole one."""
    factor, rest = number.as_coeff_Mul()
    if type(rest).__name__ == "IntTrueDiv" and factor == 1:
        return tuple(rest.args)
    above, below = float(factor).as_integer_ratio()
    if type(rest).__name__ == "ToFloat" and below <= _LARGEST_DENOMINATOR:
        return above * rest.args[0], below
    return None


def _in_wholes(rounding: Any) -> Any:
    """Such as `int(size * 0.5)` or `math.ceil(size / 8)`, as a division of whole numbers."""
    if (fraction := _as_fraction(rounding.args[0])) is None:
        return rounding
    above, below = fraction
    name = type(rounding).__name__
    if name == "TruncToInt" and not is_natural(above):
        return rounding
    return sympy.sympify(quotient(above + below - 1 if name == "CeilToInt" else above, below))


def read_size(number: Any, symbols: Mapping[Any, Any]) -> Any:
    """A traced number in the program's own symbols, which `symbols` gives for the trace's."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    expression = number.node.expr
    if not expression.free_symbols <= symbols.keys():
        raise Unsupported("a size or a number depends on the values of a tensor")
    expression = expression.xreplace(symbols)
    if isinstance(expression, sympy.Basic):
        expression = expression.replace(lambda part: type(part).__name__ in _ROUNDINGS, _in_wholes)
    return tidy(expression) if isinstance(number, torch.SymInt) else expression
