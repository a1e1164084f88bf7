"""The CPU's kernels of a layer of experts against the reference, on seeded random layers."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import precast
from precast._operators.moe import cpu as cpu_moe
from precast._spec.experts import FUNCTION_CODES
from support.cpu_cases import normal, pick, reference, scattered, weight_of
from support.decoder_arrays import bits

FORMATS = [
    ("int4", "bfloat16", 128),
    ("uint4", "float16", 32),
    ("uint4", "bfloat16", "act-order"),
    ("mxfp4", "bfloat16", None),
    ("dense", "float16", None),
    ("fp8_e4m3", "bfloat16", None),
    ("int8", "int8", None),
    ("uint4", "int8", 64),
]
EXPERTS, HIDDEN, INNER = 5, 128, 96


def matrices(random, format, n, k):
    dtype, activation, grouping = format
    size = 32 if grouping == "act-order" else grouping
    every = [weight_of(random, dtype, activation, n, k, size)._parts for _ in range(EXPERTS)]
    if grouping == "act-order":  # in which each expert has its own order
        orders = (random.permutation(parts.column_groups()).astype("i") for parts in every)
        every = [replace(parts, group_index=i) for parts, i in zip(every, orders, strict=True)]
    return list(map(precast.QuantizedWeight._of, every))


def random_layer(random, format, function):
    halves = pick(random, (1, 2, 2))
    layer = {"gate_up": matrices(random, format, halves * INNER, HIDDEN), "function": function}
    layer |= {"down": matrices(random, format, HIDDEN, INNER), "activation": format[1]}
    options = {
        "limit": 1.5,
        "slope": 1.7 if function in ("silu", "swiglustep", "situ") else 1,
        "offset": halves - 1,
        "interleaved": halves == 2,
        "gate_up_bias": normal(random, (EXPERTS, halves * INNER), "float32"),
        "down_bias": normal(random, (EXPERTS, HIDDEN), "float32"),
        "weights_on_input": True,
        "activation_group_size": 128 if format[1] == "int8" else None,
    }
    return layer | {name: value for name, value in options.items() if random.integers(2)}


@pytest.mark.parametrize("function", FUNCTION_CODES)
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_layer_gives_the_reference_s_results(instructions, format, function):
    random = np.random.default_rng([FORMATS.index(format), FUNCTION_CODES[function]])
    layer, dtype = random_layer(random, format, function), format[1].replace("int8", "bfloat16")
    ours = precast.prepare_experts(device="cpu", **layer)
    theirs = reference(precast.prepare_experts, device="cpu", **layer)
    assert precast.explain(ours, 1, top_k=2).architecture == instructions
    for tokens, top_k in ((0, 2), (1, 1), (3, 4), (150, 3)):
        ids = random.integers(-1, EXPERTS + 3, (tokens, top_k), pick(random, (np.int32, np.int64)))
        weights = normal(random, ids.shape, pick(random, (dtype, "float32")))
        expert_map = pick(random, (None, random.integers(-1, EXPERTS + 1, EXPERTS + 2, np.int32)))
        x, routing = normal(random, (tokens, HIDDEN), dtype), (scattered(random, ids), weights)
        out = pick(random, (None, normal(random, x.shape, dtype)))
        y = precast.moe(x, ours, *routing, out, expert_map=expert_map).astype(np.float64)
        exact = precast.moe(x, theirs, *routing, expert_map=expert_map).astype(np.float64)
        # Both round at the same points, so they differ only where a value was next to a tie.
        unit = float(ml_dtypes.finfo(dtype).eps) * (2 if format[1] == "int8" else 1)
        assert (abs(y - exact) <= 2 * unit * abs(exact).max(axis=1, keepdims=True)).all()
        assert (y != exact).sum() <= HIDDEN + y.size // 10


def test_a_token_has_the_same_bits_alone_and_in_a_call_that_is_cut(instructions, monkeypatch):
    random = np.random.default_rng(0)
    experts = precast.prepare_experts(device="cpu", **random_layer(random, FORMATS[0], "silu"))
    x, weights = normal(random, (90, HIDDEN), "bfloat16"), normal(random, (90, 2), "float32")
    ids = random.integers(0, 2, weights.shape)
    whole = precast.moe(x, experts, ids, weights)
    assert bits(precast.moe(x[7:8], experts, ids[7:8], weights[7:8])) == bits(whole[7])
    monkeypatch.setattr(cpu_moe, "_MOST_PAIRS", 14)
    assert bits(precast.moe(x, experts, ids, weights)) == bits(whole)
