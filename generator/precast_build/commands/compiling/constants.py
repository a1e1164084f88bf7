"""The constants that a model file stores. Equal bytes are stored once."""

from __future__ import annotations

import hashlib
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

from precast_build.core.errors import BuildError
from precast_build.spec.dtypes import OPERAND_BYTES
from precast_build.spec.expression import evaluate
from precast_build.spec.model_file import Section
from precast_build.spec.model_graph import CONSTANTS_FILE, Buffer

_PIECE_BYTES = 2**22
_LARGEST = {"float16": 65504.0, "bfloat16": math.ldexp(255, 120)}

Pieces = Callable[[], Iterator[bytes]]


class Constants:
    """It holds no large constant in memory, and so reads each again to write it."""

    def __init__(self, source: BinaryIO) -> None:
        self.sections: list[Section] = []
        self._source = source
        self._contents: list[Pieces] = []
        self._rows: dict[bytes, int] = {}  # by a hash of the content
        self._known: dict[Buffer, int] = {}

    def row_of(self, buffer: Buffer) -> int:
        if buffer not in self._known:
            self._known[buffer] = self._add(partial(self._pieces, buffer))
        return self._known[buffer]

    def row_of_narrowed(self, buffer: Buffer, dtype: str) -> int | None:
        """A float32 constant in a 16-bit type, or None if a value is beyond that type's range."""
        content = b"".join(self._pieces(buffer))
        values = [value for (value,) in struct.iter_unpack("<f", content)]
        if not all(abs(value) <= _LARGEST[dtype] for value in values):
            return None
        if dtype == "float16":
            narrowed = struct.pack(f"<{len(values)}e", *values)
        else:
            words = [word for (word,) in struct.iter_unpack("<I", content)]
            to_nearest_even = [(word + 0x7FFF + (word >> 16) % 2) >> 16 for word in words]
            narrowed = struct.pack(f"<{len(words)}H", *to_nearest_even)
        return self._add(lambda: iter([narrowed]))

    def write(self, file: BinaryIO) -> None:
        for pieces in self._contents:
            file.writelines(pieces())

    def _add(self, pieces: Pieces) -> int:
        digest, size, checksum = hashlib.sha256(), 0, 0
        for piece in pieces():
            digest.update(piece)
            size, checksum = size + len(piece), zlib.crc32(piece, checksum)
        row = self._rows.setdefault(digest.digest(), len(self.sections))
        if row == len(self.sections):
            self.sections.append(Section(size, checksum))
            self._contents.append(pieces)
        return row

    def _pieces(self, buffer: Buffer) -> Iterator[bytes]:
        assert buffer.start is not None
        end = buffer.start + evaluate(buffer.count, {}) * OPERAND_BYTES[buffer.dtype]
        for start in range(buffer.start, end, _PIECE_BYTES):
            size = min(end - start, _PIECE_BYTES)
            if len(piece := os.pread(self._source.fileno(), size, start)) != size:
                raise BuildError(f"{CONSTANTS_FILE} ends too soon")
            yield piece
