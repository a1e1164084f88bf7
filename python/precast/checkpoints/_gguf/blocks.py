"""The blocks of each GGUF type, as the codes, scales and offsets of a portable weight.

Every mapping is exact. The K types multiply a block's float16 by a small integer for each group,
and float32 holds that product without rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gguf.quants import IQ4_NL, Q4_K
from numpy.typing import NDArray

from precast._arrays.host import E8M0, row_chunks
from precast._weights.formats import pack_bits, weight_type
from precast._weights.parts import Parts

Bytes = NDArray[np.uint8]

_HALF = "<f2"


class Decoded(NamedTuple):
    """Each array has a row for each block."""

    fields: Bytes  # a code minus the lowest code of the portable type
    scales: NDArray[Any]
    offsets: NDArray[Any] | None = None


@dataclass(frozen=True)
class BlockType:
    dtype: str
    group_size: int
    decode: Callable[[Bytes], Decoded]


def parts_of(data: Bytes, block_type: BlockType, shape: tuple[int, ...], block_bytes: int) -> Parts:
    """The portable form of a tensor's bytes, which are decoded a few rows at a time."""
    row_count, k = math.prod(shape[:-1]), shape[-1]
    rows = data.reshape(row_count, -1)
    bits = weight_type(block_type.dtype).bits
    arrays: dict[str, NDArray[Any]] = {}
    for chunk in row_chunks(row_count, k):
        with np.errstate(invalid="ignore"):  # the caller refuses scales that are not finite
            fields, scales, offsets = block_type.decode(rows[chunk].reshape(-1, block_bytes))
        pieces = {"packed": pack_bits(fields.reshape(-1, k), bits), "scales": scales}
        if offsets is not None:
            pieces["offsets"] = offsets
        for name, piece in pieces.items():
            piece = piece.reshape(chunk.stop - chunk.start, -1)
            if name not in arrays:
                arrays[name] = np.empty((row_count, piece.shape[1]), piece.dtype)
            arrays[name][chunk] = piece
    arrays = {name: array.reshape(*shape[:-1], -1) for name, array in arrays.items()}
    return Parts(
        arrays["packed"],
        arrays["scales"],
        zeros=None,
        dtype=block_type.dtype,
        k=k,
        group_size=block_type.group_size,
        offsets=arrays.get("offsets"),
        table=np.array(IQ4_NL.kvalues, np.float32) if block_type.dtype == "table4" else None,
    )


def _members(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Cuts every block into members of these sizes in bytes."""
    return np.split(blocks, np.cumsum(sizes[:-1]), axis=1)


def _fields(member: Bytes, bits: int, run: int) -> Bytes:
    """Unpacks runs of `run` bytes. A run gives the lowest field of each byte, and then the next."""
    runs = member.reshape(len(member), -1, run)
    planes = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(planes, axis=2).reshape(len(member), -1)


def _joined(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    """Fields whose low and high bits are stored apart."""
    return low | (high << np.uint8(low_bits))


def _trits(member: Bytes, count: int) -> Bytes:
    """The first digits in base 3 of bytes that are fractions of 256, in the order of `_fields`."""
    digits = []
    rest = member.astype(np.uint16)
    for _ in range(count):
        digit, rest = np.divmod(rest * 3, 256)
        digits.append(digit.astype(np.uint8))
    return np.concatenate(digits, axis=1)


def _times(factor: Bytes, integers: NDArray[Any]) -> NDArray[np.float32]:
    """Each block's float16 factor times the integers of its groups."""
    return factor.view(_HALF).astype(np.float32) * integers.astype(np.float32)


def _as_int8(fields: Bytes, bits: int) -> Bytes:
    """The fields of a narrower signed type as int8's."""
    return fields + np.uint8(128 - 2 ** (bits - 1))


def _six_bit_scales(factor: Bytes, low: Bytes, high: Bytes) -> NDArray[np.float32]:
    """Scales whose signed integers come as four low bits and two high bits."""
    return _times(factor, _joined(low, high, 4).astype(np.int8) - 32)


def _five_bits(low: Bytes, high: Bytes) -> Bytes:
    return _joined(_fields(low, 4, run=16), _fields(high, 1, run=1), 4)


def _q4_0(blocks: Bytes) -> Decoded:
    scale, codes = _members(blocks, 2, 16)
    return Decoded(_fields(codes, 4, run=16), scale.view(_HALF))


def _q4_1(blocks: Bytes) -> Decoded:
    scale, minimum, codes = _members(blocks, 2, 2, 16)
    return Decoded(_fields(codes, 4, run=16), scale.view(_HALF), -minimum.view(_HALF))


def _q5_0(blocks: Bytes) -> Decoded:
    scale, high, low = _members(blocks, 2, 4, 16)
    return Decoded(_as_int8(_five_bits(low, high), 5), scale.view(_HALF))


def _q5_1(blocks: Bytes) -> Decoded:
    scale, minimum, high, low = _members(blocks, 2, 2, 4, 16)
    return Decoded(_five_bits(low, high), scale.view(_HALF), -minimum.view(_HALF))


def _q8_0(blocks: Bytes) -> Decoded:
    scale, codes = _members(blocks, 2, 32)
    return Decoded(codes ^ np.uint8(0x80), scale.view(_HALF))


def _q2_k(blocks: Bytes) -> Decoded:
    groups, codes, scale, offset = _members(blocks, 16, 64, 2, 2)
    fields = _fields(codes, 2, run=32)
    return Decoded(fields, _times(scale, groups & 15), _times(offset, groups >> 4))


def _q3_k(blocks: Bytes) -> Decoded:
    high, low, low_scales, high_scales, scale = _members(blocks, 32, 64, 8, 4, 2)
    fields = _joined(_fields(low, 2, run=32), _fields(high, 1, run=32), 2)
    scales = _six_bit_scales(scale, _fields(low_scales, 4, run=8), _fields(high_scales, 2, run=4))
    return Decoded(fields, scales)


def _q4_k(blocks: Bytes) -> Decoded:
    scale, offset, groups, codes = _members(blocks, 2, 2, 12, 128)
    scales, offsets = Q4_K.get_scale_min(groups)
    return Decoded(_fields(codes, 4, run=32), _times(scale, scales), _times(offset, offsets))


def _q5_k(blocks: Bytes) -> Decoded:
    scale, offset, groups, high, low = _members(blocks, 2, 2, 12, 32, 128)
    scales, offsets = Q4_K.get_scale_min(groups)
    fields = _joined(_fields(low, 4, run=32), _fields(high, 1, run=32), 4)
    return Decoded(fields, _times(scale, scales), _times(offset, offsets))


def _q6_k(blocks: Bytes) -> Decoded:
    low, high, scales, scale = _members(blocks, 128, 64, 16, 2)
    fields = _joined(_fields(low, 4, run=64), _fields(high, 2, run=32), 4)
    return Decoded(_as_int8(fields, 6), _times(scale, scales.view(np.int8)))


def _iq4_xs(blocks: Bytes) -> Decoded:
    scale, high_scales, low_scales, codes = _members(blocks, 2, 2, 4, 128)
    scales = _six_bit_scales(scale, _fields(low_scales, 4, run=1), _fields(high_scales, 2, run=1))
    return Decoded(_fields(codes, 4, run=16), scales)


def _mxfp4(blocks: Bytes) -> Decoded:
    exponent, codes = _members(blocks, 1, 16)
    return Decoded(_fields(codes, 4, run=16), exponent.view(E8M0))


def _tq1_0(blocks: Bytes) -> Decoded:
    first, second, third, scale = _members(blocks, 32, 16, 4, 2)
    fields = np.concatenate([_trits(first, 5), _trits(second, 5), _trits(third, 4)], axis=1)
    return Decoded(fields, scale.view(_HALF))


def _tq2_0(blocks: Bytes) -> Decoded:
    codes, scale = _members(blocks, 64, 2)
    return Decoded(_fields(codes, 2, run=32), scale.view(_HALF))


BLOCK_TYPES = {
    "Q4_0": BlockType("int4", 32, _q4_0),
    "Q4_1": BlockType("uint4", 32, _q4_1),
    "Q5_0": BlockType("int8", 32, _q5_0),
    "Q5_1": BlockType("uint8", 32, _q5_1),
    "Q8_0": BlockType("int8", 32, _q8_0),
    "Q2_K": BlockType("uint2", 16, _q2_k),
    "Q3_K": BlockType("int3", 16, _q3_k),
    "Q4_K": BlockType("uint4", 32, _q4_k),
    "Q5_K": BlockType("uint8", 32, _q5_k),
    "Q6_K": BlockType("int8", 16, _q6_k),
    "IQ4_NL": BlockType("table4", 32, _q4_0),  # whose blocks it shares
    "IQ4_XS": BlockType("table4", 32, _iq4_xs),
    "MXFP4": BlockType("mxfp4", 32, _mxfp4),
    "TQ1_0": BlockType("ternary", 256, _tq1_0),
    "TQ2_0": BlockType("ternary", 256, _tq2_0),
}
