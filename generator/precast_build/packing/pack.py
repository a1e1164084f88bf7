"""Writes a kernel pack. docs/internals.md describes the format, and csrc/runtime/core reads it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from precast_build.core.launch import Argument, Launch, TensorMap
from precast_build.spec.operator_table import Operator, encode_operators
from precast_build.spec.pack_index import (
    ARGUMENT_KINDS,
    FORMAT_VERSION,
    HEADER,
    MAGIC,
    read_sections,
)
from precast_build.spec.rows import join, table


class Row(NamedTuple):
    """A row of the kernel table."""

    name: str
    launch: Launch
    cubin: bytes


def serialize(
    description: Mapping[str, Any],
    rows: Sequence[Row],
    families: Sequence[bytes] = (),
    operators: Sequence[Operator] = (),
) -> bytes:
    """A whole pack. `families` are the encoded rows of that table."""
    images, kernel_entries = bytearray(), []
    offsets: dict[bytes, int] = {}
    for row in rows:
        if row.cubin not in offsets:
            offsets[row.cubin] = len(images)
            images += row.cubin
        kernel_entries.append(_kernel(row, offsets[row.cubin]))
    index = join(
        json.dumps(description, sort_keys=True),
        table(kernel_entries),
        table(families),
        encode_operators(operators),
    )
    return _with_header(index, FORMAT_VERSION) + images


def with_description(serialized: bytes, changes: Mapping[str, Any]) -> bytes:
    """The same kernels and tables, under a description with these entries replaced."""
    version, description, tables, images = read_sections(serialized)
    index = join(json.dumps({**description, **changes}, sort_keys=True), tables)
    return _with_header(index, version) + images


def _with_header(index: bytes, version: int) -> bytes:
    return HEADER.pack(MAGIC, version, zlib.crc32(index), len(index)) + index


def _kernel(row: Row, offset: int) -> bytes:
    name, launch, cubin = row
    return join(
        name,
        launch.symbol,
        offset,
        len(cubin),
        zlib.crc32(cubin),
        *launch.block,
        str(launch.shared_bytes),
        *launch.grid,
        *launch.cluster,
        table(map(_argument, launch.arguments)),
    )


def _argument(argument: Argument) -> bytes:
    kind, value = ARGUMENT_KINDS[argument.type], argument.value
    if not isinstance(value, TensorMap):
        return join(kind, value)
    lists = (table(map(join, items)) for items in (value.dims, value.byte_strides, value.box))
    return join(kind, value.data, value.dtype, value.swizzle, value.l2_promotion, *lists)
