"""The arguments of `load` that shape a model, checked before anything is downloaded."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import as_int
from precast._operators.matmul.activations import activation_name
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import InputError
from precast._spec.weight_types import WeightType
from precast._weights import QuantizedWeight
from precast._weights.formats import weight_type
from precast._weights.quantize import quantize


@dataclass(frozen=True)
class Options:
    weights: str | None  # never a dense type, which is `dtype`
    group_size: int | None
    head: str | None  # likewise
    dtype: str | None
    cache_dtype: str | None
    cache_tokens: int | None
    max_batch: int

    @classmethod
    def checked(
        cls,
        weights: str | None,
        group_size: int | None,
        head: str | None,
        dtype: Any,
        cache_dtype: Any,
        cache_tokens: int | None,
        max_batch: int,
    ) -> Options:
        dtype = _type_among(dtype, "dtype", HALF_TYPES)
        if weights is not None and (code_type := _weight_type(weights, "weights")).is_dense:
            if dtype not in (None, code_type.name):
                raise InputError(
                    f"weights is {code_type.name}, but dtype is {dtype}: pass only one"
                )
            weights, dtype = None, code_type.name
        if weights is None and group_size is not None:
            raise InputError("group_size is for quantised weights: pass their type as weights too")
        if head is not None and _weight_type(head, "head").is_dense:
            raise InputError(
                f"head is {head!r}: pass a quantised type, such as int8, or leave it out"
            )
        options = cls(
            weights=weights,
            group_size=group_size,
            head=head,
            dtype=dtype,
            cache_dtype=_type_among(cache_dtype, "cache_dtype", (*HALF_TYPES, "fp8_e4m3")),
            cache_tokens=None if cache_tokens is None else as_size(cache_tokens, "cache_tokens"),
            max_batch=as_size(max_batch, "max_batch"),
        )
        for rounding in filter(None, map(options.rounding_of, ("layer", "head"))):
            rounding(np.zeros((1, 1), np.float32))  # which checks the type and its groups
        return options

    def rounding_of(self, role: str) -> Callable[[NDArray[Any]], QuantizedWeight] | None:
        """For the floats of a "layer" or of the "head". Those of any other role stay 16-bit."""
        if role == "head" and self.head is not None:
            return partial(quantize, dtype=self.head)
        if role != "layer" or self.weights is None:
            return None
        if self.group_size is None:
            return partial(quantize, dtype=self.weights)
        return partial(quantize, dtype=self.weights, group_size=self.group_size)


def as_size(value: object, name: str) -> int:
    if (size := as_int(value, name)) < 1:
        raise InputError(f"{name} is {size}: pass 1 or more")
    return size


def _weight_type(value: str, name: str) -> WeightType:
    """The message of `weight_type` blames `dtype`, which is another argument here."""
    try:
        return weight_type(value)
    except InputError as error:
        raise InputError(name + str(error).removeprefix("dtype")) from None


def _type_among(value: Any, name: str, choices: tuple[str, ...]) -> str | None:
    if value is None:
        return None
    with suppress(InputError):
        if (found := activation_name(value)) in choices:
            return found
    raise InputError(f"{name} is {value!r}: use {' or '.join(choices)}")
