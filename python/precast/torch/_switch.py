"""The experts of Switch Transformers, which are separate modules with two linear layers each."""

from __future__ import annotations

from dataclasses import asdict

import torch
from torch import Tensor, nn

from precast.torch._expert_matrices import UP, by_role
from precast.torch._float_layers import HOOK_TABLES
from precast.torch._linear import Linear
from precast.torch._model_experts import LoopWarning, ModelExperts, matrix_of


class SwitchExperts(ModelExperts):
    """Its state dict has the keys of the linear layers that it replaces."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`top_k_index` is one-hot, and all zeros for a token that its expert has no room for."""
        is_chosen, ids = top_k_index.max(-1)
        return self._mix(hidden_states, torch.where(is_chosen > 0, ids, -1), top_k_weights)

    def _name_of(self, number: int, role: str) -> str:
        return f"expert_{number}.{'wi' if role == UP else 'wo'}"


def can_fuse_switch(module: nn.Module) -> bool:
    """Whether these are such experts, all quantised with the same options and without hooks."""
    if type(module).__name__ != "SwitchTransformersExperts":
        return False
    layers = [layer for expert in module.values() for layer in (expert.wi, expert.wo)]
    inner = [part for expert in module.values() for part in expert.modules()]
    return (
        all(isinstance(layer, Linear) for layer in layers)
        and len({layer._options for layer in layers}) == 1
        and not any(part._forward_hooks or part._forward_pre_hooks for part in inner)
        and not any(expert.act.state_dict() for expert in module.values())
    )


def fuse_switch(module: nn.Module, warning: LoopWarning) -> SwitchExperts:
    experts = list(module.values())
    stacked = nn.Module().train(module.training)  # what a module of stacked experts would say
    stacked.has_gate, stacked.is_transposed, stacked.act_fn = False, False, experts[0].act
    for table in HOOK_TABLES:
        setattr(stacked, table, getattr(module, table))
    matrices = [by_role(matrix_of(expert.wi), matrix_of(expert.wo)) for expert in experts]
    sample = experts[0].wi
    place = sample.prepared.device, sample._dtype
    return SwitchExperts(stacked, matrices, *place, asdict(sample._options), warning)
