"""Reads a pack's index. docs/internals.md describes the format, and packing/pack.py writes it."""

from __future__ import annotations

import json
import struct
import zlib
from typing import Any, NamedTuple

from . import pack_version_1
from .operator_table import Operator, read_operators
from .rows import Reader

MAGIC = b"PRECAST\0"
FORMAT_VERSION = 2
HEADER = struct.Struct("<8sIIQ")  # the magic word, the version, and the index's checksum and size
ARGUMENT_KINDS = {"int32": 0, "int64": 1, "tensormap": 2, "float32": 3, "float64": 4}


class Sections(NamedTuple):
    """What follows the header. The description and the tables together are the index."""

    version: int
    description: dict[str, Any]
    tables: bytes
    images: memoryview


class Image(NamedTuple):
    """Where a cubin lies among the images. Rows of the kernel table may share one."""

    offset: int
    size: int


class RecordRow(NamedTuple):
    gpu: str
    n: int
    k: int
    m: int
    schedule: str
    split: int
    current: bool


class Family(NamedTuple):
    architecture: str
    format: str
    helpers: list[int]  # rows of the kernel table, as are the matmuls
    matmuls: list[int]
    records: list[RecordRow]


class Index(NamedTuple):
    description: dict[str, Any]
    size: int  # in bytes
    images: list[Image]  # one for each row of the kernel table
    families: list[Family]
    operators: tuple[Operator, ...]


def is_intact(pack: bytes | memoryview) -> bool:
    """Whether the bytes start with a header of a known format, and with the index that it names."""
    if len(pack) < HEADER.size:
        return False
    magic, version, checksum, size = HEADER.unpack_from(pack)
    if magic != MAGIC or not 1 <= version <= FORMAT_VERSION or size == 0:
        return False
    return bool(zlib.crc32(pack[HEADER.size : HEADER.size + size]) == checksum)


def read_sections(pack: bytes) -> Sections:
    _, version, _, size = HEADER.unpack_from(pack)
    end = HEADER.size + size
    reader = Reader(pack[HEADER.size : end])
    description = json.loads(reader.text())
    return Sections(version, description, reader.rest(), memoryview(pack)[end:])


def read_description(pack: bytes) -> dict[str, Any]:
    return read_sections(pack).description


def read_index(pack: bytes) -> Index:
    """A malformed index raises ValueError, LookupError, TypeError or struct.error."""
    version, description, tables, image_bytes = read_sections(pack)
    reader = Reader(tables)
    images = reader.table(lambda: _read_image(reader, version))
    formats = iter([family["format"] for family in description["families"]])
    families = reader.table(lambda: _read_family(reader, next(formats, ""), version))
    operators = pack_version_1.operators_of(description) if version == 1 else read_operators(reader)
    size = len(pack) - HEADER.size - len(image_bytes)
    return Index(description, size, images, families, operators)


def _read_image(reader: Reader, version: int) -> Image:
    def argument() -> None:
        kind, _ = reader.fields("it")
        if kind == ARGUMENT_KINDS["tensormap"]:
            reader.fields("iii")
            for _ in ("dims", "strides", "box"):
                reader.table(reader.text)

    _, _, offset, size, _ = reader.fields("ttiii")
    reader.fields("ii" if version == 1 else "tttt")  # its threads and its shared bytes
    reader.fields("tttttt")  # its grid and its cluster
    reader.table(argument)
    return Image(offset, size)


def _read_family(reader: Reader, format: str, version: int) -> Family:
    def record() -> RecordRow:
        gpu, _, n, k, m, variant, split, current = reader.fields("tiiiiiii")
        return RecordRow(gpu, n, k, m, variants[variant][1], split, bool(current))

    def served() -> None:
        reader.fields("tii")
        reader.table(reader.integer)
        if version > 1:
            reader.fields("iii")

    architecture, *_ = reader.fields("tiitiiii")
    reader.table(served)
    reader.fields("ti")
    helpers = [*reader.table(reader.integer), reader.integer()]
    helpers += [*reader.table(reader.integer), reader.integer()]
    variants = reader.table(lambda: reader.fields("ittiit"))
    matmuls = [kernel for kernel, *_ in variants]
    return Family(architecture, format, helpers, matmuls, reader.table(record))
