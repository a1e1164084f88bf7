"""Small layers of experts as checkpoints, and what they should give, in plain float64."""

import numpy as np
import torch
from torch.nn import functional

from support.quantized_models import Model

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# Of a token's length. A weight, an inner value and two results are each rounded to 16 bits. With
# 8-bit activations x and the inner values are rounded too, which for FP8 moves them by about 3%.
TOLERANCE = {"bfloat16": 0.015, "float16": 0.002, "int8": 0.04, "fp8_e4m3": 0.08}


def expert_shapes(prefix, count, hidden, inner, names=PROJECTIONS):
    """Each matrix's shape, and its expert, by its name."""
    shapes, experts = {}, {}
    for expert in range(count):
        for name in names:
            layer = f"{prefix}.{expert}.{name}"
            shapes[layer] = (hidden, inner) if name == names[-1] else (inner, hidden)
            experts[layer] = expert
    return shapes, experts


class Experts(Model):
    """Each expert has its own column order. `stacks` has the values of each projection."""

    def __init__(self, kind, count=4, hidden=256, inner=384, names=PROJECTIONS, **options):
        self.prefix, self.names = options.pop("prefix", "experts"), names
        self.count, self.hidden, self.inner = count, hidden, inner
        shapes, experts = expert_shapes(self.prefix, count, hidden, inner, names)
        super().__init__(kind, shapes, **{"odd": experts} | options)
        self.stacks = [self.stack_of(self.values, name) for name in names]
        self.biases = None

    def add_biases(self):
        random, biases = np.random.default_rng(0), {}
        for layer, values in self.values.items():
            biases[layer] = (random.standard_normal(len(values)) / 4).astype(np.float16)
        self.tensors |= {f"{layer}.bias": bias for layer, bias in biases.items()}
        self.biases = [self.stack_of(biases, name) for name in self.names]
        return self

    def stack_of(self, arrays, name):
        layers = [f"{self.prefix}.{expert}.{name}" for expert in range(self.count)]
        return torch.tensor(np.stack([arrays[layer] for layer in layers])).double()


def silu_and_multiply(values):
    gate, up = values.chunk(2, dim=-1)
    return functional.silu(gate) * up


def expected(x, ids, weights, stacks, biases=None, function=silu_and_multiply, on_input=False):
    """`function` takes an expert's gate and up values, side by side."""
    x, ids, weights = x.cpu().double(), ids.cpu(), weights.cpu().double()
    biases = biases or [stack.new_zeros(stack.shape[:2]) for stack in stacks]
    first, first_bias = torch.cat(stacks[:-1], dim=1), torch.cat(biases[:-1], dim=1)
    y = torch.zeros_like(x)
    for token, slot in (ids >= 0).nonzero():
        expert, weight = ids[token, slot], weights[token, slot]
        inner = function(
            first[expert] @ x[token] * (weight if on_input else 1) + first_bias[expert]
        )
        y[token] += (stacks[-1][expert] @ inner + biases[-1][expert]) * (1 if on_input else weight)
    return y


def random_call(tokens, hidden, count, dtype, top_k=2, device="cpu"):
    """x, ids and weights."""
    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, hidden, generator=generator).to(device, dtype)
    weights, ids = torch.rand(tokens, count, generator=generator).topk(top_k)
    return x, ids.to(device, torch.int32), weights.to(device)


def assert_close(y, right, activation):
    assert y.shape == right.shape
    errors, lengths = (y.cpu().double() - right).norm(dim=1), right.norm(dim=1)
    assert (errors <= TOLERANCE[activation] * lengths).all(), (errors / lengths).max()
