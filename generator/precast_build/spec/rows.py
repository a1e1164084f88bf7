"""Encodes the fields of a pack's index, and named tuples of them by their annotations.

An integer or a flag is an int64. Text is UTF-8 after its length. A tuple is a table: its length,
and then its rows. A field that may be None is a table of at most one row. A `Sequence` is a
table with the size of its rows in bytes after its length, so that a reader can put it off.
"""

from __future__ import annotations

import functools
import struct
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

INTEGER = struct.Struct("<q")

_Row = TypeVar("_Row")


def join(*fields: int | str | bytes) -> bytes:
    """The fields in turn. Bytes are already encoded."""
    parts = []
    for item in fields:
        if isinstance(item, str):
            item = join(len(item.encode())) + item.encode()
        parts.append(item if isinstance(item, bytes) else INTEGER.pack(item))
    return b"".join(parts)


def table(rows: Iterable[bytes]) -> bytes:
    encoded = list(rows)
    return join(len(encoded), *encoded)


def encode(value: Any, kind: Any) -> bytes:
    """`kind` is the value's annotation, such as `tuple[Operator, ...]`."""
    if kind in (int, bool, str):
        return join(value)
    if typing.get_origin(kind) is tuple:
        return table(encode(item, typing.get_args(kind)[0]) for item in value)
    if typing.get_origin(kind) is Sequence:
        rows = b"".join(encode(item, typing.get_args(kind)[0]) for item in value)
        return join(len(value), len(rows), rows)
    if _is_optional(kind):
        return table([] if value is None else [encode(value, typing.get_args(kind)[0])])
    return b"".join(map(encode, value, _field_kinds(kind)))


class Reader:
    """Malformed bytes raise ValueError or struct.error."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._at = 0

    def integer(self) -> int:
        (value,) = INTEGER.unpack_from(self._content, self._at)
        self._at += INTEGER.size
        return int(value)

    def sized(self) -> bytes:
        if (size := self.integer()) < 0:
            raise ValueError("a field has a negative length")
        self._at += size
        return self._content[self._at - size : self._at]

    def text(self) -> str:
        return self.sized().decode()

    def fields(self, kinds: str) -> list[Any]:
        """The next fields. `kinds` has an `i` for each integer, and a `t` for each text."""
        return [self.integer() if kind == "i" else self.text() for kind in kinds]

    def table(self, row: Callable[[], _Row]) -> list[_Row]:
        return [row() for _ in range(self.integer())]

    def decode(self, kind: Any) -> Any:
        """The inverse of `encode`."""
        return _decoder(kind)(self)

    def rest(self) -> bytes:
        return self._content[self._at :]


class _Deferred(Sequence[Any]):
    """A table that is decoded when a row is first wanted."""

    def __init__(self, row: Callable[[Reader], Any], reader: Reader) -> None:
        self._row, self._count, self._content = row, reader.integer(), reader.sized()

    @functools.cached_property
    def _rows(self) -> tuple[Any, ...]:
        reader = Reader(self._content)
        return tuple([self._row(reader) for _ in range(self._count)])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._rows == tuple(other)

    def __hash__(self) -> int:
        return hash(self._rows)


@functools.cache
def _decoder(kind: Any) -> Callable[[Reader], Any]:
    """Annotations are read once for each type, since a large pack has 100,000 fields."""
    if kind is int:
        return Reader.integer
    if kind is str:
        return Reader.text
    if kind is bool:
        return lambda reader: bool(reader.integer())
    if typing.get_origin(kind) is Sequence:
        return functools.partial(_Deferred, _decoder(typing.get_args(kind)[0]))
    if typing.get_origin(kind) is tuple or _is_optional(kind):
        row = _decoder(typing.get_args(kind)[0])

        def rows(reader: Reader) -> tuple[Any, ...]:
            return tuple([row(reader) for _ in range(reader.integer())])

        if _is_optional(kind):
            return lambda reader: next(iter(rows(reader)), None)
        return rows
    fields = [_decoder(item) for item in _field_kinds(kind)]
    return lambda reader: kind._make([field(reader) for field in fields])


def _is_optional(kind: Any) -> bool:
    return typing.get_origin(kind) in (types.UnionType, typing.Union)


@functools.cache
def _field_kinds(row: Any) -> tuple[Any, ...]:
    return tuple(typing.get_type_hints(row).values())
