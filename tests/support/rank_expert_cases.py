"""The vLLM plug-in's experts without vLLM. They need fixtures: `device` and `require_experts`."""

import numpy as np
import pytest
import torch

from precast import InputError, quantize
from precast._operators.moe.function import Function
from precast._operators.moe.layer import Settings
from precast.integrations.vllm import _projection
from precast.integrations.vllm._expert_sources import find_experts
from precast.integrations.vllm._experts import RankExperts
from precast.integrations.vllm._forecast import runnable_settings
from precast.integrations.vllm._linear import Cut
from precast.integrations.vllm._rounding import Rounding
from precast.torch._preparing import resolve_device
from precast.torch._state import from_numpy
from support.expert_models import Experts, assert_close, expected, random_call
from support.quantized_models import KINDS
from support.rank_cases import index_of

FP8_GROUPS = "fp8_e4m3_g128_fp8_e4m3_g128"  # which runs blocks that a cut has shortened


def empty_experts(model, device, rank=0, world=1, own=None, rounding=None, warn=pytest.fail):
    """Gives the rank's layer, and its type of activation. `own` are the experts that it holds."""
    own, device = own or range(model.count), resolve_device(device)
    shapes = {name: values.shape for name, values in model.values.items()}
    checkpoint = shapes if rounding else index_of(model)
    layers = {name: name for name in shapes}
    found, total = find_experts(
        checkpoint, layers, model.prefix, model.names, model.count, model.hidden
    )
    inner = Cut.of(total, total // world, rank, world)
    wide = Settings(
        experts=len(own),
        hidden=model.hidden,
        inner=inner.size,
        is_gated=len(model.names) == 3,
        function=Function(),
        weights_on_input=False,
        activation=model.kind.dtype,
        activation_group_size=None,
        batch_invariant=False,
    )
    index = rounding or checkpoint
    settings = runnable_settings(wide, index, found, world > 1, device, warn)
    projections = [[row[expert] for expert in own] for row in found]
    options = {"device": device, "has_biases": model.biases is not None}
    layer = RankExperts(model.prefix, settings, index, projections, inner, **options)
    return layer, settings.activation


def load_experts(layer, model, own=None):
    """The tensors come in no order, and the loader spoils each one after it has handed it over."""
    own = list(own or range(model.count))
    for name in np.random.default_rng(0).permutation(sorted(model.tensors)).tolist():
        expert, projection, last = name.split(".")[-3:]
        if int(expert) in own and last != "input_scale":
            tensor = from_numpy(model.tensors[name].copy())
            layer.load(model.names.index(projection), own.index(int(expert)), last, tensor)
            tensor.view(-1).view(torch.uint8).fill_(0xFF)
    layer.check_loaded()
    return layer


def call_of(model, device, tokens=9):
    dtype = getattr(torch, model.kind.dtype)
    return random_call(tokens, model.hidden, model.count, dtype, device=device)


def check_ranks(model, device, world=1, tokens=9, **options):
    """Their results add up to the layer's."""
    call, total = call_of(model, device, tokens), 0
    for rank in range(world):
        layer, activation = empty_experts(model, device, rank, world, **options)
        total = total + load_experts(layer, model).apply(*call).double()
    assert_close(total, expected(*call, model.stacks, model.biases), activation)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("world", [1, 4])
def test_experts_of_each_kind_whole_and_cut_inside_groups(device, require_experts, kind, world):
    require_experts(KINDS[kind].format)
    if kind == "fp8 blocks" and world > 1:
        require_experts(FP8_GROUPS)
    check_ranks(Experts(kind).add_biases(), device, world, tokens=9 if world > 1 else 40)


@pytest.mark.parametrize("kind", ["gptq", "gptq act-order", "awq g64", "fp8 blocks"])
def test_experts_in_several_batches(device, require_experts, monkeypatch, kind):
    require_experts(KINDS[kind].format)
    model = Experts(kind, count=7, inner=128)
    monkeypatch.setattr(_projection, "MOST_BATCH_VALUES", 3 * model.hidden * model.inner)
    check_ranks(model, device, tokens=20)


@pytest.mark.parametrize("kind", ["gptq act-order", "compressed act-order", "gptq 3-bit"])
def test_some_experts_share_a_column_order(device, require_experts, kind):
    require_experts(KINDS[kind].format)
    odd = [name for name in Experts(kind).values if name.split(".")[1] in "02"]
    check_ranks(Experts(kind, odd=odd), device, world=2)


@pytest.mark.parametrize(("kind", "hidden", "inner"), [("awq g64", 64, 64), ("fp8 static", 75, 50)])
def test_small_and_odd_sizes_of_expert(device, require_experts, kind, hidden, inner):
    require_experts(KINDS[kind].format)
    check_ranks(Experts(kind, hidden=hidden, inner=inner), device, world=2)


def test_experts_without_a_gate(device, require_experts):
    require_experts(KINDS["gptq"].format)
    model = Experts("gptq", names=("up_proj", "down_proj")).add_biases()
    (layer, activation), call = empty_experts(model, device), call_of(model, device)
    right = expected(*call, model.stacks, model.biases, torch.nn.functional.silu)
    assert_close(load_experts(layer, model).apply(*call), right, activation)


def test_a_rank_that_holds_some_of_the_experts(device, require_experts):
    require_experts(KINDS["gptq"].format)
    model, own = Experts("gptq", count=5).add_biases(), [3, 1]
    layer, activation = empty_experts(model, device, own=own)
    x, ids, weights = call_of(model, device, 20)
    ids[0] = -1  # as in a graph's padding
    places = torch.tensor([-1, 1, -1, 0, -1], dtype=torch.int32, device=device)
    y = load_experts(layer, model, own).apply(x, ids, weights, places)
    kept = torch.where((ids == 1) | (ids == 3), ids, -1)
    assert_close(y, expected(x, kept, weights, model.stacks, model.biases), activation)


@pytest.mark.parametrize(
    ("dtype", "format"),
    [
        ("int4", "int4_g128_bfloat16"),
        ("ternary", "int2_g128_bfloat16"),
        ("mxfp4", "mxfp4_g32_bfloat16"),
        ("nvfp4", "nvfp4_g16_bfloat16"),
    ],
)
def test_float_experts_are_quantised_whole_and_then_cut(device, require_experts, dtype, format):
    require_experts(format)
    model = Experts("gptq")
    floats = {n: (v * (1 + len(n) % 3)).astype(np.float16) for n, v in model.values.items()}
    model.tensors = {f"{name}.weight": values for name, values in floats.items()}
    rounded = {name: quantize(values, dtype).dequantize() for name, values in floats.items()}
    model.stacks = [model.stack_of(rounded, name) for name in model.names]
    check_ranks(model, device, world=4, rounding=Rounding(dtype))


def test_loading_experts_again_overwrites_in_place(device, require_experts):
    require_experts(KINDS["gptq"].format)
    old, new = (Experts("gptq", seed=seed).add_biases() for seed in (1, 2))
    (layer, activation), call = empty_experts(old, device), call_of(old, device)
    first = {name: tensor.clone() for name, tensor in load_experts(layer, old).tensors.items()}
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer.apply(*call)
        load_experts(layer, new)
        graph.replay()
    else:
        y = load_experts(layer, new).apply(*call)
    assert_close(y, expected(*call, new.stacks, new.biases), activation)
    for tensor in layer.tensors.values():
        tensor.data.fill_(99)
    assert all(torch.equal(t, first[n]) for n, t in load_experts(layer, old).tensors.items())


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("gptq", "scales", r"scales\[5, 1\] is nan"),
        ("fp8 blocks", "weight", r"the code at \[1, 5\] is NaN"),
    ],
)
def test_a_bad_value_is_blamed_on_its_expert(device, require_experts, kind, name, message):
    require_experts(KINDS[kind].format)
    model = Experts(kind)
    model.tensors[f"experts.2.up_proj.{name}"][1, 5] = np.nan
    with pytest.raises(InputError, match=rf"layer 'experts\.2\.up_proj'.*{message}"):
        load_experts(empty_experts(model, device)[0], model)
