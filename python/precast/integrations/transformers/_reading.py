"""Reads a stored layer's matrices, and prepares them for the activations that it declares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from precast._spec.errors import InputError, UnsupportedError, blaming_layer
from precast.checkpoints._activation import Activation
from precast.integrations._fallback import declared_or_wide, why_slow
from precast.integrations.transformers._sources import Source

Built = TypeVar("Built")


class Read(NamedTuple):
    """One matrix [N, K] of a checkpoint."""

    weight: Any  # a QuantizedWeight, or an array if a quantised checkpoint has it as floats
    bias: NDArray[Any] | None
    activation: Activation | None
    input_scale: Any

    @property
    def is_float(self) -> bool:
        return isinstance(self.weight, np.ndarray)


class Reader(NamedTuple):
    source: Source
    device: torch.device
    options: dict[str, Any]  # of a Linear

    def read(
        self, layer: str, *, transposed: bool, needs_bias: bool, is_stack: bool = False
    ) -> list[Read]:
        """One for a matrix, or one for each expert of a stack."""
        source = self.source
        stays_float = source.is_quantized and layer not in source.quantized
        with blaming_layer(layer):
            weights: list[Any] = (source.floats if stays_float else source.weights)(
                layer, transposed
            )
            bias = source.bias(layer, is_stack)
            if needs_bias and bias is None:
                raise InputError("its bias is missing: check that the config fits the files")
            if bias is not None and not needs_bias and not bias.any():
                bias = None  # GPTQ's tools store zeros for layers that have none
            if bias is not None and bias.size != len(weights) * weights[0].shape[0]:
                raise InputError(f"its bias has shape {list(bias.shape)}, which does not fit it")
            is_overridden = self.options.get("activation") is not None
            declared = None if stays_float or is_overridden else source.activation(layer)
        nothing = [None] * len(weights)
        biases = nothing if bias is None else list(bias.reshape(len(weights), -1))
        static = None if declared is None else declared.scale
        scales = nothing if static is None else np.broadcast_to(static, len(weights))
        return [
            Read(weight, bias, declared, scale)
            for weight, bias, scale in zip(weights, biases, scales, strict=True)
        ]

    def as_declared(
        self, name: str, declared: Activation | None, build: Callable[[dict[str, Any], bool], Built]
    ) -> Built:
        """`build` takes a layer's options, and whether they have the declared activations."""
        if declared is None:
            return build(self.options, False)

        def warn(error: UnsupportedError) -> None:
            self.source.keep_wide_activations(f"{name}: {error}")

        narrow = {"activation": declared.dtype, "activation_group_size": declared.group_size}
        return declared_or_wide(
            lambda: build(self.options | narrow, True),
            lambda: build(self.options, False),
            warn,
            slowness=why_slow(declared.dtype, self.device),
        )


def check_side_by_side(layer: str, matrices: Sequence[Read], needed: Sequence[int]) -> None:
    shapes = [matrix.weight.shape for matrix in matrices]
    for _, k in shapes:
        check_shape(layer, (sum(n for n, _ in shapes), k), needed)


def check_shape(layer: str, found: Sequence[int], needed: Sequence[int]) -> None:
    if tuple(found) != tuple(needed):
        raise InputError(
            f"layer {layer!r} makes a weight of shape {list(found)}, but the model needs "
            f"{list(needed)}: check that the config fits the files"
        )
