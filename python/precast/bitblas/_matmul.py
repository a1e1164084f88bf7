"""`Matmul`: BitBLAS's operator, on `precast.prepare` and `precast.matmul`."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar

import torch

from precast._operators.matmul.call import matmul
from precast._operators.matmul.preparation import PreparedWeight, prepare
from precast._spec.dtypes import INTEGER_RESULTS
from precast._spec.errors import InputError
from precast._weights.formats import NF4_VALUES
from precast.bitblas import _storage
from precast.bitblas._cache import WeightCache, is_capturing
from precast.bitblas._config import MatmulConfig
from precast.bitblas._portable import check_shapes, portable_weight, read_groups
from precast.bitblas._profile import milliseconds_per_call, profiled_rows, sample_arguments
from precast.bitblas._refreshing import Refresher, refresher_for
from precast.bitblas._storage import BYTES, TORCH_TYPES, check_type

_LOGGER = logging.getLogger(__package__)
_CONFIG_FIELDS = frozenset(field.name for field in fields(MatmulConfig))
_INTEGER_TYPES = {
    f"{family}{bits}": (family, bits) for family in ("int", "uint") for bits in (32, 16, 8, 4, 2, 1)
}


class Matmul:
    """`A @ W.T + bias`, or `A @ W + bias` in the layout "nn". The config's fields are attributes.

    The arguments after `name` steered BitBLAS's compiler, and have no effect.
    """

    # Each of BitBLAS's type names, as its family and its bits.
    BITBLAS_TRICK_DTYPE_MAP: ClassVar[dict[str, tuple[str, int]]] = {
        **{f"float{bits}": ("fp", bits) for bits in (64, 32, 16)},
        "bfloat16": ("bf", 16),
        **_INTEGER_TYPES,
        "nf4": ("nf", 4),
        "fp4_e2m1": ("fp", 4),
        "e4m3_float8": ("fp_e4m3", 8),
        "e5m2_float8": ("fp_e5m2", 8),
    }
    # BitBLAS has these only if it rearranges A ahead of a call, which Precast never asks for.
    input_transform = workspace = None
    is_frozen = False
    target: Any = None
    backend = "tl"

    def __init__(
        self,
        config: MatmulConfig,
        name: str = "matmul",
        target: Any = None,
        enable_tuning: bool = True,
        from_database: bool = False,
        backend: str = "tl",
    ) -> None:
        if not isinstance(config, MatmulConfig):
            raise InputError(
                f"config is a {type(config).__name__}: pass a precast.bitblas.MatmulConfig"
            )
        self.config, self.name = config, name
        self.target, self.backend = target, backend
        self.source_format, self.bit = self.BITBLAS_TRICK_DTYPE_MAP[config.W_dtype]
        self.lut = _nf4_table(config) if config.W_dtype == "nf4" else None
        self._cache: WeightCache[PreparedWeight | Refresher] = WeightCache()
        self._a_types = BYTES if config.A_dtype == "int4" else (TORCH_TYPES[config.A_dtype],)
        self._bias_types = bias_types(config)

    def __getattr__(self, name: str) -> Any:
        if name not in _CONFIG_FIELDS:
            raise AttributeError(f"precast.bitblas.Matmul has no attribute {name!r}")
        return getattr(self.config, name)

    def transform_weight(
        self, weight: Any, scale: Any = None, zeros: Any = None, bias: Any = None
    ) -> Any:
        """The tensor to pass as W, on `weight`'s device. As in BitBLAS, the rest are not used."""
        with torch.inference_mode(False):  # so that the result counts its changes
            return _storage.store(self.config, weight)

    @property
    def weight_transform(self) -> Callable[[Any], Any] | None:
        """Packs unsigned fields, which have their offset already. None for 8 bits and more."""
        return partial(_storage.store_fields, self.config) if self.bit < 8 else None

    def transform_input(self, input_tensor: Any) -> Any:
        """A call takes A as it is, so this returns it."""
        return input_tensor

    @property
    def torch_output_dtype(self) -> Any:
        return TORCH_TYPES[self.config.out_dtype]

    @property
    def dynamic_range(self) -> dict[str, tuple[int, ...]] | None:
        """The config's values of M, if it has a list of them."""
        return {"m": self.config.M} if isinstance(self.config.M, tuple) else None

    def retrieve_weight_shape(self) -> list[int]:
        """The shape of what `transform_weight` returns."""
        return list(_storage.stored_shape(self.config))

    def forward(
        self,
        A: Any,
        W: Any,
        scale: Any = None,
        zeros: Any = None,
        bias: Any = None,
        output: Any = None,
    ) -> Any:
        """As in BitBLAS, the tensors that are given count in order, so a third may be the bias."""
        config = self.config
        scale, zeros, bias = _in_their_places(config, scale, zeros, bias)
        check_presence(A, "A", True)
        check_type(A, "A", self._a_types)
        check_presence(bias, "bias", config.with_bias, "with_bias")
        if bias is not None and bias.dtype not in self._bias_types:
            bias = self._converted_bias(bias)
        self._check_presences(W, scale, zeros, A.device)
        if A.is_cuda and not self.is_frozen:
            refresher = self._refresher(W, scale, zeros)
            return refresher.multiply(A, (W, scale, zeros, self.lut), bias, output)
        weight = self._prepared(W, scale, zeros)
        return matmul(A, weight, bias, output, out_dtype=config.out_dtype)

    def freeze(self, mode: bool = True) -> Matmul:
        """Keep each weight prepared between calls, which is faster, and return this operator.

        A write that torch does not count, such as one through `.data`, then needs `cleanup`.
        `freeze(False)` goes back to reading the tensors in every call.
        """
        if not isinstance(mode, bool):
            raise InputError(f"mode is a {type(mode).__name__}: pass True, False or nothing")
        self.is_frozen = mode
        self.cleanup()
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def profile_latency(
        self, dynamic_symbolic_constraints: Mapping[str, int] | None = None
    ) -> float:
        """The milliseconds of a call on the current GPU, with random data. {"m": rows} picks M."""
        rows = profiled_rows(self.config, dynamic_symbolic_constraints or {})
        return milliseconds_per_call(self.forward, partial(sample_arguments, self.config, rows))

    def hardware_aware_finetune(
        self, topk: int = 20, target: Any = None, parallel_build: bool = True
    ) -> None:
        """Returns at once: the kernels were tuned before the wheel was built."""

    def cleanup(self) -> None:
        """Free every frozen weight. The next call reads its tensors again."""
        self._cache.clear()

    def _warm_up(self, stored: Any, scale: Any, zeros: Any) -> None:
        """Does all that a first call with these tensors would do on the host."""
        self._check_presences(stored, scale, zeros, stored.device)
        if stored.is_cuda and not self.is_frozen:
            self._refresher(stored, scale, zeros)
        else:
            self._prepared(stored, scale, zeros)

    def _check_presences(self, stored: Any, scale: Any, zeros: Any, device: Any) -> None:
        config = self.config
        check_presence(stored, "W", True)
        check_presence(scale, "scale", config.with_scaling, "with_scaling")
        check_presence(zeros, "zeros", config.with_zeros, "with_zeros")
        check_presence(self.lut, "lut", config.W_dtype == "nf4", "W_dtype")
        if stored.device != device:
            raise InputError(f"A is on {device}, but W is on {stored.device}: move one of them")

    def _refresher(self, stored: Any, scale: Any, zeros: Any) -> Refresher:
        """Scales and zero points are checked on the host when they are new, or known to differ."""
        config = self.config
        tensors = [tensor for tensor in (stored, scale, zeros, self.lut) if tensor is not None]
        known, is_captured = self._cache.get(tensors), is_capturing(stored)
        if isinstance(known, Refresher) and (is_captured or known.takes(zeros)):
            return known
        _storage.check_stored(config, stored)
        check_shapes(config, scale, zeros, self.lut)
        if is_captured:
            return refresher_for(config, stored, needs_float_zeros=False)
        needs_float_zeros = "float_zeros" in read_groups(config, scale, zeros)
        refresher = refresher_for(config, stored, needs_float_zeros)
        self._cache.put(tensors, refresher, compares_bytes=False)
        return refresher

    def _prepared(self, stored: Any, scale: Any, zeros: Any) -> PreparedWeight:
        """Through host memory. Only a frozen operator keeps the result."""
        tensors = [tensor for tensor in (stored, scale, zeros, self.lut) if tensor is not None]
        if isinstance(known := self._cache.get(tensors), PreparedWeight):
            return known
        if is_capturing(stored):
            raise InputError(
                "W, scale or zeros is new or has changed, and a frozen operator cannot prepare it "
                "while a CUDA graph is captured: make the same call once before the capture"
            )
        portable = portable_weight(self.config, stored, scale, zeros, self.lut)
        weight = prepare(portable, stored.device, self.config._activation)
        if self.is_frozen:
            self._cache.put(tensors, weight)
        _LOGGER.debug("%s prepared %r", self.name, weight)
        return weight

    def _converted_bias(self, bias: Any) -> Any:
        if self.config.out_dtype in INTEGER_RESULTS and bias.is_floating_point():
            raise InputError(
                f"bias is {bias.dtype}, but out_dtype is {self.config.out_dtype}: pass integers"
            )
        return bias.to(self._bias_types[-1])


def bias_types(config: MatmulConfig) -> tuple[Any, ...]:
    """The types that need no conversion: A's if it has 16 bits, then the result's."""
    if config.out_dtype in INTEGER_RESULTS:
        return (torch.int32,)
    of_a, of_result = TORCH_TYPES[config.A_dtype], TORCH_TYPES[config.out_dtype]
    return (of_a, of_result) if of_a.itemsize == 2 else (of_result,)


def _in_their_places(config: MatmulConfig, *tensors: Any) -> tuple[Any, ...]:
    """The scale, zeros and bias. BitBLAS's kernels take those that are given, one after another.

    Only as many as the config calls for are moved, and only to later places, as a call by position
    needs. Anything else is left for the checks to name.
    """
    given = [place for place, tensor in enumerate(tensors) if tensor is not None]
    flags = config.with_scaling, config.with_zeros, config.with_bias
    wanted = [place for place, is_wanted in enumerate(flags) if is_wanted]
    if len(given) != len(wanted) or any(map(operator.gt, given, wanted)):
        return tensors
    moved = {to: tensors[place] for place, to in zip(given, wanted, strict=True)}
    return tuple(moved.get(place) for place in range(len(tensors)))


def check_presence(tensor: Any, name: str, is_wanted: bool | None, field: str = "") -> None:
    if not is_wanted:
        if tensor is not None:
            raise InputError(f"{name} is given, but the config has no use for it: set {field}")
    elif not isinstance(tensor, torch.Tensor):
        reason = f", which the config's {field} calls for" if field else ""
        raise InputError(f"{name} is a {type(tensor).__name__}: pass a torch tensor{reason}")


def _nf4_table(config: MatmulConfig) -> Any:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.inference_mode(False):
        return torch.tensor(NF4_VALUES, dtype=TORCH_TYPES[config.A_dtype], device=device)
