"""`Experts`: a module that holds a prepared layer of experts, and saves the portable weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precast._arrays.host import as_int
from precast._operators.moe.layer import Layer, read_layer
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import InputError, PrecastError, blaming
from precast._weights import QuantizedWeight
from precast._weights.state import FORMAT, NAMES, REQUIRED
from precast.torch._blank import USUAL, blank_weight
from precast.torch._expert_matrices import (
    DOWN,
    Matrices,
    Matrix,
    by_role,
    each_of,
    layer_of,
    matrices_of,
    weights_of,
    without_values,
)
from precast.torch._linear import Options
from precast.torch._module import PreparedModule
from precast.torch._moe_binding import matrices_on_host
from precast.torch._moe_layout import GpuLayout, parse_experts_layout
from precast.torch._moe_operator import moe
from precast.torch._moe_preparing import prepare_layer, reload_on_gpu
from precast.torch._operators import HALVES
from precast.torch._preparing import resolve_device
from precast.torch._pretrained_methods import adapt_transformers
from precast.torch._state import for_pickle, from_pickle

# The options that say what an expert computes. The others are those of a `Linear`.
_FORMULA = ("function", "limit", "slope", "offset", "weights_on_input")


class Experts(PreparedModule[Matrices]):
    """A mixture's quantised experts, for inference. A new layer's weights are all zeros.

    `dtype` is the float type of the model around it. `options` are those of a `Linear`, and
    `function`, `limit`, `slope`, `offset` and `weights_on_input` of `precast.prepare_experts`.

    On a GPU, the buffer `prepared` is all that the layer takes there. That layout cannot be
    undone exactly, so the portable weights stay in host memory.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        gated: bool = True,
        weight_dtype: str = "int4",
        group_size: int | None = USUAL,
        **options: Any,
    ) -> None:
        count, hidden = as_int(num_experts, "num_experts"), as_int(hidden_size, "hidden_size")
        inner = as_int(intermediate_size, "intermediate_size")
        if min(count, hidden, inner) < 1:
            raise InputError(
                f"the layer has {count} experts, a hidden size of {hidden} and an intermediate "
                f"size of {inner}: each must be 1 or more"
            )

        def blank(n: int, k: int) -> Matrix:
            parts = blank_weight(n, k, weight_dtype, group_size)._parts
            return Matrix(parts, np.zeros(n, np.float32) if bias else None)

        up, down = blank(inner, hidden), blank(hidden, inner)
        expert = by_role(up, up, down) if gated else by_role(up, down)
        self._set_up([expert] * count, options)
        self._start([expert] * count, device, dtype)

    @classmethod
    def from_weights(
        cls,
        gate_up: Any,
        down: Any,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        gate_up_bias: Any = None,
        down_bias: Any = None,
        interleaved: bool = False,
        **options: Any,
    ) -> Experts:
        """A layer for any portable weights and biases that `precast.prepare_experts` takes."""
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        matrices = matrices_of(read_layer(gate_up, down, interleaved=interleaved, **biases))
        layer = cls.__new__(cls)
        layer._set_up(matrices, options)
        layer._start(matrices, device, dtype)
        return layer

    @property
    def gate_up(self) -> list[Any]:
        """Each expert's portable weights (gate, up), or its one weight if there is no gate."""
        return weights_of(self._stored_weight())[0]

    @property
    def down(self) -> list[QuantizedWeight]:
        return weights_of(self._stored_weight())[1]

    @property
    def activation(self) -> str:
        return self._activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For each token [T, H], the weighted sum of its k experts' results."""
        x, weights = hidden_states, top_k_weights
        if x.dtype not in self._input_dtypes and self._may_round(x):
            x = x.to(self._input_dtypes[-1])
        if weights.dtype is not x.dtype and weights.dtype in HALVES:
            weights = weights.float()
        y = moe(x, self.prepared, self.layout, top_k_index, weights)
        return y if x is hidden_states else y.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        parts = self._portable[0][DOWN].parts
        formula = "".join(f", {name}={value!r}" for name, value in self._formula.items())
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, weight_dtype={parts.dtype!r}, "
            f"group_size={parts.group_size}, activation={self.activation!r}{formula}"
        )

    def _set_up(self, matrices: Matrices, options: dict[str, Any]) -> None:
        super().__init__()
        self._formula = {name: options[name] for name in _FORMULA if name in options}
        others = {name: value for name, value in options.items() if name not in _FORMULA}
        self._options = Options.of(others, besides=_FORMULA)
        self.num_experts = len(matrices)
        self.hidden_size, self.intermediate_size = matrices[0][DOWN].parts.shape

    def _adopt(self, weight: Matrices, device: Any, dtype: torch.dtype) -> None:
        adapt_transformers()
        device, activation = resolve_device(device), self._activation_for(weight, dtype)
        wanted = activation if activation in HALF_TYPES else _half_for(dtype)
        prepared, text = prepare_layer(self._layer_of(weight, dtype), device, wanted)
        layout, names = parse_experts_layout(text), [wanted]
        if activation not in HALF_TYPES:
            others = layout.input_dtypes if isinstance(layout, GpuLayout) else HALF_TYPES
            names = [*(name for name in others if name != wanted), wanted]
        self._input_dtypes = tuple(getattr(torch, name) for name in names)
        self._keep(weight, prepared, text, dtype)

    def _keep(self, weight: Matrices, prepared: Tensor, layout: str, dtype: torch.dtype) -> None:
        self.register_buffer("prepared", prepared, persistent=False)
        self.layout, self._dtype = layout, dtype
        self._is_held_once = prepared.is_cpu and bool(layout)  # with its values only in `prepared`
        if prepared.is_meta or self._is_held_once:
            weight = without_values(weight, keeps_biases=self._is_held_once)
        self._portable: Matrices = weight
        self._activation = self._activation_for(weight, dtype)

    def _reload(self, weight: Matrices) -> None:
        if self.prepared.is_cuda:
            reload_on_gpu(self.prepared, self.layout, self._layer_of(weight, self._dtype))
            self._portable = weight
        else:  # where no graph holds an address
            self._adopt(weight, self.prepared.device, self._dtype)

    def _layer_of(self, weight: Matrices, dtype: torch.dtype) -> Layer:
        return layer_of(
            weight,
            activation=self._activation_for(weight, dtype),
            activation_group_size=self._options.activation_group_size,
            batch_invariant=self._options.batch_invariant,
            **self._formula,
        )

    def _activation_for(self, weight: Matrices, dtype: torch.dtype) -> str:
        """Dense matrices have a say only if all are dense."""
        quantized = (m for m in each_of(weight) if not m.parts.code_type.is_dense)
        sample = QuantizedWeight._of(next(quantized, weight[0][DOWN]).parts)
        return str(self._options.resolved(sample, dtype).activation)

    def _serves(self, dtype: torch.dtype) -> bool:
        if self._activation_for(self._portable, dtype) != self.activation:
            return False
        return self.activation in HALF_TYPES or _half_for(dtype) == _half_for(self._dtype)

    def _stored_weight(self) -> Matrices:
        if not self._is_held_once:
            return self._portable
        found = iter(matrices_on_host(self.prepared, self.layout))
        return [
            {role: matrix._replace(parts=next(found)) for role, matrix in expert.items()}
            for expert in self._portable
        ]

    def _for_pickle(self) -> Any:
        is_meta = self.prepared.is_meta
        return [
            [(for_pickle(m.parts, is_meta), m.bias, m.input_scale) for m in expert.values()]
            for expert in self._stored_weight()
        ]

    def _from_pickle(self, stored: Any) -> Matrices:
        return [
            by_role(*(Matrix(from_pickle(parts), *terms) for parts, *terms in expert))
            for expert in stored
        ]

    def _name_of(self, number: int, role: str) -> str:
        """As in checkpoints, such as "3.gate_proj"."""
        return f"{number}.{role}"

    def _named_matrices(self, needs_values: bool = True) -> Iterator[tuple[str, Matrix]]:
        for number, expert in enumerate(self._stored_weight() if needs_values else self._portable):
            for role, matrix in expert.items():
                yield self._name_of(number, role), matrix

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, matrix in self._named_matrices():
            for key, tensor in matrix.to_state(self.prepared.device).items():
                destination[f"{prefix}{name}.{key}"] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            states, missing = self._take_states(state_dict, prefix)
            missing_keys += missing
            if missing and any(states.values()):  # even without `strict`
                raise InputError(f"{missing[0]} is missing: load a layer's experts together")
            if not missing:
                self._load_states(states, assign)
        except PrecastError as error:
            error_msgs.append(f"{prefix[:-1] or 'Experts'}: {error}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _take_states(
        self, state_dict: dict[str, Any], prefix: str
    ) -> tuple[dict[str, dict[str, Any]], list[str]]:
        """Takes each matrix's entries out of the state dict, and lists the keys that it lacks."""
        states, missing = {}, []
        scale = () if self.activation in HALF_TYPES else ("input_scale",)
        for name, matrix in self._named_matrices(needs_values=False):
            start, bias = f"{prefix}{name}.", () if matrix.bias is None else ("bias",)
            found = [key for key in (*NAMES, *bias, *scale) if start + key in state_dict]
            states[name] = {key: state_dict.pop(start + key) for key in found}
            missing += [start + key for key in (*REQUIRED, *bias) if key not in found]
        return states, missing

    def _load_states(self, states: dict[str, dict[str, Any]], assign: bool) -> None:
        format = states[self._name_of(0, DOWN)][FORMAT]
        if not self._can_load(format, assign):
            return

        def read(name: str, old: Matrix) -> Matrix:
            with blaming(name):
                new = Matrix.from_state(states[name])
                if new.parts.shape != old.parts.shape:
                    raise InputError(
                        f"the weight has shape {list(new.parts.shape)}, but the layer needs "
                        f"{list(old.parts.shape)}: load it into a model of the same sizes"
                    )
            return new

        matrices = [
            {role: read(self._name_of(number, role), old) for role, old in expert.items()}
            for number, expert in enumerate(self._portable)
        ]
        if assign:
            self._adopt(matrices, format.device, self._dtype)
        else:
            self._reload(matrices)


def _half_for(dtype: torch.dtype) -> str:
    return "float16" if dtype == torch.float16 else "bfloat16"
