"""What a weight's codes stand for, their groups, and the bit stream that holds them."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import row_chunks
from precast._spec.errors import InputError
from precast._spec.weight_types import GROUP_SIZES, WEIGHT_TYPES, WeightType

NF4_VALUES = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


def weight_type(dtype: object) -> WeightType:
    """The table row for a weight type's name, in any letter case."""
    if isinstance(dtype, str) and dtype.lower() in WEIGHT_TYPES:
        return WEIGHT_TYPES[dtype.lower()]
    names = ", ".join(map(repr, WEIGHT_TYPES))
    raise InputError(f"dtype {dtype!r} is not a weight type: use one of {names}")


def field_values(code_type: WeightType) -> NDArray[np.float32]:
    """What each stored field stands for. A "table4" weight brings its own values instead."""
    fields = np.arange(2**code_type.bits, dtype=field_type(code_type.bits))
    if code_type.float_type is not None:
        with np.errstate(invalid="ignore"):  # Arm reports the signalling NaNs among the fields.
            return fields.view(code_type.float_type).astype(np.float32)
    if code_type.name == "nf4":
        return np.array(NF4_VALUES, np.float32)
    return fields.astype(np.float32) + np.float32(code_type.min_code)


def normalize_group_size(group_size: object) -> int | None:
    """A supported group size, or None for per channel, which checkpoints write as -1."""
    if group_size is None:
        return None
    if isinstance(group_size, Integral) and int(group_size) in (*GROUP_SIZES, -1):
        return None if group_size == -1 else int(group_size)
    raise InputError(
        f"group_size {group_size!r} is not supported: use {', '.join(map(str, GROUP_SIZES))}, "
        "or None for one scale per output channel"
    )


def group_count(k: int, group_size: int | None, group_offset: int = 0) -> int:
    """The groups that `k` columns touch, when the first is `group_offset` into its group."""
    return 1 if group_size is None else -(-(k + group_offset) // group_size)


def column_groups(k: int, group_size: int | None, group_offset: int = 0) -> NDArray[np.intp]:
    """The group of each of those columns."""
    if group_size is None:
        return np.zeros(k, np.intp)
    return (np.arange(k, dtype=np.intp) + group_offset) // group_size


def field_type(bits: int) -> np.dtype[Any]:
    """The type that holds one unpacked field."""
    return np.dtype("<u2" if bits > 8 else np.uint8)


def packed_bytes(count: int, bits: int) -> int:
    """The length of a bit stream of `count` fields."""
    return -(-count * bits // 8)


def pack_bits(fields: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Pack each row of fields below 2**bits into a little-endian bit stream, padded with zeros."""
    if bits == 16:
        return np.array(fields, field_type(bits), order="C").view(np.uint8)
    rows, count = fields.shape
    packed = np.zeros((rows, packed_bytes(count, bits)), np.uint8)
    period_fields, period_bytes = _period(bits)
    for slot in range(period_fields):
        byte, shift = divmod(slot * bits, 8)
        lane = fields[:, slot::period_fields]
        width = lane.shape[1]
        packed[:, byte::period_bytes][:, :width] |= lane << shift
        if shift + bits > 8:
            packed[:, byte + 1 :: period_bytes][:, :width] |= lane >> (8 - shift)
    return packed


def unpack_bits(packed: NDArray[np.uint8], bits: int, count: int) -> NDArray[Any]:
    """The first `count` fields of each row's bit stream, one an element."""
    if bits == 16:
        return packed[:, : 2 * count].copy().view(field_type(bits))
    fields = np.empty((len(packed), count), np.uint8)
    period_fields, period_bytes = _period(bits)
    for slot in range(period_fields):
        byte, shift = divmod(slot * bits, 8)
        width = len(range(slot, count, period_fields))
        lane = packed[:, byte::period_bytes][:, :width] >> shift
        if shift + bits > 8:
            lane |= packed[:, byte + 1 :: period_bytes][:, :width] << (8 - shift)
        fields[:, slot::period_fields] = lane & (2**bits - 1)
    return fields


def pack_rows(
    shape: tuple[int, int], bits: int, fields_of: Callable[[slice], NDArray[Any]]
) -> NDArray[np.uint8]:
    """Pack a matrix whose fields are made a few rows at a time, so that temporaries stay small."""
    packed = np.empty((shape[0], packed_bytes(shape[1], bits)), np.uint8)
    for rows in row_chunks(*shape):
        packed[rows] = pack_bits(fields_of(rows).astype(field_type(bits), copy=False), bits)
    return packed


def _period(bits: int) -> tuple[int, int]:
    """The fields and the bytes after which a stream next starts a field on a byte boundary."""
    period_bits = math.lcm(bits, 8)
    return period_bits // bits, period_bits // 8
