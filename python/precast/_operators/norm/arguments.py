"""The rules for the arguments of `rms_norm`, which are the same on every device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from precast._arrays.host import as_int
from precast._operators.matmul.activations import activation_name
from precast._operators.operands import Arrays, as_number, check_array, type_of
from precast._spec.dtypes import ACTIVATION_GROUP_SIZE, ACTIVATION_TYPES, HALF_TYPES
from precast._spec.errors import InputError
from precast._weights.formats import group_count

_QUANTIZED = tuple(name for name, row in ACTIVATION_TYPES.items() if row.bits == 8)


@dataclass(frozen=True)
class Settings:
    eps: float
    result: str  # an activation type
    group_size: int | None

    @property
    def is_quantized(self) -> bool:
        return self.result in _QUANTIZED

    @property
    def storage(self) -> str:
        return ACTIVATION_TYPES[self.result].storage

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *shape[:-1], group_count(shape[-1], self.group_size)


def read_arguments(arrays: Arrays, eps: object, out_dtype: Any, group_size: object) -> Settings:
    check_array(arrays, "x", HALF_TYPES)
    dtype, shape = type_of(arrays["x"]), tuple(arrays["x"].shape)
    if not shape or shape[-1] == 0:
        raise InputError(f"x has shape {list(shape)}: pass an array [..., H] with H of 1 or more")
    check_array(arrays, "weight", (dtype, "float32"), shape[-1:])
    check_array(arrays, "residual", (dtype,), shape)
    settings = Settings(
        eps=as_number(eps, "eps", least=0),
        result=_result_type(arrays, out_dtype),
        group_size=None if group_size is None else as_int(group_size, "group_size"),
    )
    check_array(arrays, "out", (settings.storage,), shape)
    _check_scaling(arrays, settings)
    return settings


def _result_type(arrays: Arrays, out_dtype: Any) -> str:
    choices = (type_of(arrays["x"]), *_QUANTIZED)
    check_array(arrays, "out", [ACTIVATION_TYPES[name].storage for name in choices])
    if out_dtype is None:
        out_dtype = type_of(arrays.get("out", arrays["x"]))
    try:
        result = activation_name(out_dtype)
    except InputError:
        result = None
    if result is None or result not in choices:
        raise InputError(f"out_dtype is {out_dtype!r}: use one of {', '.join(choices)}")
    return result


def _check_scaling(arrays: Arrays, settings: Settings) -> None:
    options = [name for name in ("static_scale", "out_scale") if name in arrays]
    if settings.group_size is not None:
        options.append("group_size")
    if options and not settings.is_quantized:
        raise InputError(f"{options[0]} is for an 8-bit result: leave it out, or pass an out_dtype")
    if "static_scale" in options and len(options) > 1:
        raise InputError(f"static_scale is the only scale there is: leave {options[1]} out")
    if settings.group_size not in (None, ACTIVATION_GROUP_SIZE):
        raise InputError(
            f"group_size is {settings.group_size}: use {ACTIVATION_GROUP_SIZE}, "
            "or None for one scale a token"
        )
    check_array(arrays, "static_scale", ("float32",), (), (1,))
    check_array(arrays, "out_scale", ("float32",), settings.scales_shape(arrays["x"].shape))
