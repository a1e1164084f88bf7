"""A checkpoint's tensors, float or quantised, each read with its shape checked and ticked off."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import untouched_zeros
from precast._arrays.safetensors import DTYPES
from precast._operators.matmul.activations import check_pair
from precast._spec.errors import InputError, UnsupportedError, blaming_layer
from precast._spec.quantization import Settings
from precast._weights import QuantizedWeight
from precast._weights.formats import weight_type
from precast._weights.parts import check_finite
from precast._weights.quantize import quantize
from precast.checkpoints._activation import Activation
from precast.checkpoints._checkpoint import Checkpoint
from precast.checkpoints._tensors import FLOATS, Tensors
from precast.checkpoints._unclaimed import refuse_quantized
from precast.llm._codes import Bytes, Codes, FileCodes, HostCodes, LeavingCodes
from precast.llm._options import Options

log = logging.getLogger("precast")

_CODE_SUFFIXES = ("weight", "weight_packed", "blocks")
_SIGN = 0x8000  # of both 16-bit types


class Matrix(NamedTuple):
    name: str
    weight: QuantizedWeight  # which has zeros for codes that are still in their file
    codes: Codes
    bias: NDArray[Any] | None = None
    inputs: Activation | None = None


class Source:
    def __init__(
        self, place: Path, settings: Settings | None, options: Options, dtype: str
    ) -> None:
        self.dtype, self._options = dtype, options
        self._checkpoint: Checkpoint | None = None
        self._tensors: Tensors
        if settings is None:
            self._tensors = Tensors(place if place.is_dir() else place.parent, place, None)
            refuse_quantized(self._tensors)
        elif options.weights is not None:
            raise InputError(
                f"weights is {options.weights!r}, but the checkpoint is quantised already "
                f"({settings.method}): leave it out, or load the float model"
            )
        else:
            self._checkpoint = Checkpoint(place, settings)
            self._tensors = self._checkpoint._tensors
        self._unread = set(self._tensors)
        self._first_warning = threading.Lock()

    @property
    def file_bytes(self) -> int:
        return sum(entry.stop - entry.start for entry in self._tensors.sound_entries().values())

    def least_bytes(self, is_harmless: Callable[[str], bool]) -> int:
        """The loaded weights take at least this. Zero points and indices may be left behind."""
        types = (self._options.weights, self._options.head)
        float_bits = min((weight_type(name).bits for name in types if name), default=16)
        total = 0
        for name, entry in self._tensors.sound_entries().items():
            if entry.dtype in (*FLOATS, "F64") and not is_harmless(name):
                total += math.prod(entry.shape) * float_bits // 8
            elif name.endswith(_CODE_SUFFIXES) and not is_harmless(name):
                total += entry.stop - entry.start
        return total

    @property
    def rounds_head(self) -> bool:
        return self._options.head is not None

    def is_quantized(self, name: str) -> bool:
        return name in (self._checkpoint or ())

    def has(self, name: str) -> bool:
        return name in self._tensors

    def has_layer(self, name: str) -> bool:
        return self.has(f"{name}.weight") or self.has(name) or self.is_quantized(name)

    def floats(self, name: str, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
        entry = self._tensors.entry(name)
        if entry.dtype not in (*FLOATS, "F64"):
            raise InputError(
                f"{name} is {entry.dtype}, not floats: check the config's quantisation"
            )
        if shape is not None:
            _check_shape(name, entry.shape, shape)
        self._unread.discard(name)
        return self._tensors.read(name)

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        values = self.floats(name, (size,)).astype(np.float32)
        check_finite(values, name)
        return values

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
        """A layer [N, K] or a stack [E, N, K]. Floats are rounded as the options say for `role`.

        A quantised layer is never transposed, and keeps any bias that its writer gave it.
        """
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
            with blaming_layer(name):
                weight = quantize(floats, self.dtype) if rounding is None else rounding(floats)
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
        _check_shape(name, weight.shape, shape)
        if bias is not None:
            _check_shape(f"the bias of {name}", bias.shape, shape[:-1])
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

    def warn_of_wide_inputs(self, cause: str) -> None:
        if self._first_warning.acquire(blocking=False):
            log.warning("Keeping 16-bit activations where the declared ones cannot run: %s", cause)

    def check_all_read(self, is_harmless: Callable[[str], bool]) -> None:
        """A tensor without a place is a part of the model that would silently be left out."""
        if left := sorted(name for name in self._unread if not is_harmless(name)):
            raise UnsupportedError(
                f"the checkpoint has tensors that a model of this config does not use, such as "
                f"{left[0]}: check that the config fits the files"
            )


def _check_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise InputError(
            f"{name} has shape {list(found)}, but the config calls for {list(wanted)}: "
            "check that the config fits the files"
        )
