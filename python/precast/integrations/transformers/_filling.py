"""Puts quantised layers in the places that transformers' loader left empty."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from precast._spec.errors import InputError, blaming_layer
from precast.integrations.transformers._mixtures import fill_experts
from precast.integrations.transformers._plan import Plan
from precast.integrations.transformers._reading import Reader, check_shape
from precast.integrations.transformers._scaled import ScaledActivation
from precast.integrations.transformers._sources import Source
from precast.torch import Linear
from precast.torch._conversion import finish_experts, replace_module
from precast.torch._float_layers import is_transposed
from precast.torch._model_experts import LoopWarning
from precast.torch._name_patterns import NamePatterns
from precast.torch._state import from_numpy


def float_state(plan: Plan, source: Source, outline: Any) -> dict[str, Tensor]:
    """The tensors that transformers loads, by their stored names."""
    state = {key: from_numpy(source.tensors.read(key)) for key in plan.others}
    for place, layer in plan.dequantized.items():
        placeholder = outline.get_parameter_or_buffer(place.target)
        matrices = [
            torch.from_numpy(weight.dequantize()).to(placeholder.dtype)
            for weight in source.weights(layer, transposed=False)
        ]
        values = torch.stack(matrices) if placeholder.ndim == 3 else torch.cat(matrices)
        check_shape(layer, values.shape, placeholder.shape)
        state[place.key] = values
    return state


@dataclass(frozen=True)
class Filler:
    model: Any
    source: Source
    device: torch.device
    options: dict[str, Any]  # of a Linear

    @property
    def reader(self) -> Reader:
        return Reader(self.source, self.device, self.options)

    def fill(self, plan: Plan, skip: NamePatterns) -> None:
        model = self.model
        # A module that the model uses in several places has several names.
        modules = {name: model.get_submodule(name) for name in plan.linears}
        linears = {}
        for name, module in modules.items():
            if module not in linears:
                linears[module] = self._linear(module, plan.linears[name])
            replace_module(model, name, linears[module])
        warning = LoopWarning()
        for name, pieces in plan.experts.items():
            fill_experts(model, name, pieces, self.reader, warning)
        for name in dict.fromkeys(plan.rearranged):
            with blaming_layer(name):
                loaded, format = model.get_submodule(name), self.source.format
                linear = Linear.from_linear(loaded, *format, device=self.device, **self.options)
            replace_module(model, name, linear)
        for name, key in plan.scaled.items():
            self._scale(name, key)
        finish_experts(model, skip, warning)

    def _linear(self, module: nn.Module, layer: str) -> Linear:
        transposed = is_transposed(module)
        read, *others = self.reader.read(
            layer, transposed=transposed, needs_bias=module.bias is not None
        )
        shape = (1 + len(others), *read.weight.shape) if others else read.weight.shape
        check_shape(layer, shape, module.weight.shape[:: -1 if transposed else 1])

        def build(options: dict[str, Any], is_narrow: bool) -> Linear:
            place = self.device, module.weight.dtype
            scale = read.input_scale if is_narrow else None
            return Linear.from_weight(read.weight, read.bias, *place, input_scale=scale, **options)

        with blaming_layer(layer):
            linear = self.reader.as_declared(layer, read.activation, build)
        linear._replaces_transposed = transposed
        return linear

    def _scale(self, name: str, key: str) -> None:
        scales = from_numpy(self.source.tensors.read(key)).to(self.model.dtype)
        siblings = self.model.get_submodule(name.rpartition(".")[0]).children()
        widths = {(layer.in_features,) for layer in siblings if hasattr(layer, "in_features")}
        if tuple(scales.shape) not in widths or not (scales.isfinite() & (scales != 0)).all():
            raise InputError(
                f"{key} has shape {list(scales.shape)}, but needs one finite divisor for each "
                "input of the next layer: quantise the model again"
            )
        if (scales != 1).any():
            scaled = ScaledActivation(self.model.get_submodule(name), scales)
            replace_module(self.model, name, scaled)
