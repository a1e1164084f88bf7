"""Reads a catalog's values. Every error starts with the key at fault, and names the fix."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from typing import TypeVar

from precast_build.core.errors import BuildError
from precast_build.spec.catalog_text import as_toml

LARGEST_SIZE = 2**31 - 256  # still a 32-bit integer when rounded up to a whole tile

LONGEST_IDENTIFIER = 64

_COMPARED_CHARACTERS = 64  # of an unknown name, since comparing long ones is slow

_Item = TypeVar("_Item")


class Vocabulary:
    """The names that are valid in one place, and other spellings of them."""

    def __init__(
        self, noun: str, names: Iterable[str], aliases: Mapping[str, str] | None = None
    ) -> None:
        self.noun = noun
        self.names = unique(names)
        self.spellings = {name: name for name in self.names} | dict(aliases or {})

    def read(self, value: object, key: str) -> str:
        spelling = str(value).strip().lower()
        if isinstance(value, str) and spelling in self.spellings:
            return self.spellings[spelling]
        start = spelling[:_COMPARED_CHARACTERS]
        nearest = max(self.spellings, key=lambda known: SequenceMatcher(None, start, known).ratio())
        raise BuildError(
            f"{key}: unknown {self.noun} {as_toml(value)}; "
            f'did you mean "{self.spellings[nearest]}"? Valid: {", ".join(self.names)}'
        )


def unique(items: Iterable[_Item]) -> tuple[_Item, ...]:
    return tuple(dict.fromkeys(items))


def read_table(
    written: dict[str, object], prefix: str, keys: Vocabulary, required: Mapping[str, str]
) -> dict[str, object]:
    """The table under its canonical keys. `required` holds an example for each such key."""
    table: dict[str, object] = {}
    for spelling, value in written.items():
        key = prefix + (spelling if spelling.isprintable() else as_toml(spelling))
        name = keys.read(spelling, key)
        if name in table and table[name] != value:
            raise BuildError(f"{key}: conflicts with an earlier `{name}`; keep one")
        table[name] = value
    for name, example in required.items():
        if name not in table:
            raise BuildError(f"{prefix}{name}: missing; add {example}")
    return table


def read_list(
    value: object, key: str, read_item: Callable[[object, str], _Item]
) -> tuple[_Item, ...]:
    if not isinstance(value, list):
        return (read_item(value, key),)
    if not value:
        raise BuildError(f"{key}: the list is empty; give at least one value")
    return unique(read_item(item, f"{key}[{index}]") for index, item in enumerate(value))


def read_size(value: object, key: str, least: int = 1, most: int = LARGEST_SIZE) -> int:
    if type(value) is int and least <= value <= most:
        return value
    message = f"{key}: expected an integer from {least} to {most}, not {as_toml(value)}"
    with suppress(ValueError, OverflowError):  # only a finite number has a nearest size
        message += f"; did you mean {min(max(round(float(str(value))), least), most)}?"
    raise BuildError(message)


def read_identifier(value: object, key: str) -> str:
    """A name that Python and C both take. Its letter case counts."""
    pattern = rf"[A-Za-z][A-Za-z0-9_]{{0,{LONGEST_IDENTIFIER - 1}}}"
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise BuildError(
            f"{key}: {as_toml(value)} cannot be a name; start with a letter, and use up to "
            f"{LONGEST_IDENTIFIER} ASCII letters, digits and underscores"
        )
    if keyword.iskeyword(value):
        raise BuildError(f"{key}: {as_toml(value)} is a keyword of Python; choose another name")
    return value


def read_flag(value: object, key: str) -> bool:
    if type(value) is not bool:
        raise BuildError(f"{key}: expected true or false, not {as_toml(value)}")
    return value
