"""Reads the names that a user's operator declares, and the values of its attributes and knobs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import read_identifier, read_list
from precast_build.operators.custom.expressions import FUNCTIONS
from precast_build.spec.catalog_text import as_toml
from precast_build.spec.checks import RANDOM_NAME
from precast_build.spec.signature import RESERVED_NAMES

Value = bool | int | float | str
Values = tuple[tuple[str, Value], ...]  # one value for each attribute, or for each knob
Choices = Mapping[str, tuple[Value, ...]]

_TAKEN = (*RESERVED_NAMES, *FUNCTIONS, RANDOM_NAME, "int64", "dtype", "name")


class Names:
    """The names of one operator. Expressions and calls share them all, so no two may be alike."""

    def __init__(self) -> None:
        self._nouns: dict[str, str] = {}

    def declare(self, name: object, key: str, noun: str) -> str:
        name = read_identifier(name, key)
        if name in _TAKEN:
            raise BuildError(f"{key}: `{name}` has a meaning of its own; choose another name")
        if name in self._nouns:
            raise BuildError(f"{key}: `{name}` is already {self._nouns[name]}; choose another name")
        self._nouns[name] = noun
        return name

    def declare_all(self, value: object, key: str, noun: str, most: int) -> dict[str, object]:
        """Declares the keys of a table, and returns the table."""
        if not isinstance(value, dict):
            raise BuildError(f"{key}: expected {{ NAME = ... }}, not {as_toml(value)}")
        if len(value) > most:
            raise BuildError(f"{key}: there are {len(value)}, and the limit is {most}; use fewer")
        for name in value:
            self.declare(name, f"{key}.{name}", noun)
        return value


def read_choices(table: Mapping[str, object], key: str) -> dict[str, tuple[Value, ...]]:
    return {name: read_list(value, f"{key}.{name}", _read_value) for name, value in table.items()}


def combinations(choices: Choices, key: str, most: int) -> list[Values]:
    """Every combination of the values. The first has each name's first."""
    if (count := math.prod(map(len, choices.values()))) > most:
        raise BuildError(
            f"{key}: the values make {count:,} combinations, and the limit is {most:,}; list fewer"
        )
    return [tuple(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def integers_of(values: Values) -> dict[str, int]:
    """The values that an expression can use. A flag is 0 or 1."""
    return {name: int(value) for name, value in values if isinstance(value, int)}


def described(values: Values) -> str:
    return ", ".join(f"{name} = {as_toml(value)}" for name, value in values)


def _read_value(value: object, key: str) -> Value:
    if isinstance(value, str):
        return read_identifier(value, key)
    if isinstance(value, int | float) and abs(value) < 2**63:
        return value
    raise BuildError(f"{key}: expected a number, true, false or a word, not {as_toml(value)}")
