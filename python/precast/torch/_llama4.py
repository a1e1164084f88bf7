"""Llama 4's block of experts, whose own forward pass gives every token to every expert."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from precast.torch._experts import Experts
from precast.torch._float_layers import without_wrapper


class Llama4Block(nn.Module):  # type: ignore[misc]
    """It gives a token only to the experts that its router chose. `adapt_block` makes one."""

    def forward(self, hidden_states: Tensor) -> Any:
        if not isinstance(self.experts, Experts):  # since a state dict has brought floats back
            return self._original_class.forward(self, hidden_states)
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)  # whose scores are zero for the experts not chosen
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def is_llama4_block(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextMoe" or isinstance(module, Llama4Block)


def adapt_block(block: nn.Module) -> None:
    """In place, so that it keeps its modules, its hooks and its places in the model."""
    if not isinstance(block, Llama4Block):
        block.__dict__ = without_wrapper(block) | {"_original_class": type(block)}
        block.__class__ = Llama4Block
