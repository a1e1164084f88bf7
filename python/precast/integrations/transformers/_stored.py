"""A quantised model taken apart for saving: its quantised layers, and its other tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from precast._arrays.host import to_numpy
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import InputError
from precast._weights.parts import Parts
from precast.checkpoints._activation import Activation
from precast.torch import Linear
from precast.torch._expert_matrices import Matrix
from precast.torch._model_experts import ModelExperts


@dataclass(frozen=True)
class StoredLayer:
    """What a checkpoint holds of a quantised layer."""

    parts: Parts
    bias: NDArray[Any] | None
    activation: Activation | None

    @classmethod
    def of(cls, layer: Linear) -> StoredLayer:
        bias = None if layer.bias is None else to_numpy(layer.bias, "bias")
        activation = None
        if layer._quantizes_x():
            scale = None if layer.input_scale is None else to_numpy(layer.input_scale, "the scale")
            activation = Activation(layer.activation, layer._options.activation_group_size, scale)
        return cls(layer._stored_weight()._parts, bias, activation)

    @classmethod
    def of_expert(cls, matrix: Matrix, experts: ModelExperts) -> StoredLayer:
        activation = None
        if experts.activation not in HALF_TYPES and not matrix.parts.code_type.is_dense:
            scale = None if matrix.input_scale is None else np.array(matrix.input_scale, np.float32)
            group_size = experts._options.activation_group_size
            activation = Activation(experts.activation, group_size, scale)
        return cls(matrix.parts, matrix.bias, activation)


def take_apart(model: nn.Module, outline: Any) -> tuple[dict[str, StoredLayer], dict[str, Tensor]]:
    """The layers and the other tensors by name, without those that loading ties to another."""
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        raise InputError("the model has tensors on the meta device: load its weights before saving")
    layers: dict[str, StoredLayer] = {}
    others: dict[str, Tensor] = {}

    def visit(module: nn.Module, prefix: str) -> None:
        if isinstance(module, Linear):
            layers[prefix.removesuffix(".")] = StoredLayer.of(module)
        elif isinstance(module, ModelExperts):
            visit(module.rest, prefix)
            for name, matrix in module._named_matrices():
                layers[prefix + name] = StoredLayer.of_expert(matrix, module)
        elif not any(isinstance(inner, Linear | ModelExperts) for inner in module.modules()):
            others.update(module.state_dict(prefix=prefix))
        else:
            module._save_to_state_dict(others, prefix, keep_vars=False)
            for name, child in module._modules.items():
                if child is not None:
                    visit(child, f"{prefix}{name}.")

    visit(model, "")
    for target, source in outline.all_tied_weights_keys.items():
        is_stored_twice = target != source and target in others and source in others
        if is_stored_twice and torch.equal(others[target], others[source]):
            del others[target]
    for key in outline._keys_to_ignore_on_save or ():
        others.pop(key, None)
    return layers, others
