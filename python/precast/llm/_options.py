"""The arguments of `load` that shape a model, checked before anything is downloaded."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import as_int
from precast._operators.matmul.activations import activation_name
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import InputError
from precast._weights import QuantizedWeight
from precast._weights.formats import weight_type
from precast._weights.quantize import quantize


@dataclass(frozen=True)
class Options:
    weights: str | None  # never a dense type, which is `dtype`
    group_size: int | None
    dtype: str | None
    cache_dtype: str | None
    cache_tokens: int | None
    max_batch: int

    @classmethod
    def checked(
        cls,
        weights: str | None,
        group_size: int | None,
        dtype: Any,
        cache_dtype: Any,
        cache_tokens: int | None,
        max_batch: int,
    ) -> Options:
        dtype = _type_among(dtype, "dtype", HALF_TYPES)
        if weights is not None and (code_type := weight_type(weights)).is_dense:
            if dtype not in (None, code_type.name):
                raise InputError(
                    f"weights is {code_type.name}, but dtype is {dtype}: pass only one"
                )
            weights, dtype = None, code_type.name
        if weights is None and group_size is not None:
            raise InputError("group_size is for quantised weights: pass their type as weights too")
        options = cls(
            weights=weights,
            group_size=group_size,
            dtype=dtype,
            cache_dtype=_type_among(cache_dtype, "cache_dtype", (*HALF_TYPES, "fp8_e4m3")),
            cache_tokens=None if cache_tokens is None else as_size(cache_tokens, "cache_tokens"),
            max_batch=as_size(max_batch, "max_batch"),
        )
        if weights is not None:
            options.quantized(np.zeros((1, 1), np.float32))  # which checks the type and its groups
        return options

    def quantized(self, floats: NDArray[Any]) -> QuantizedWeight:
        assert self.weights is not None
        if self.group_size is None:
            return quantize(floats, self.weights)
        return quantize(floats, self.weights, self.group_size)


def as_size(value: object, name: str) -> int:
    if (size := as_int(value, name)) < 1:
        raise InputError(f"{name} is {size}: pass 1 or more")
    return size


def _type_among(value: Any, name: str, choices: tuple[str, ...]) -> str | None:
    if value is None:
        return None
    with suppress(InputError):
        if (found := activation_name(value)) in choices:
            return found
    raise InputError(f"{name} is {value!r}: use {' or '.join(choices)}")
