"""The rules for a call's arrays, which are the same on every device."""

from __future__ import annotations

import functools
from typing import Any

from precast._operators.moe.layer import Settings
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import InputError


@functools.cache
def type_name(dtype: Any) -> str:
    """Of any library's dtype."""
    return str(dtype).removeprefix("torch.")


def check_arrays(
    settings: Settings, x: Any, ids: Any, weights: Any, out: Any, expert_map: Any
) -> None:
    is_wide = settings.activation in HALF_TYPES
    dtype = _type_among(x, "x", (settings.activation,) if is_wide else HALF_TYPES)
    _type_among(ids, "ids", ("int32", "int64"))
    _type_among(weights, "weights", ("float32", dtype))
    shape, slots = tuple(x.shape), tuple(ids.shape)
    if len(shape) != 2 or shape[1] != settings.hidden:
        _refuse_shape(x, "x", f"[T, H] = [T, {settings.hidden}]")
    if len(slots) != 2 or slots[0] != shape[0] or slots[1] < 1:
        _refuse_shape(ids, "ids", f"[T, k] = [{shape[0]}, k], where k is at least 1")
    if tuple(weights.shape) != slots:
        _refuse_shape(weights, "weights", f"{list(slots)}, like ids")
    if out is not None:
        _type_among(out, "out", (dtype,))
        if tuple(out.shape) != shape:
            _refuse_shape(out, "out", f"{list(shape)}, like x")
    if expert_map is not None:
        _type_among(expert_map, "expert_map", ("int32",))
        if len(expert_map.shape) != 1 or expert_map.shape[0] < 1:
            _refuse_shape(expert_map, "expert_map", "[the number of experts on all ranks]")


def _type_among(array: Any, name: str, accepted: tuple[str, ...]) -> str:
    if not hasattr(array, "dtype"):
        raise InputError(f"{name} is a {type(array).__name__}: pass an array")
    if (dtype := type_name(array.dtype)) not in accepted:
        raise InputError(
            f"{name} is {dtype}, but these experts take {' or '.join(accepted)} there: convert it"
        )
    return dtype


def _refuse_shape(array: Any, name: str, wanted: str) -> None:
    raise InputError(f"{name} has shape {list(array.shape)}: pass an array of shape {wanted}")
