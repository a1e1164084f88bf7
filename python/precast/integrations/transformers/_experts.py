"""A mixture's experts as separate linear layers, which run one expert after another."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from precast.torch import Linear


def projection_names(module: nn.Module) -> tuple[str, ...]:
    """The stacked weights of one of transformers' expert modules. Other modules have none."""
    if not hasattr(module, "has_gate") or not hasattr(module, "is_transposed"):
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class Experts(nn.Module):  # type: ignore[misc]
    """`rest` is the model's own module without its weights, for its activation and any norm.

    Each expert's projection is a list of layers, whose results are joined.
    """

    def __init__(self, rest: Any, up: list[list[Linear]], down: list[list[Linear]]) -> None:
        super().__init__()
        self.rest = rest
        self.up, self.down = (nn.ModuleList(map(nn.ModuleList, layers)) for layers in (up, down))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        rest, total = self.rest, torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            tokens, slots = torch.where(top_k_index == expert)
            inner = _project(self.up[expert], hidden_states[tokens])
            inner = rest._apply_gate(inner) if rest.has_gate else rest.act_fn(inner)
            y = _project(self.down[expert], inner)
            if getattr(rest, "has_post_expert_norm", False):
                y = rest._apply_post_expert_norm(y, top_k_index[tokens, slots])
            total.index_add_(0, tokens, y.float() * top_k_weights[tokens, slots, None])
        return total.to(hidden_states.dtype)


def _project(layers: nn.ModuleList, x: Tensor) -> Tensor:
    return layers[0](x) if len(layers) == 1 else torch.cat([layer(x) for layer in layers], -1)
