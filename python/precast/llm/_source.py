"""A checkpoint's tensors, float or quantised, each read with its shape checked and ticked off."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._operators.matmul.activations import check_pair
from precast._spec.errors import InputError, UnsupportedError, blaming_layer
from precast._spec.quantization import Settings
from precast._weights import QuantizedWeight
from precast._weights.parts import check_finite
from precast._weights.quantize import quantize
from precast.checkpoints._activation import Activation
from precast.checkpoints._checkpoint import Checkpoint
from precast.checkpoints._tensors import FLOATS, Tensors, TensorSource
from precast.checkpoints._unclaimed import refuse_quantized
from precast.llm._options import Options

log = logging.getLogger("precast")


class Matrix(NamedTuple):
    weight: QuantizedWeight
    bias: NDArray[Any] | None
    inputs: Activation | None


class Source:
    def __init__(
        self, place: Path, settings: Settings | None, options: Options, dtype: str
    ) -> None:
        self.dtype, self._options = dtype, options
        self._checkpoint: Checkpoint | None = None
        self._tensors: TensorSource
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
        self._has_warned = False

    def has(self, name: str) -> bool:
        return name in self._tensors

    def has_layer(self, name: str) -> bool:
        return self.has(f"{name}.weight") or self.has(name) or name in (self._checkpoint or ())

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
        has_bias: bool = False,
        stays_wide: bool = False,
        is_transposed: bool = False,
    ) -> Matrix:
        """A layer [N, K] or a stack [E, N, K]. `stays_wide` spares floats from `weights`.

        A quantised layer is never transposed, and keeps any bias that its writer gave it.
        """
        if self._checkpoint is not None and name in self._checkpoint:
            return self._quantized(self._checkpoint, name, shape, has_bias)
        is_bare = self.has(name)  # as a stack's parameter is
        stored_shape = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
        floats = self.floats(name if is_bare else f"{name}.weight", stored_shape)
        if is_transposed:
            floats = floats.swapaxes(-1, -2)
        bias = (
            self.floats(name + ("_bias" if is_bare else ".bias"), shape[:-1]) if has_bias else None
        )
        with blaming_layer(name):
            if stays_wide or self._options.weights is None:
                return Matrix(quantize(floats, self.dtype), bias, None)
            return Matrix(self._options.quantized(floats), bias, None)

    def _quantized(
        self, checkpoint: Checkpoint, name: str, shape: tuple[int, ...], has_bias: bool
    ) -> Matrix:
        weight, bias = checkpoint[name], checkpoint.bias(name)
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
        return Matrix(weight, bias, inputs)

    def warn_of_wide_inputs(self, cause: str) -> None:
        if not self._has_warned:
            log.warning("Keeping 16-bit activations where the declared ones cannot run: %s", cause)
        self._has_warned = True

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
