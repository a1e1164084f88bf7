"""Round-to-nearest quantisation of a float matrix."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._errors import InputError
from precast._formats import (
    WeightType,
    group_count,
    normalize_group_size,
    packed_bytes,
    weight_type,
)
from precast._host import BFLOAT16, describe_first, is_float, row_chunks, to_numpy
from precast._weights import QuantizedWeight, matrix_shape, pack_codes

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def quantize(w: Any, dtype: str, group_size: int | None = 128) -> QuantizedWeight:
    """Round a float matrix to the nearest low-bit values. None moves by more than half a step.

    Args:
        w: Finite floats [N, K], as a NumPy, torch, CuPy or JAX array on any device.
        dtype: "int4" (symmetric) or "uint4" (with zero points).
        group_size: 32, 64 or 128 columns a scale, where the last group may be short;
            or None or -1 for one scale a row.
    """
    code_type = weight_type(dtype)
    group_size = normalize_group_size(group_size)
    w = to_numpy(w, "w")
    n, k = matrix_shape(w, "w")
    if not is_float(w.dtype):
        raise InputError(
            f"w has dtype {w.dtype}: pass floats, "
            "or use QuantizedWeight.from_codes for values that are already quantised"
        )

    groups, group_width = group_count(k, group_size), min(group_size or k, k)
    packed = np.empty((n, packed_bytes(k, code_type.bits)), np.uint8)
    scales = np.empty((n, groups), BFLOAT16)
    zeros = np.empty((n, groups), np.uint8) if code_type.has_zeros else None
    # Tiny values may underflow. What overflows float32 is reported below.
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        for rows in row_chunks(n, groups * group_width):
            # Every range includes zero, so zeros can fill a short last group.
            padded = np.zeros((rows.stop - rows.start, groups * group_width), np.float32)
            padded[:, :k] = w[rows]
            finite = np.isfinite(padded)
            if not finite.all():
                raise InputError(
                    f"{describe_first('w', w, ~finite, rows.start)}: only finite values within "
                    "float32's range can be quantised, so replace it first"
                )
            grouped = padded.reshape(-1, groups, group_width)
            codes, scales[rows], chunk_zeros = _quantize_groups(grouped, code_type)
            packed[rows] = pack_codes(codes.reshape(padded.shape)[:, :k], code_type)
            if zeros is not None and chunk_zeros is not None:
                zeros[rows] = chunk_zeros
    return QuantizedWeight._from_packed(
        packed, scales, zeros, dtype=dtype, k=k, group_size=group_size
    )


def _quantize_groups(
    values: NDArray[np.float32], code_type: WeightType
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]:
    """The codes, scales and zero points of values [rows, groups, width], all still as floats."""
    # How far each group reaches from zero. In float64 their sum cannot overflow.
    below = -values.min(axis=2, initial=0).astype(np.float64)
    above = values.max(axis=2, initial=0).astype(np.float64)
    farthest = np.maximum(below, above)

    if code_type.has_zeros:
        needed = (below + above) / code_type.max_code
    else:
        # The farthest value gets the lowest code, which has no positive twin.
        # The other side may overshoot the highest code by half a step.
        other_side = np.minimum(below, above)
        needed = np.maximum(farthest / -code_type.min_code, other_side / (code_type.max_code + 0.5))
    steps = _keep_levels_finite(_round_up_to_bfloat16(needed), farthest)

    scales = steps if code_type.has_zeros else np.where(above > below, -steps, steps)
    divisors = np.where(steps == 0, 1, scales).astype(np.float32)
    codes = np.rint(values / divisors[..., None])
    zeros = None
    if code_type.has_zeros:
        zeros = np.rint(below / divisors).astype(np.float32)
        codes += zeros[..., None]
    return np.clip(codes, code_type.min_code, code_type.max_code, out=codes), scales, zeros


def _round_up_to_bfloat16(steps: NDArray[Any]) -> NDArray[np.float64]:
    """Upwards, because a smaller step would clip, and a tiny one would vanish."""
    nearest = np.abs(steps).astype(BFLOAT16)  # a zero step may carry a sign
    too_small = nearest.astype(np.float64) < steps
    rounded: NDArray[np.uint16] = nearest.view(np.uint16) + too_small
    return rounded.view(BFLOAT16).astype(np.float64)


def _keep_levels_finite(steps: NDArray[Any], farthest: NDArray[Any]) -> NDArray[Any]:
    """Widen each step by which a group's farthest value would round to beyond float32's range."""
    level = np.rint(farthest / np.where(steps == 0, 1, steps))
    overflows = level * steps > _FLOAT32_MAX
    # Just under the halfway point, that value rounds towards zero instead.
    steps[overflows] = _round_up_to_bfloat16(farthest[overflows] / (level[overflows] - 0.51))
    return steps
