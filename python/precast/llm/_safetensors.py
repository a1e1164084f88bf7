"""A model's tensors in safetensors files, float or quantised."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import untouched_zeros
from precast._arrays.safetensors import DTYPES
from precast._operators.matmul.activations import check_pair
from precast._spec.errors import InputError, UnsupportedError, blaming_layer
from precast._spec.quantization import Settings
from precast._weights import QuantizedWeight
from precast._weights.quantize import quantize
from precast.checkpoints._checkpoint import Checkpoint
from precast.checkpoints._tensors import FLOATS, Tensors
from precast.checkpoints._unclaimed import refuse_quantized
from precast.llm._codes import Bytes, Codes, FileCodes, HostCodes, LeavingCodes
from precast.llm._options import Options
from precast.llm._source import Matrix, Source, Stored, check_shape, refuse_rounding_again

_CODE_SUFFIXES = ("weight", "weight_packed", "blocks")
_SIGN = 0x8000  # of both 16-bit types


class SafetensorsSource(Source):
    def __init__(
        self, place: Path, settings: Settings | None, options: Options, dtype: str
    ) -> None:
        self._checkpoint: Checkpoint | None = None
        self._tensors: Tensors
        if settings is None:
            self._tensors = Tensors(place if place.is_dir() else place.parent, place, None)
            refuse_quantized(self._tensors)
        else:
            refuse_rounding_again(options, settings.method)
            self._checkpoint = Checkpoint(place, settings)
            self._tensors = self._checkpoint._tensors
        super().__init__(options, dtype, self._tensors)

    def stored(self) -> Iterator[Stored]:
        for name, entry in self._tensors.sound_entries().items():
            floats = math.prod(entry.shape) if entry.dtype in (*FLOATS, "F64") else 0
            is_kept = floats > 0 or name.endswith(_CODE_SUFFIXES)
            yield Stored(name, entry.stop - entry.start, floats, is_kept)

    def is_quantized(self, name: str) -> bool:
        return name in (self._checkpoint or ())

    def has(self, name: str) -> bool:
        return name in self._tensors

    def floats(self, name: str, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
        entry = self._tensors.entry(name)
        if entry.dtype not in (*FLOATS, "F64"):
            raise InputError(
                f"{name} is {entry.dtype}, not floats: check the config's quantisation"
            )
        if shape is not None:
            check_shape(name, entry.shape, shape)
        self._unread.discard(name)
        return self._tensors.read(name)

    def matrix(
        self,
        name: str,
        shape: tuple[int, ...],
        *,
        role: str = "layer",
        has_bias: bool = False,
        is_transposed: bool = False,
        may_leave_codes: bool = False,
    ) -> Matrix:
        if self._checkpoint is not None and name in self._checkpoint:
            return self._quantized(self._checkpoint, name, shape, has_bias, may_leave_codes)
        is_bare = self.has(name)  # as a stack's parameter is
        tensor, rounding = name if is_bare else f"{name}.weight", self._options.rounding_of(role)
        if may_leave_codes and rounding is None and self._is_ready(tensor, shape):
            weight, codes = self._dense_in_file(name, tensor, shape)
        else:
            stored_shape = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
            floats = self.floats(tensor, stored_shape)
            floats = floats.swapaxes(-1, -2) if is_transposed else floats
            weight = self._rounded(name, floats, role)
            codes = HostCodes(weight._parts.packed)
        bias_name = name + ("_bias" if is_bare else ".bias")
        return Matrix(name, weight, codes, self.floats(bias_name, shape[:-1]) if has_bias else None)

    def _is_ready(self, tensor: str, shape: tuple[int, ...]) -> bool:
        """Whether its bytes are those of a dense weight."""
        entry = self._tensors.entry(tensor)
        is_alike = entry.shape == shape and DTYPES.get(entry.dtype) == np.dtype(self.dtype)
        return is_alike and self._tensors.can_read_parts(tensor)

    def _dense_in_file(
        self, name: str, tensor: str, shape: tuple[int, ...]
    ) -> tuple[QuantizedWeight, Codes]:
        infinity = np.array(np.inf, self.dtype).view(np.uint16)

        def check(rows: Bytes) -> None:
            """As integers, NaN and infinity are the highest patterns of either sign."""
            if (
                rows.view(np.int16).max() >= infinity
                or rows.view(np.uint16).max() >= infinity | _SIGN
            ):
                with blaming_layer(name):
                    quantize(self._tensors.read(tensor), self.dtype)  # which says where

        self._unread.discard(tensor)
        n, k = shape
        zeros, ones = untouched_zeros((n, 2 * k)), np.ones((n, 1), np.float16)
        weight = QuantizedWeight._from_packed(
            zeros, ones, None, dtype=self.dtype, k=k, group_size=None
        )
        return weight, FileCodes(self._tensors, tensor, zeros.shape, check=check)

    def _read(
        self, checkpoint: Checkpoint, name: str, leaves: bool
    ) -> tuple[QuantizedWeight, Codes]:
        if leaves:
            weight = checkpoint._read_from(tensors := LeavingCodes(self._tensors), name)
            if tensors.left is None:
                return weight, HostCodes(weight._parts.packed)
            zeros, codes = tensors.left
            # A reader may have made other codes of the zeros, as it does for a width of 5 bits.
            packed = weight._parts.packed
            if packed.shape == zeros.shape and np.may_share_memory(packed, zeros):
                return weight, codes
        weight = checkpoint[name]
        return weight, HostCodes(weight._parts.packed)

    def _quantized(
        self,
        checkpoint: Checkpoint,
        name: str,
        shape: tuple[int, ...],
        has_bias: bool,
        leaves: bool,
    ) -> Matrix:
        (weight, codes), bias = self._read(checkpoint, name, leaves), checkpoint.bias(name)
        check_shape(name, weight.shape, shape)
        if bias is not None:
            check_shape(f"the bias of {name}", bias.shape, shape[:-1])
        elif has_bias:
            raise InputError(f"the bias of {name} is missing: check that the config fits the files")
        self._unread.difference_update(checkpoint._tensors_of(name))
        try:
            if (inputs := checkpoint.activation(name)) is not None:
                with blaming_layer(name):
                    check_pair(weight._parts, inputs.dtype, inputs.group_size)
        except UnsupportedError as lack:
            self.warn_of_wide_inputs(str(lack))
            inputs = None
        return Matrix(name, weight, codes, bias, inputs)
