"""Parses the header of a GGUF file, with every count checked before it is used.

The `gguf` package gives the types and their sizes. Its `GGUFReader` is not used, because it makes
an array for each element that a count claims, even beyond the end of the file.
"""

import math
import os
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, Keys

from precast._spec.errors import InputError, UnsupportedError
from precast.checkpoints._files import GGUF_MAGIC

Value = bool | int | float | str

_VERSIONS = (2, 3)
_LARGEST_HEADER = 100_000_000  # bytes
_LONGEST_NAME = 1024
_MOST_AXES = 4
# The fewest bytes of a key with its value, and of a tensor's description.
_SMALLEST_PAIR, _SMALLEST_TENSOR = 13, 24

_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")
_NUMBERS: dict[int, struct.Struct] = {
    GGUFValueType.BOOL: struct.Struct("<?"),
    GGUFValueType.INT8: struct.Struct("<b"),
    GGUFValueType.INT16: struct.Struct("<h"),
    GGUFValueType.INT32: struct.Struct("<i"),
    GGUFValueType.INT64: struct.Struct("<q"),
    GGUFValueType.UINT8: struct.Struct("<B"),
    GGUFValueType.UINT16: struct.Struct("<H"),
    GGUFValueType.UINT32: _UINT32,
    GGUFValueType.UINT64: _UINT64,
    GGUFValueType.FLOAT32: struct.Struct("<f"),
    GGUFValueType.FLOAT64: struct.Struct("<d"),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    type_name: str  # such as "Q4_K", or "number 99" if the package does not know it
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    offset: int  # from the end of the padded header
    size: int  # 0 for an unknown type, as is `block_bytes`
    block_bytes: int


class Header:
    """A file's metadata without its arrays, and its tensors, which all lie within the file."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        cursor = _Cursor(path, file)
        _check_format(cursor)
        tensor_count = cursor.count(_SMALLEST_TENSOR)
        self.metadata, self._array_places = _read_metadata(cursor)
        self.tensors: dict[str, Tensor] = {}
        for _ in range(tensor_count):
            tensor = _read_tensor(cursor)
            if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                raise cursor.damaged(f"it has two tensors named {tensor.name!r}")
        alignment = self.metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise cursor.damaged("its alignment is not a power of two")
        self.data_start = _padded(cursor.position, alignment)
        self._check_places(cursor, alignment)

    def read_array(self, key: str, path: Path, file: BinaryIO) -> list[Value]:
        """From the same file, opened again."""
        if key not in self._array_places:
            return []
        cursor = _Cursor(path, file)
        cursor.skip(self._array_places[key])
        if (layout := _NUMBERS.get(cursor.number(_UINT32))) is not None:
            data = cursor.take(cursor.number(_UINT64) * layout.size)
            return [number for (number,) in layout.iter_unpack(data)]
        return [cursor.text() for _ in range(cursor.count(_UINT64.size))]

    def _check_places(self, cursor: "_Cursor", alignment: int) -> None:
        """Tensors follow one another closely, so most damage to a shape or a type shows here."""
        tensors = sorted(self.tensors.values(), key=lambda tensor: (tensor.offset, tensor.size))
        if tensors and tensors[0].offset != 0:
            raise cursor.damaged("no tensor starts where the data does")
        for tensor, following in pairwise(tensors):
            end = _padded(tensor.offset + tensor.size, alignment)
            if tensor.block_bytes and following.offset != end:
                raise cursor.damaged(f"{following.name} does not start where {tensor.name} ends")
        for tensor in tensors:
            if (end := self.data_start + tensor.offset + tensor.size) > cursor.file_size:
                raise InputError(
                    f"{cursor.path} is truncated: it has {cursor.file_size} bytes, but "
                    f"{tensor.name} ends at byte {end}. Download it again, or if it came in "
                    "pieces with names such as .part1of2, join them with cat"
                )


class _Cursor:
    """Reads on through a header, and never past the file's end or the limit."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self.file_size = os.fstat(file.fileno()).st_size
        self.position = 0

    def damaged(self, cause: str) -> InputError:
        return InputError(f"{self.path} has a damaged header ({cause}): download it again")

    def _require(self, size: int) -> None:
        if self.position + size > _LARGEST_HEADER:
            raise self.damaged(f"it claims over {_LARGEST_HEADER // 10**6} MB")
        if self.position + size > self.file_size:
            raise self._truncated()

    def _truncated(self) -> InputError:
        return InputError(f"{self.path} is truncated inside its header: download it again")

    def take(self, size: int) -> bytes:
        self._require(size)
        data = self._file.read(size)
        if len(data) < size:
            raise self._truncated()
        self.position += size
        return data

    def skip(self, size: int) -> None:
        self._require(size)
        self.position = self._file.seek(size, os.SEEK_CUR)

    def number(self, layout: struct.Struct) -> Any:
        return layout.unpack(self.take(layout.size))[0]

    def count(self, smallest_item: int) -> int:
        """The number of some items, for which the file must have room."""
        count: int = self.number(_UINT64)
        self._require(count * smallest_item)
        return count

    def text(self) -> str:
        return self.take(self.number(_UINT64)).decode(errors="replace")

    def name(self) -> str:
        length = self.number(_UINT64)
        if length > _LONGEST_NAME:
            raise self.damaged(f"a name has {length} bytes")
        try:
            return self.take(length).decode()
        except UnicodeDecodeError:
            raise self.damaged("a name is not UTF-8") from None


def _check_format(cursor: _Cursor) -> None:
    path = cursor.path
    if (magic := cursor.take(len(GGUF_MAGIC))) != GGUF_MAGIC:
        cause = "a Git LFS pointer" if magic == b"vers" else "not a GGUF file"
        raise InputError(f"{path} is {cause}: download the real file")
    field = cursor.take(_UINT32.size)
    if int.from_bytes(field, "big") in _VERSIONS:
        raise UnsupportedError(f"{path} is big-endian: use the model's little-endian file")
    if (version := int.from_bytes(field, "little")) not in _VERSIONS:
        raise UnsupportedError(
            f"{path} has version {version} of GGUF, but only 2 and 3 are supported: "
            "convert the model again"
        )


def _read_metadata(cursor: _Cursor) -> tuple[dict[str, Value], dict[str, int]]:
    """The numbers and strings, and where each array starts."""
    metadata: dict[str, Value] = {}
    places = {}
    keys = set()
    for _ in range(cursor.count(_SMALLEST_PAIR)):
        key, value_type = cursor.name(), cursor.number(_UINT32)
        if key in keys:
            raise cursor.damaged(f"it has the key {key!r} twice")
        keys.add(key)
        if value_type in _NUMBERS:
            metadata[key] = cursor.number(_NUMBERS[value_type])
        elif value_type == GGUFValueType.STRING:
            metadata[key] = cursor.text()
        elif value_type == GGUFValueType.ARRAY:
            places[key] = cursor.position
            _skip_array(cursor, key)
        else:
            raise cursor.damaged(f"{key!r} has the unknown type {value_type}")
    return metadata, places


def _skip_array(cursor: _Cursor, key: str) -> None:
    item_type = cursor.number(_UINT32)
    if item_type in _NUMBERS:
        cursor.skip(cursor.number(_UINT64) * _NUMBERS[item_type].size)
    elif item_type == GGUFValueType.STRING:
        for _ in range(cursor.count(_UINT64.size)):
            cursor.skip(cursor.number(_UINT64))
    else:  # llama.cpp takes no arrays of arrays either
        raise cursor.damaged(f"{key!r} is an array of neither numbers nor strings")


def _read_tensor(cursor: _Cursor) -> Tensor:
    name, axes = cursor.name(), cursor.number(_UINT32)
    if axes > _MOST_AXES:
        raise cursor.damaged(f"{name} has {axes} axes")
    shape = tuple(reversed([cursor.number(_UINT64) for _ in range(axes)]))
    if 0 in shape and max(shape) > cursor.file_size:  # no size in bytes bounds an empty tensor
        raise cursor.damaged(f"{name} has the shape {list(shape)}")
    type_number, offset = cursor.number(_UINT32), cursor.number(_UINT64)
    if type_number not in GGML_QUANT_SIZES:
        return Tensor(name, f"number {type_number}", shape, offset, size=0, block_bytes=0)
    stored_type = GGMLQuantizationType(type_number)
    block_columns, block_bytes = GGML_QUANT_SIZES[stored_type]
    if math.prod(shape[-1:]) % block_columns:
        raise cursor.damaged(f"the rows of {name} are not whole blocks of {stored_type.name}")
    size = math.prod(shape) // block_columns * block_bytes
    return Tensor(name, stored_type.name, shape, offset, size, block_bytes)


def _padded(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
