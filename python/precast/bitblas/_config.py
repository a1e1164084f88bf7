"""`MatmulConfig`, and what its type names mean in Precast."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from precast._arrays.host import as_int
from precast._spec.dtypes import ACTIVATION_TYPES, FLOAT_RESULTS, INTEGER_RESULTS
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.weight_types import WEIGHT_TYPES, WeightType
from precast._weights.formats import group_count

_RENAMED = {"e4m3_float8": "fp8_e4m3", "e5m2_float8": "fp8_e5m2"}
_A_DTYPES = ("float16", "bfloat16", "int8", "int4", *_RENAMED)
_W_DTYPES = (
    *("float16", "bfloat16", "nf4", "fp4_e2m1", *_RENAMED),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 4, 2, 1)),
)
_USUAL_M = (1, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True)
class MatmulConfig:
    """What a `Matmul` computes. The fields, their order and their defaults are BitBLAS's."""

    M: Any = None  # a number or several, which only `profile_latency` reads
    N: Any = None
    K: Any = None
    A_dtype: str = "float16"
    W_dtype: str = "float16"
    out_dtype: str = "float16"
    accum_dtype: str = "float16"
    layout: str = "nt"
    with_bias: bool | None = False
    group_size: Any = -1
    with_scaling: bool | None = False
    with_zeros: bool | None = False
    zeros_mode: str | None = "original"
    storage_dtype: str = "int8"
    fast_decoding: bool | None = None
    propagate_a: Any = None
    propagate_b: Any = None
    optimize_stratety: Any = 0  # BitBLAS spells it so

    def __post_init__(self) -> None:
        check_choice("A_dtype", self.A_dtype, _A_DTYPES)
        check_choice("W_dtype", self.W_dtype, _W_DTYPES)
        for name, value in self._normal_forms().items():
            object.__setattr__(self, name, value)
        check_choice("out_dtype", self.out_dtype, FLOAT_RESULTS + INTEGER_RESULTS)
        check_choice("layout", self.layout, ("nt", "nn"))
        check_choice("zeros_mode", self.zeros_mode, ("original", "rescale", "quantized"))
        self._check_combination()

    @property
    def _activation(self) -> str:
        return _RENAMED.get(self.A_dtype, self.A_dtype)

    @property
    def _code_type(self) -> WeightType:
        return WEIGHT_TYPES[_RENAMED.get(self.W_dtype, self.W_dtype)]

    @property
    def _columns_in_group(self) -> int | None:
        """None where a row is one group."""
        return int(self.group_size) if 0 < self.group_size < self.K else None

    @property
    def _scale_shape(self) -> tuple[int, int]:
        return self.N, group_count(self.K, self._columns_in_group)

    def _normal_forms(self) -> dict[str, Any]:
        m = _USUAL_M if self.M is None else self.M
        is_range = isinstance(m, list | tuple) and len(m) > 0
        is_grouped = self.group_size not in (None, -1)
        fast_decoding = self._decodes_fast() if self.fast_decoding is None else self.fast_decoding
        return {
            "M": tuple(positive(size, "M") for size in m) if is_range else positive(m, "M"),
            "N": positive(self.N, "N"),
            "K": positive(self.K, "K"),
            "group_size": positive(self.group_size, "group_size") if is_grouped else -1,
            "with_bias": bool(self.with_bias),
            "with_scaling": bool(self.with_scaling),
            "with_zeros": bool(self.with_zeros),
            "zeros_mode": self.zeros_mode or "original",
            "fast_decoding": bool(fast_decoding),
        }

    def _decodes_fast(self) -> bool:
        """BitBLAS's default, which matters because it decides the order of stored codes."""
        widest = {"float16": 4, "int8": 2}.get(self.A_dtype, 0)
        return self._code_type.is_integer and self._code_type.bits <= widest

    def _check_combination(self) -> None:
        activation = ACTIVATION_TYPES[self._activation]
        partners = [name for name in _W_DTYPES if _RENAMED.get(name, name) in activation.weights]
        if self.W_dtype not in partners:
            raise UnsupportedError(
                f"A_dtype {self.A_dtype!r} does not multiply W_dtype {self.W_dtype!r}: "
                f"use a W_dtype among {', '.join(partners)}"
            )
        if self.with_zeros and not self._code_type.has_zeros:
            raise UnsupportedError(
                f"W_dtype {self.W_dtype!r} has no zero points: "
                "set with_zeros=False, or use an unsigned integer type"
            )
        if self.out_dtype in INTEGER_RESULTS and (self.with_scaling or not activation.is_integer):
            raise UnsupportedError(
                f"out_dtype {self.out_dtype!r} needs an integer A_dtype and with_scaling=False: "
                "use a float out_dtype"
            )


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UnsupportedError(f"{name} {value!r} is not supported: use {', '.join(choices)}")


def positive(value: object, name: str) -> int:
    if (size := as_int(value, name)) < 1:
        raise InputError(f"{name} is {size}: pass a positive integer")
    return size
