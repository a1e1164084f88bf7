"""Reads a formula's table. Every word is checked, since the words become a kernel's source."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import Vocabulary, read_identifier, read_table
from precast_build.operators.formula.formula import (
    BOOL,
    COMPARISONS,
    DTYPES,
    FLOAT,
    INDEX,
    INTEGER,
    OPERATIONS,
    REDUCTIONS,
    TYPES,
    Formula,
    Input,
    Step,
)
from precast_build.spec.catalog_text import as_toml
from precast_build.spec.expression import fold
from precast_build.spec.signature import MOST_OPERANDS, MOST_SIZES

_KEYS = ("kind", "name", "dtype", "sizes", "inputs", "axes", "windows", "steps")
_ADVICE = "have Precast write the catalog again"


def read_formula(written: dict[str, object], key: str) -> Formula:
    # A formula has one kernel for all sizes, so its `cases` only show where it was met.
    keys = Vocabulary("key", (*_KEYS, "cases", "check"))
    required = dict.fromkeys(_KEYS[1:], f"it, or {_ADVICE}")
    table: dict[str, Any] = read_table(written, f"{key}.", keys, required)

    def each(name: str, read: Callable[[Any], Any], most: int | None = None) -> tuple[Any, ...]:
        if not isinstance(table[name], list) or len(table[name][:most]) < len(table[name]):
            raise BuildError(f"{key}.{name}: expected a shorter list; {_ADVICE}")
        found = []
        for place, item in enumerate(table[name]):
            try:
                found.append(read(item))
            except (ValueError, LookupError, TypeError, AttributeError):
                message = f"{key}.{name}[{place}]: {as_toml(item)} is not valid here; {_ADVICE}"
                raise BuildError(message) from None
        return tuple(found)

    reader = _Reader(each("sizes", _size_name, MOST_SIZES))
    reader.inputs = each("inputs", reader.input, MOST_OPERANDS - 1)
    axes, windows = each("axes", reader.size), each("windows", reader.size)
    reader.name_axes(len(axes), len(windows))
    steps = each("steps", reader.step)
    dtype = Vocabulary("dtype", DTYPES).read(table["dtype"], f"{key}.dtype")
    if not (axes and steps and steps[-1].type == DTYPES[dtype]) or steps[-1].axes & reader.windows:
        raise BuildError(f"{key}.steps: the last step is no element of y; {_ADVICE}")
    name = read_identifier(table["name"], f"{key}.name")
    is_check = table.get("check") is True
    formula = Formula(name, dtype, reader.sizes, reader.inputs, axes, windows, steps, is_check)
    if "check" in table and not (is_check and dtype == "bool" and not formula.reduces_rows):
        raise BuildError(f"{key}.check: this formula cannot be a check; {_ADVICE}")
    return formula


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _size_name(word: str) -> str:
    _require(re.fullmatch("s[0-9]{1,4}", word))
    return word


class _Reader:
    """Its methods raise one of Python's plain errors for anything that is not valid."""

    def __init__(self, sizes: tuple[str, ...]) -> None:
        self.sizes = sizes
        self.inputs: tuple[Input, ...] = ()
        self.windows: frozenset[str] = frozenset()
        self._axes: list[str] = []
        self._steps: list[Step] = []

    def name_axes(self, axes: int, windows: int) -> None:
        self._axes = [f"i{number}" for number in range(axes)]
        self.windows = frozenset(f"k{number}" for number in range(windows))

    def size(self, postfix: str) -> str:
        def leaf(word: str) -> str:
            return word if word in self.sizes else str(int(word))

        return str(fold(postfix, leaf, lambda symbol, left, right: f"{left} {right} {symbol}"))

    def input(self, pair: Sequence[str]) -> Input:
        dtype, elements = pair
        _require(dtype in DTYPES)
        return Input(dtype, self.size(elements))

    def step(self, words: Sequence[str]) -> Step:
        step = self._read(*words)
        if step.operation not in ("index", *REDUCTIONS):
            axes = (self._steps[number].axes for number in step.arguments)
            step = step._replace(axes=frozenset().union(*axes))
        self._steps.append(step)
        return step

    def _read(self, operation: str, first: str, *others: str) -> Step:
        if operation == "number":
            (text,) = others
            _require(first in TYPES)
            return Step(operation, first, word=repr(float(text) if first == FLOAT else int(text)))
        if operation == "index":
            return self._index(first, others)
        if operation in OPERATIONS or operation == "where":
            return self._operation(operation, tuple(map(self._number, (first, *others))))
        (number,) = map(self._number, others)
        source = self._steps[number]
        if operation == "load":
            _require(source.type == INDEX and first.isdecimal())
            return Step(
                operation, DTYPES[self.inputs[int(first)].dtype], (number,), str(int(first))
            )
        if operation == "to":
            _require(first in TYPES)
            return Step(operation, first, (number,))
        if operation == "round":
            _require(DTYPES[first] == source.type != BOOL)
            return Step(operation, source.type, (number,), first)
        _require(operation in REDUCTIONS and source.type in (FLOAT, INTEGER))
        is_of_row = first == self._axes[-1] and not source.axes & self.windows
        _require(is_of_row or first in self.windows)
        return Step(operation, source.type, (number,), first, axes=source.axes - {first})

    def _number(self, word: str) -> int:
        _require(re.fullmatch("v(0|[1-9][0-9]*)", word) and int(word[1:]) < len(self._steps))
        return int(word[1:])

    def _index(self, offset: str, words: Sequence[str]) -> Step:
        terms = tuple(zip(words[::2], map(self.size, words[1::2]), strict=True))
        axes = {name for name, _ in terms if name in self._axes or name in self.windows}
        arguments = tuple(self._number(name) for name, _ in terms if name not in axes)
        _require(len(dict(terms)) == len(terms))
        for number in arguments:
            _require(self._steps[number].type == INDEX)
            axes |= self._steps[number].axes
        return Step("index", INDEX, arguments, self.size(offset), terms, frozenset(axes))

    def _operation(self, operation: str, arguments: tuple[int, ...]) -> Step:
        types = [self._steps[number].type for number in arguments]
        if operation == "where":
            _require(len(types) == 3 and types[0] == BOOL and types[1] == types[2])
            return Step(operation, types[1], arguments)
        count, allowed = OPERATIONS[operation]
        _require(types == [types[0]] * count and types[0] in allowed)
        return Step(operation, BOOL if operation in COMPARISONS else types[0], arguments)
