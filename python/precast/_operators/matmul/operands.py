"""Random weights and activations that use all that their format allows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import BFLOAT16, E8M0
from precast._packs.pack import WeightKind
from precast._spec.weight_types import WEIGHT_TYPES, WeightType
from precast._weights.formats import field_values, group_count, packed_bytes
from precast._weights.parts import Parts

GLOBAL_SCALE = 1.37  # no power of two, so that it cannot hide in an exponent
# For dense weights: the bits that are random, and those that keep a value within 1/8 to 2.
_DENSE_BITS = {"float16": (0x8FFF, 0x3000), "bfloat16": (0x81FF, 0x3E00)}


def code_type_of(kind: WeightKind) -> WeightType:
    if kind.dtype == "dense":
        return WEIGHT_TYPES[kind.activation]
    return WEIGHT_TYPES[kind.dtype.removesuffix("f")]


def random_weight(kind: WeightKind, random: np.random.Generator, offsets: bool = False) -> Parts:
    """Its rows have a length near 1. Scales and tables are exact in both 16-bit float types.

    With `offsets`, a "uintNf" weight has those in place of float zero points.
    """
    code_type = code_type_of(kind)
    shape = (group_count(kind.n, kind.block_rows), group_count(kind.k, kind.group_size))
    parts: dict[str, Any] = {"zeros": None, "global_scale": np.array(GLOBAL_SCALE, np.float32)}
    levels = np.ones(1) if code_type.is_dense else field_values(code_type).astype(np.float64)
    if kind.dtype == "table4":
        parts["table"] = random.standard_normal(16).astype(BFLOAT16).astype(np.float32)
    length = math.sqrt(kind.k * np.mean(levels[np.isfinite(levels)] ** 2))
    size = 2.0 ** -round(math.log2(length))

    scales = random.uniform(0.5, 2, shape)
    if code_type.scale_type != E8M0.name:  # which has no sign
        scales *= random.choice([-1, 1], shape)
    if code_type.needs_global_scale:
        parts["global_scale"] *= np.float32(size)
    else:
        scales *= size
    scales = scales.astype(code_type.scale_type or BFLOAT16)
    if kind.dtype == code_type.name + "f":
        zeros = random.uniform(0, code_type.max_code, shape).astype(np.float32)
        parts |= {"offsets": zeros * scales} if offsets else {"float_zeros": zeros}
    elif code_type.has_zeros:
        parts["zeros"] = random.integers(0, code_type.max_code, shape, np.uint8, endpoint=True)
    return Parts(
        _random_codes(code_type, kind.n, kind.k, random),
        scales,
        dtype=code_type.name,
        k=kind.k,
        group_size=kind.group_size,
        block_rows=kind.block_rows,
        **parts,
    )


def random_x(m: int, k: int, random: np.random.Generator) -> NDArray[np.float32]:
    """Tokens differ in size, and so do a token's groups, so that no scale passes for another."""
    sizes = random.uniform(0.5, 2, (m, 1)) * random.uniform(0.5, 2, (m, group_count(k, 128)))
    x = random.standard_normal((m, k), np.float32)
    x *= sizes.astype(np.float32).repeat(128, axis=1)[:, :k]
    return x


def _random_codes(
    code_type: WeightType, n: int, k: int, random: np.random.Generator
) -> NDArray[np.uint8]:
    """Made as packed bytes, which is many times quicker than packing codes."""
    shape = (n, packed_bytes(k, code_type.bits))
    packed = random.integers(0, 256, shape, np.uint8)
    if code_type.is_dense:
        free, fixed = _DENSE_BITS[code_type.name]
        return (packed.view(np.uint16) & free | fixed).view(np.uint8)
    if code_type.name == "ternary":  # a field of 3 becomes 1
        packed &= ~((packed & 0x55) << 1)
    elif code_type.bits == 8 and code_type.float_type is not None:
        finite = np.flatnonzero(np.isfinite(field_values(code_type))).astype(np.uint8)
        packed = np.resize(finite, 256)[packed]
    packed[:, -1] &= 0xFF >> (-k * code_type.bits % 8)
    return packed
