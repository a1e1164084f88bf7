"""Weight types, group sizes, activation types, and the bit stream that holds a weight's codes."""

import math
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._errors import InputError


@dataclass(frozen=True)
class WeightType:
    """A kind of code. It is stored as `code - min_code`, an unsigned field of `bits` bits."""

    name: str
    bits: int
    min_code: int
    max_code: int
    has_zeros: bool


WEIGHT_TYPES = {
    row.name: row
    for row in (
        WeightType("int4", bits=4, min_code=-8, max_code=7, has_zeros=False),
        WeightType("uint4", bits=4, min_code=0, max_code=15, has_zeros=True),
    )
}

GROUP_SIZES = (32, 64, 128)

_ACTIVATION_NAMES = {
    "float16": "float16",
    "fp16": "float16",
    "half": "float16",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
}


def weight_type(dtype: object) -> WeightType:
    """The table row for a weight type's name, in any letter case."""
    if isinstance(dtype, str) and dtype.lower() in WEIGHT_TYPES:
        return WEIGHT_TYPES[dtype.lower()]
    names = ", ".join(map(repr, WEIGHT_TYPES))
    raise InputError(f"dtype {dtype!r} is not a weight type: use one of {names}")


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


def activation_name(value: Any) -> str:
    """Reduce a name, or a NumPy, ml_dtypes or torch dtype, to "float16" or "bfloat16"."""
    spelling = ""
    if isinstance(value, str):
        spelling = value.lower()
    elif type(value).__module__ == "torch":
        spelling = str(value).removeprefix("torch.")
    else:
        with suppress(TypeError, ValueError):
            spelling = np.dtype(value).name
    if spelling not in _ACTIVATION_NAMES:
        raise InputError(f"activation type {value!r} is not supported: use 'float16' or 'bfloat16'")
    return _ACTIVATION_NAMES[spelling]


def packed_bytes(count: int, bits: int) -> int:
    """The length of a bit stream of `count` fields."""
    return -(-count * bits // 8)


def pack_bits(fields: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack each row of fields below 2**bits into a little-endian bit stream, padded with zeros."""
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


def unpack_bits(packed: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` fields of each row's bit stream, one a byte."""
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


def _period(bits: int) -> tuple[int, int]:
    """The fields and the bytes after which a stream next starts a field on a byte boundary."""
    period_bits = math.lcm(bits, 8)
    return period_bits // bits, period_bits // 8
