"""Faults of other kernel libraries under torch.compile."""

import torch
from torch import nn

from precast.torch import Linear


@torch.library.custom_op("stranger::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


def test_a_layer_compiles_beside_identity_and_an_unknown_operator():
    identity, layer = nn.Identity(), Linear.from_linear(nn.Linear(256, 48).bfloat16())

    def model(x):
        return layer(halve(identity(x)))

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (1, 7, 300):
        x = torch.randn(m, 256).bfloat16()
        assert torch.equal(compiled(x), model(x))
