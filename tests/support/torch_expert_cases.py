"""Tests of `precast.torch.moe` and `Experts` for any device. The importer supplies the fixtures
`device`, `backend`, `preamble` (of a new process) and `require` (which may skip a format)."""

import copy
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import precast
import precast.torch
from precast.torch import Experts, Linear, _moe_operator
from support.torch_cases import (
    BF16,
    Watcher,
    assert_same,
    assert_same_weight,
    floats,
    fresh_compiler,  # noqa: F401
    through_torch_save,
)

E, H, INNER = 4, 256, 128
MOE = torch.ops.precast.moe.default
USUAL = "int4_g128_bfloat16"


def stack(n, k, seed, dtype="int4", *group_size):
    values = np.random.default_rng([seed, n, k]).standard_normal((E, n, k), np.float32) / 16
    return precast.quantize(values, dtype, *group_size)


def stacks(seed, *format):
    return {"gate_up": stack(2 * INNER, H, seed, *format), "down": stack(H, INNER, seed, *format)}


def like_gpt_oss(seed):
    biases = {"gate_up_bias": floats(E, 2 * INNER, device="cpu") + seed}
    biases["down_bias"] = floats(E, H, device="cpu") + seed
    formula = {"limit": 7.0, "slope": 1.702, "offset": 1.0}
    return stacks(seed, "mxfp4") | biases | formula | {"interleaved": True}


def apart_in_act_order(seed):
    def shuffled(weight, expert):
        k = weight.shape[-1]
        order = np.int32(np.random.default_rng([seed, expert]).permutation(k) // 32)
        return precast.QuantizedWeight._of(replace(weight[expert]._parts, group_index=order))

    gate, up = (stack(INNER, H, seed + more, "uint4", 32) for more in (0, 100))
    down = stack(H, INNER, seed, "uint4", 32)
    pairs = [(shuffled(gate, e), shuffled(up, e)) for e in range(E)]
    return {"gate_up": pairs, "down": [shuffled(down, e) for e in range(E)]}


def ungated(seed):
    options = {"function": "relu2", "weights_on_input": True}
    return stacks(seed) | {"gate_up": stack(INNER, H, seed)} | options


def in_fp8(seed):
    return stacks(seed, "fp8_e4m3") | {"activation": "fp8_e4m3", "activation_group_size": 128}


FORMATS = {
    stacks: USUAL,
    ungated: USUAL,
    like_gpt_oss: "mxfp4_g32_bfloat16",
    apart_in_act_order: "uint4_g32_bfloat16",
    in_fp8: "fp8_e4m3_g128_fp8_e4m3_g128",
}


@pytest.fixture(params=FORMATS, ids=lambda make: make.__name__)
def make(request, require):
    """Gives the arguments of `prepare_experts` for a seed."""
    require(FORMATS[request.param])
    return request.param


def experts_of(device, make=stacks, seed=0, **options):
    return Experts.from_weights(**make(seed), device=device, dtype=BF16, **options)


def call_for(device, tokens=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights, ids = torch.rand(tokens, E, generator=generator).topk(2)
    return floats(tokens, H, device=device), ids.to(device), weights.to(device)


def test_the_operator_and_the_module_agree_with_moe(make, device):
    x, *routing = call_for(device)
    expected = precast.moe(x, precast.prepare_experts(**make(0), device=device), *routing)
    prepared = precast.torch.prepare_experts(**make(0), device=device)
    assert_same(precast.torch.moe(x, *prepared, *routing), expected)
    assert_same(MOE(x, *prepared, *routing), expected)
    layer = experts_of(device, make)
    assert_same(layer(x, *routing), expected)
    assert layer(*call_for(device, 0)).shape == (0, H)


def test_opcheck_with_any_strides_and_an_expert_map(device):
    prepared = precast.torch.prepare_experts(**stacks(0), device=device)
    x, ids, weights = call_for(device)
    strided = [tensor.T.contiguous().T for tensor in (x, ids.int(), weights.to(BF16))]
    places = torch.tensor([3, 9, -1, 9, 0, 9, 1, 9], dtype=torch.int32, device=device)[::2]
    assert_same(
        precast.torch.moe(strided[0], *prepared, *strided[1:], expert_map=places),
        precast.torch.moe(x, *prepared, places[ids], weights.to(BF16)),
    )
    torch.library.opcheck(MOE, (strided[0], *prepared, *strided[1:], places))
    torch.library.opcheck(MOE, (x[:0], *prepared, ids[:0], weights[:0]))


def test_one_compiled_graph_serves_every_routing_and_a_reload(device, backend):
    layer = experts_of(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    compiled(*call_for(device, 7))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed, tokens in enumerate([3, 70]):
            other, call = experts_of(device, seed=seed), call_for(device, tokens, seed)
            layer.load_state_dict(other.state_dict())
            assert_same(compiled(*call), other(*call))


def test_an_exported_program_runs_in_a_new_process(device, preamble, tmp_path):
    layer, call = experts_of(device), call_for(device, 19)
    dynamic = [{0: torch.export.Dim("tokens")}] * 3
    program = torch.export.export(layer, call_for(device), dynamic_shapes=dynamic)
    assert [node.target for node in program.graph.nodes].count(MOE) == 1
    torch.export.save(program, tmp_path / "layer.pt2")
    torch.save(call, tmp_path / "call.pt")
    script = f"""import os, sys, torch, precast.torch; {preamble}
os.chdir(sys.argv[1])
torch.save(torch.export.load("layer.pt2").module()(*torch.load("call.pt")), "y.pt")"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert_same(torch.load(tmp_path / "y.pt"), layer(*call))


def test_only_unwatched_calls_skip_the_dispatcher(device, monkeypatch):
    layer, call = experts_of(device), call_for(device)
    with Watcher() as watcher:
        y = layer(*call)
    assert watcher.seen == [MOE]
    monkeypatch.setattr(_moe_operator, "_dispatch", None)
    assert_same(layer(*call), y)


@pytest.mark.parametrize("trained", [0, 2], ids=["x", "weights"])
def test_a_gradient_is_refused_only_when_it_is_asked_for(device, trained):
    layer, call = experts_of(device), call_for(device)
    expected = layer(*call)
    call[trained].requires_grad_()
    y = layer(*call)
    assert_same(y.detach(), expected)
    with pytest.raises(precast.UnsupportedError, match="for inference only"):
        y.sum().backward()


def test_the_state_is_portable_and_reloads_in_place(make, device):
    with torch.inference_mode():
        layer = experts_of(device, make)
    other, call = experts_of("cpu", make, 1), call_for(device)
    address, before = layer.prepared.data_ptr(), layer.down[0]
    state = load(save(other.state_dict()))
    layer.load_state_dict(state)
    for tensor in state.values():
        tensor.zero_()
    assert_same(layer(*call), experts_of(device, make, 1)(*call))
    assert layer.prepared.data_ptr() == address or device == "cpu"
    assert_same_weight(layer.down[3], make(1)["down"][3])
    assert_same_weight(before, make(0)["down"][0])


def test_the_state_is_that_of_separate_linear_layers():
    def mlp(gate, up, down):
        weights = {"gate_proj": gate, "up_proj": up, "down_proj": down}
        return nn.ModuleDict({role: Linear.from_weight(w) for role, w in weights.items()})

    pairs, downs = apart_in_act_order(0).values()
    separate = nn.ModuleList(mlp(*pair, down) for pair, down in zip(pairs, downs, strict=True))
    state = experts_of("cpu", apart_in_act_order).state_dict()
    torch.testing.assert_close(state, separate.state_dict(), rtol=0, atol=0)


def test_a_bad_state_changes_nothing(device):
    layer, call = experts_of(device), call_for(device)
    expected, state = layer(*call), experts_of(device, seed=1).state_dict()
    down = {key.replace("down", "up"): t for key, t in state.items() if "3.down" in key}
    for wrong, message in [
        ({k: t for k, t in state.items() if not k.startswith("2.")}, "2.gate_proj.format is miss"),
        (state | down, r"3.up_proj: the weight has shape \[256, 128\]"),
        (state | {"1.up_proj.scales": state["1.up_proj.scales"] / 0}, "1.up_proj: scales"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(wrong, strict=False)
    assert len(layer.load_state_dict({}, strict=False).missing_keys) == len(state)
    assert_same(layer(*call), expected)
    extra = {"4.up_proj.packed": torch.zeros(1), "0.up_proj.bias": torch.zeros(INNER)}
    assert layer.load_state_dict(state | extra, strict=False).unexpected_keys == list(extra)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_are_equal_and_independent(device, require, duplicate):
    require(FORMATS[like_gpt_oss])
    layer, call = experts_of(device, like_gpt_oss, batch_invariant=True).eval(), call_for(device)
    expected, twin = layer(*call), duplicate(layer)
    layer.load_state_dict(experts_of(device, like_gpt_oss, 1).state_dict())
    assert_same(twin(*call), expected)
    assert (twin.layout, twin.training) == (layer.layout, False)
    assert duplicate(layer.to("meta")).prepared.is_meta


def test_to_follows_the_device_and_the_float_type(device, require):
    require("uint4_g128_float16")
    layer = Experts.from_weights(**stacks(0, "uint4"), device="cpu", dtype=BF16)
    layer.to(device, torch.float16)
    ready = precast.prepare_experts(**stacks(0, "uint4"), device=device, activation="float16")
    (x, *routing), address = call_for(device), layer.prepared.data_ptr()
    assert_same(layer(x.half(), *routing), precast.moe(x.half(), ready, *routing))
    assert layer.to(device).half().prepared.data_ptr() == address
    assert_same_weight(layer.cpu().down[1], stacks(0, "uint4")["down"][1])
    assert (layer.prepared.device.type, layer.activation) == ("cpu", "float16")


def test_float32_models_and_autocast(device):
    layer, (x, ids, weights) = experts_of(device).float(), call_for(device)
    expected = layer(x, ids, weights.half())
    assert_same(layer(x.float(), ids, weights.half()), expected.float())
    with pytest.raises(precast.InputError, match="x is float16"):
        layer(x.half(), ids, weights)
    with torch.autocast(torch.device(device).type, torch.float16):
        y = layer(x.half(), ids, weights.half())
    assert_same(y, layer(x.half().to(BF16), ids, weights.half()).half())


@pytest.mark.parametrize("assigns", [False, True])
def test_a_layer_is_built_on_meta_and_loaded(device, assigns):
    source, call = experts_of(device), call_for(device)
    with torch.device("meta"):
        layer = Experts(E, H, INNER, dtype=BF16)
    assert layer(*call_for("meta")).shape == (5, H)
    shapes = [{n: (t.shape, t.dtype) for n, t in m.state_dict().items()} for m in (layer, source)]
    assert shapes[0] == shapes[1]
    with pytest.raises(precast.InputError, match="load the weight first"):
        layer(*call)
    if not assigns:
        assert not layer.to_empty(device=device)(*call).any()
    layer.load_state_dict(source.state_dict(), assign=assigns)
    assert_same(layer(*call), source(*call))


def test_bad_arguments(device):
    x, ids, weights = call_for(device)
    tensor, layout = precast.torch.prepare_experts(**stacks(0), device=device)
    for arguments, message in [
        ((x, tensor[:-16], layout, ids, weights), "contiguous bytes"),
        ((x, tensor, "int4", ids, weights), "is not one of this release's"),
        ((x, tensor, layout, ids.tolist(), weights), "ids is a list"),
        ((x, tensor, layout, ids[:2], weights), r"ids has shape \[2, 2\]"),
        ((x[None], tensor, layout, ids, weights), r"x has shape \[1, 5, 256\]"),
    ]:
        with pytest.raises(precast.InputError, match=message):
            precast.torch.moe(*arguments)
    for sizes, options, message in [
        ((0, H, INNER), {}, "each must be 1 or more"),
        ((E, H, INNER), {"function": "tanh"}, "function is 'tanh'"),
        ((E, H, INNER), {"alpha": 2}, "'alpha' is not an option: .*slope"),
    ]:
        with pytest.raises(precast.InputError, match=message):
            Experts(*sizes, device=device, **options)
