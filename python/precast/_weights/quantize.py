"""Round-to-nearest quantisation of a float matrix."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import BFLOAT16, describe_first, is_float, row_chunks, to_numpy
from precast._spec.errors import InputError
from precast._spec.weight_types import WeightType
from precast._weights import QuantizedWeight
from precast._weights.formats import (
    field_values,
    group_count,
    normalize_group_size,
    pack_bits,
    packed_bytes,
    weight_type,
)
from precast._weights.parts import check_group_size

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT32_TINY = float(np.finfo(np.float32).tiny)
_BFLOAT16_MAX = (2 - 2**-7) * 2.0**127
_NVFP4_LARGEST = 6 * 448  # the largest code times the largest scale
_USUAL_FOR_THE_TYPE: Any = object()


def quantize(w: Any, dtype: str, group_size: int | None = _USUAL_FOR_THE_TYPE) -> QuantizedWeight:
    """Round a float matrix to the nearest low-bit values. None moves by more than half a step.

    Args:
        w: Finite floats [N, K], or a stack of experts [E, N, K], as a NumPy, torch, CuPy or JAX
            array on any device.
        dtype: A weight type, such as "int4" (symmetric), "uint4" (with zero points) or "nf4".
            "float16" and "bfloat16" give a dense weight, which has no groups.
        group_size: 16, 32, 64 or 128 columns a scale, where the last group may be short;
            or None or -1 for one scale a row. Left out, it is 128, or the format's own size
            for "mxfp4" and "nvfp4".
    """
    code_type = weight_type(dtype)
    if code_type.name == "table4":
        raise InputError("table4 needs a table: pass it, with codes, to QuantizedWeight.from_codes")
    if group_size is _USUAL_FOR_THE_TYPE:
        group_size = None if code_type.is_dense else code_type.group_size or 128
    group_size = normalize_group_size(group_size)
    check_group_size(code_type, group_size)
    w = to_numpy(w, "w")
    if w.ndim not in (2, 3) or w.size == 0:
        raise InputError(
            f"w has shape {list(w.shape)}: pass a matrix [N, K] with N >= 1 and K >= 1, "
            "or a stack of experts [E, N, K]"
        )
    if not is_float(w.dtype):
        raise InputError(
            f"w has dtype {w.dtype}: pass floats, "
            "or use QuantizedWeight.from_codes for values that are already quantised"
        )
    if code_type.is_dense:
        return QuantizedWeight.from_codes(_round_to_dense(w, code_type), dtype=code_type.name)
    if w.ndim == 3:
        return _quantize_stack(w, dtype, group_size)

    n, k = w.shape
    groups, group_width = group_count(k, group_size), min(group_size or k, k)
    packed = np.empty((n, packed_bytes(k, code_type.bits)), np.uint8)
    scales = np.empty((n, groups), code_type.scale_type or BFLOAT16)
    zeros = np.empty((n, groups), np.uint8) if code_type.has_zeros else None
    # Tiny values may underflow. What overflows float32 is reported by `_finite_rows`.
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        global_scale = nvfp4_global_scale(_farthest(w)) if code_type.needs_global_scale else None
        for rows in row_chunks(n, groups * group_width):
            grouped = _finite_rows(w, rows, groups * group_width).reshape(-1, groups, group_width)
            if code_type.is_integer:
                codes, scales[rows], chunk_zeros = _quantize_groups(grouped, code_type)
                if zeros is not None and chunk_zeros is not None:
                    zeros[rows] = chunk_zeros
            else:
                codes, scales[rows] = _quantize_to_table(grouped, code_type, global_scale)
            fields = codes.reshape(len(codes), -1)[:, :k] - code_type.min_code
            packed[rows] = pack_bits(fields.astype(np.uint8), code_type.bits)
    return QuantizedWeight._from_packed(
        packed, scales, zeros, dtype=dtype, k=k, group_size=group_size, global_scale=global_scale
    )


def _quantize_stack(w: NDArray[Any], dtype: str, group_size: int | None) -> QuantizedWeight:
    arrays: dict[str, Any] = {}
    for expert, matrix in enumerate(w):
        try:
            parts = quantize(matrix, dtype, group_size)._parts
        except InputError as error:
            raise InputError(f"in expert {expert}, {error}") from None
        for name, array in parts.arrays().items():
            if name not in arrays:
                arrays[name] = np.empty((len(w), *array.shape), array.dtype)
            arrays[name][expert] = array
    return QuantizedWeight._of(replace(parts, **arrays))


def _round_to_dense(w: NDArray[Any], code_type: WeightType) -> NDArray[Any]:
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        rounded: NDArray[Any] = w.astype(code_type.float_type, copy=False)
        finite = np.isfinite(rounded)
    if not finite.all():
        raise InputError(
            f"{describe_first('w', w, ~finite)}: only finite values within "
            f"{code_type.name}'s range can be stored, so replace it first"
        )
    return rounded


def _finite_rows(w: NDArray[Any], rows: slice, width: int) -> NDArray[np.float32]:
    # Every range includes zero, so zeros can fill a short last group.
    padded = np.zeros((rows.stop - rows.start, width), np.float32)
    padded[:, : w.shape[1]] = w[rows]
    finite = np.isfinite(padded)
    if not finite.all():
        raise InputError(
            f"{describe_first('w', w, ~finite, rows.start)}: only finite values within "
            "float32's range can be quantised, so replace it first"
        )
    return padded


def _farthest(w: NDArray[Any]) -> float:
    n, k = w.shape
    return max(float(np.abs(_finite_rows(w, rows, k)).max()) for rows in row_chunks(n, k))


def nvfp4_global_scale(farthest: float) -> NDArray[np.float32]:
    """The scale of a whole matrix, whose largest magnitude is `farthest`."""
    # As a power of two, it can be traded for a neighbour's without changing any value.
    needed = max(farthest / _NVFP4_LARGEST, _FLOAT32_TINY)
    return np.array(2.0 ** np.ceil(np.log2(needed)), np.float32)


def _quantize_to_table(
    values: NDArray[np.float32], code_type: WeightType, global_scale: NDArray[np.float32] | None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The codes and scales of values [rows, groups, width], for a type with uneven levels."""
    levels, codes = sorted_levels(field_values(code_type))
    factor = 1.0 if global_scale is None else float(global_scale)
    needed = np.abs(values).max(axis=2).astype(np.float64) / (levels[-1] * factor)
    if code_type.scale_type is None:
        scales = np.minimum(_round_up_to_bfloat16(needed), _BFLOAT16_MAX)
    else:
        choices, _ = sorted_levels(np.arange(256, dtype=np.uint8).view(code_type.scale_type))
        scales = choices[np.searchsorted(choices[:-1], needed)]
    steps = np.where(scales == 0, 1, scales * factor)[..., None]
    nearest = np.searchsorted((levels[:-1] + levels[1:]) / 2, values / steps)
    # A level beyond float32's range gives way to its neighbour towards zero.
    overflows = np.abs(levels[nearest] * steps) > _FLOAT32_MAX
    nearest[overflows] -= np.sign(values[overflows]).astype(np.intp)
    return codes[nearest], scales


def sorted_levels(table: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """A table's distinct finite values in rising order, and the first position of each."""
    levels, positions = np.unique(table.astype(np.float64), return_index=True)
    finite = np.isfinite(levels)
    return levels[finite], positions[finite]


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
    # With one or two bits, a step can be as large as the values themselves.
    steps = np.minimum(_round_up_to_bfloat16(needed), _BFLOAT16_MAX)
    steps = np.minimum(_keep_levels_finite(steps, farthest), _BFLOAT16_MAX)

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
