"""The gated operators in torch, on the CPU and on a GPU."""

import torch

import precast
import precast.torch


def test_the_gated_operators_compile_and_pass_opcheck(device, backend):
    generator = torch.Generator().manual_seed(0)
    gate, up = (precast.quantize(w, "int4") for w in torch.randn(2, 64, 256, generator=generator))
    tensor, layout = precast.torch.prepare(precast.interleave(gate, up), device, "bfloat16")
    x = (torch.randn(5, 256, generator=generator) / 16).to(device, torch.bfloat16)

    def block(x):
        y = precast.torch.matmul(x, tensor, layout)
        apart = precast.torch.gated_activation(y[:, 0::2], y[:, 1::2], function="gelu_tanh")
        return y, apart, precast.torch.gated_matmul(x, tensor, layout, function="gelu_tanh")

    y, apart, together = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)(x)
    right = torch.nn.functional.gelu(y[:, 0::2].float(), approximate="tanh") * y[:, 1::2]
    torch.testing.assert_close(apart.float(), right, rtol=2**-8, atol=2**-18)
    assert torch.equal(apart, together)
    torch.library.opcheck(torch.ops.precast.gated_matmul.default, (x, tensor, layout))
    torch.library.opcheck(torch.ops.precast.gated_activation.default, tuple(y.chunk(2, dim=1)))
