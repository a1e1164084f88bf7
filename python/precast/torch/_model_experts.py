"""`Experts` in the place of a transformers model's own module of experts."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import Tensor, nn

from precast._spec.errors import UnsupportedError
from precast.torch._expert_loop import ExpertLoop
from precast.torch._expert_matrices import DOWN, Matrices, Matrix, each_of
from precast.torch._experts import Experts
from precast.torch._float_experts import is_llama4, without_stacks
from precast.torch._float_layers import HOOK_TABLES
from precast.torch._gate_probe import find_formula
from precast.torch._linear import Linear, Options
from precast.torch._migration import rename_stored_experts
from precast.torch._preparing import resolve_device
from precast.torch._stand_in import untraced

log = logging.getLogger("precast")


class LoopWarning:
    """A model's layers share one, so that it warns only once. A copy of the model warns anew."""

    def __init__(self) -> None:
        self._is_given = False

    def give(self, cause: str) -> None:
        if not self._is_given:
            log.warning(
                "Running experts one after another, which is many times slower and cannot be "
                "captured in a graph, because %s",
                cause,
            )
        self._is_given = True

    def __reduce__(self) -> tuple[Any, ...]:
        return LoopWarning, ()


class ModelExperts(Experts):
    """`rest` is the model's own module without its weights, for its function and any norm.

    Where the fused kernels cannot serve the layer, its experts run one after another. That is
    decided anew for each device.
    """

    _loop: ExpertLoop | None = None

    def __init__(
        self,
        original: nn.Module,
        matrices: Matrices,
        device: Any,
        dtype: torch.dtype,
        options: dict[str, Any],
        warning: LoopWarning,
    ) -> None:
        self._set_up(matrices, {})
        self._options = Options.of(options)
        self.rest, self._warning = without_stacks(original), warning
        formula = find_formula(self.rest, matrices[0][DOWN].parts.k)
        self._has_known_function = formula is not None
        self._formula = (formula or {}) | {"weights_on_input": is_llama4(original)}
        for table in HOOK_TABLES:  # the very tables, so that a hook's handle still removes it
            setattr(self, table, getattr(original, table))
        self.training = original.training
        self._start(matrices, device, dtype)

    @property
    def is_fused(self) -> bool:
        return self._loop is None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not getattr(self.rest, "has_post_expert_norm", False):
            return self._mix(hidden_states, top_k_index, top_k_weights)
        # The norm comes before the sum, so each slot runs as a token of its own.
        tokens, top_k = top_k_index.shape
        ids, weights = top_k_index.reshape(-1, 1), top_k_weights.reshape(-1, 1)
        results = self._mix(
            hidden_states.repeat_interleave(top_k, 0), ids, torch.ones_like(weights)
        )
        places = ids.clamp(0, self.num_experts - 1)
        normed = self.rest._apply_post_expert_norm(results, places[:, 0])
        terms = torch.where(places == ids, normed.float() * weights, 0)
        return terms.view(tokens, top_k, self.hidden_size).sum(1).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, is_fused={self.is_fused}"

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if (loop := self._loop) is None:
            return super().forward(x, ids, weights)
        on_input = self._formula["weights_on_input"]
        return untraced(lambda: loop.run(self.rest, x, ids, weights, on_input))

    def _adopt(self, weight: Matrices, device: Any, dtype: torch.dtype) -> None:
        device = resolve_device(device)
        try:
            self._check_fusible(weight)
            super()._adopt(weight, device, dtype)
            self._loop = None
        except UnsupportedError as cause:
            self._loop = ExpertLoop(weight, device, dtype, self._options)
            self._keep(weight, torch.empty(0, dtype=torch.uint8, device=device), "", dtype)
            self._warning.give(str(cause))

    def _check_fusible(self, weight: Matrices) -> None:
        if not self._has_known_function:
            raise UnsupportedError(
                f"the kernels lack the activation function of {type(self.rest).__name__}: "
                "to keep transformers' own experts, name them in skip"
            )
        if len({matrix.parts.code_type.is_dense for matrix in each_of(weight)}) > 1:
            raise UnsupportedError(
                "some of a layer's experts are floats, and others are not: "
                "quantise all of them, in one format"
            )

    def _reload(self, weight: Matrices) -> None:
        if self.is_fused:
            super()._reload(weight)
        else:
            self._adopt(weight, self.prepared.device, self._dtype)

    def _serves(self, dtype: torch.dtype) -> bool:
        return super()._serves(dtype) if self.is_fused else dtype == self._dtype

    def _take_states(
        self, state_dict: dict[str, Any], prefix: str
    ) -> tuple[dict[str, dict[str, Any]], list[str]]:
        rename_stored_experts(state_dict, prefix, self.rest)
        return super()._take_states(state_dict, prefix)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_loop"}


def matrix_of(layer: Linear) -> Matrix:
    parts = layer._stored_weight()._parts
    if layer.prepared.is_meta:
        return Matrix.of(parts, None if layer.bias is None else [0.0] * layer.out_features)
    return Matrix.of(parts, layer.bias, layer.input_scale)
