"""Layers of experts on a GPU, each beside its twin on the CPU, which runs the reference."""

from dataclasses import replace

import numpy as np
import pytest

import precast
from precast import _driver
from precast._operators.matmul.operands import random_weight
from precast._packs.operators import operators_for
from support.gpu import bits_that_differ, pack_under_test, torch

USUAL = "int4_g128_bfloat16"
# Of a token's length. Rounding a weight, an inner value and two results each adds about 0.4 units
# in the last place. An 8-bit inner value can fall on either side of a tie.
TOLERANCE = {"bfloat16": 0.015, "float16": 0.002, "int8": 0.03, "fp8_e4m3": 0.05}


def rows():
    """The pack's operators of experts for this GPU, by format."""
    every = operators_for(pack_under_test(), _driver.device(0))
    return {row.identity["format"]: row for row in every if row.signature.kind == "moe"}


def require_experts(format):
    if format not in rows():
        pytest.skip(f"the pack lacks experts of {format} for this GPU")


def matrices(format, experts, n, k, seed=0, **changes):
    """A list of random weights. `changes` are to the format's WeightKind."""
    require_experts(format)
    kind = replace(pack_under_test().kind(format, n, k), **changes)
    every = [random_weight(kind, np.random.default_rng([seed, n, k, e])) for e in range(experts)]
    return [precast.QuantizedWeight._of(replace(m, table=every[0].table)) for m in every]


def routing(tokens, top_k, experts, seed=0):
    """int64 ids as torch.topk gives them, and float32 weights."""
    generator = torch.Generator().manual_seed(seed)
    weights, ids = torch.rand(tokens, experts, generator=generator).topk(top_k)
    return ids.cuda(), weights.cuda()


def assert_same_bits(y, expected):
    assert y.shape == expected.shape
    assert int(bits_that_differ(y, expected)) == 0


class Twins:
    def __init__(self, format, gate_up, down, **options):
        """`format` gives the activation's type and groups, and the type of x."""
        kind = pack_under_test().kind(format, 1, 1)
        self.dtype = getattr(torch, rows()[format].identity["dtype"])
        options |= {"activation": kind.activation}
        options |= {"activation_group_size": kind.activation_group_size}
        self.gpu = precast.prepare_experts(gate_up, down, "cuda", **options)
        self.cpu = precast.prepare_experts(gate_up, down, "cpu", **options)
        self.experts, self.hidden, _ = self.gpu.shape

    @classmethod
    def of(cls, format=USUAL, experts=6, hidden=384, inner=200, halves=2, **options):
        gate_up = matrices(format, experts, halves * inner, hidden)
        return cls(format, gate_up, matrices(format, experts, hidden, inner), **options)

    def x(self, tokens, seed=0):
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(tokens, self.hidden, generator=generator).to("cuda", self.dtype)

    def assert_close(self, y, x, ids, weights, expert_map=None):
        on_cpu = None if expert_map is None else expert_map.cpu()
        expected = precast.moe(x.cpu(), self.cpu, ids.cpu(), weights.cpu(), expert_map=on_cpu)
        assert (y.dtype, y.shape) == (x.dtype, x.shape)
        errors, lengths = (y.cpu().double() - expected.double()), expected.double().norm(dim=1)
        limits = TOLERANCE[self.gpu.activation] * lengths
        assert (errors.norm(dim=1) <= limits).all(), (errors.norm(dim=1) / lengths).max()
        assert (errors.abs().amax(dim=1) <= 5 * limits / self.hidden**0.5).all()

    def assert_right(self, token_counts=(1, 9, 300), top_k=2):
        for tokens in token_counts:
            call = self.x(tokens), *routing(tokens, top_k, self.experts, seed=tokens)
            self.assert_close(precast.moe(call[0], self.gpu, *call[1:]), *call)
