"""The vLLM plug-in's layer without vLLM. These need the fixtures `device` and `require`."""

import numpy as np
import pytest
import torch

from precast import InputError, quantize
from precast._arrays.safetensors import DTYPES
from precast._operators.matmul import bounds, preparation
from precast._spec.quantization import Settings
from precast.integrations.vllm._index import Index
from precast.integrations.vllm._linear import Cut, RankLinear
from precast.integrations.vllm._rounding import Rounding
from precast.torch._layout import parse_layout
from precast.torch._state import from_numpy
from support.quantized_models import KINDS, Model, exact_x

QKV = {"q": (256, 384), "k": (128, 384), "v": (128, 384)}
TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def index_of(model, **changes):
    headers = {
        n: {"dtype": TYPE_NAMES[t.dtype], "shape": t.shape} for n, t in model.tensors.items()
    }
    return Index(Settings(model.kind.config | changes), headers)


def empty_layer(model, device, rows=None, columns=None, warn=pytest.fail, **options):
    shapes = [values.shape for values in model.values.values()]
    return RankLinear(
        *(index_of(model), list(model.values)),
        rows or [Cut(n, 0, n) for n, _ in shapes],
        columns or Cut(shapes[0][1], 0, shapes[0][1]),
        **{"device": device, "dtype": getattr(torch, model.kind.dtype), "warn": warn} | options,
    )


def load(layer, model):
    """The shards' tensors come interleaved, as they may from several files."""
    for name in sorted(model.tensors, key=lambda name: name[::-1]):
        source, _, last = name.rpartition(".")
        shard = list(model.values).index(source)
        layer.load(
            last,
            from_numpy(model.tensors[name].copy()),
            range(shard, shard + 1) if len(model.values) > 1 else None,
        )
    layer.check_loaded()
    return layer


def as_tensor(array, model, device):
    return torch.tensor(array).to(device, getattr(torch, model.kind.dtype))


def assert_product(y, layer, x, values, bias=0):
    kind, roundings = parse_layout(layer.pieces[0].layout).kind, 0
    if y.is_cuda:
        roundings = preparation.built_in_pack().family(kind, 0)["roundings"]
    exact, spread = x @ values.T + bias, np.sqrt(x**2 @ values.T**2)
    result = str(y.dtype).removeprefix("torch.")
    slack = bounds.slack(exact, spread, x.shape[1], kind.activation, result, roundings)
    assert y.shape == exact.shape
    assert (abs(y.double().cpu().numpy() - exact) <= slack).all()


def check(layer, model, device, values, m=5):
    x, bias = exact_x(m, values.shape[1]), exact_x(1, len(values))[0]
    y = layer.apply(as_tensor(x, model, device), as_tensor(bias, model, device))
    assert_product(y, layer, x, values, bias)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rank", "world"), [(0, 1), (1, 4), (2, 4)])
def test_fused_columns_with_two_key_heads(device, require, kind, rank, world):
    require(KINDS[kind].format)
    model, kv_world = Model(kind, QKV), min(world, 2)
    rows = [
        Cut.of(256, 256 // world, rank, world),
        *[Cut.of(128, 128 // kv_world, rank, world)] * 2,
    ]
    layer = load(empty_layer(model, device, rows), model)
    q, k, v = model.values.values()
    kept = [np.split(q, world)[rank], *(np.split(w, kv_world)[rank // 2] for w in (k, v))]
    assert len(layer.pieces) == 1
    check(layer, model, device, np.concatenate(kept), m=5 if rank else 70)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_are_cut_inside_groups(device, require, kind):
    require(KINDS[kind].format)
    model = Model(kind, {"down": (160, 384)})
    for rank, values in enumerate(np.split(model.values["down"], 4, axis=1)):
        layer = load(empty_layer(model, device, columns=Cut.of(384, 96, rank, 4)), model)
        check(layer, model, device, values)


@pytest.mark.parametrize("kind", ["gptq", "fp8 blocks"])
def test_a_layer_that_the_checkpoint_has_fused_already(device, require, kind):
    require(KINDS[kind].format)
    model = Model(kind, {"gate_up": (384, 256)})
    layer = load(empty_layer(model, device, [Cut.of(192, 96, 1, 2)] * 2), model)
    check(layer, model, device, model.values["gate_up"][np.r_[96:192, 288:384]])


@pytest.mark.parametrize("kind", ["gptq act-order", "fp8 static"])
def test_shards_that_are_not_quantised_alike_stay_apart(device, require, kind):
    require(KINDS[kind].format)
    model = Model(kind, QKV, odd=["v"])
    layer = load(empty_layer(model, device), model)
    assert [piece.rows for piece in layer.pieces] == [384, 128]
    check(layer, model, device, np.concatenate(list(model.values.values())))


@pytest.mark.parametrize(
    ("kind", "odd", "alternates"),
    [
        ("gptq", (), True),
        ("gptq act-order", (), True),
        ("gptq act-order", ["up"], False),
        ("fp8 blocks", (), False),
    ],
)
def test_a_gate_and_its_up_projection(device, require, kind, odd, alternates):
    require(KINDS[kind].format)
    shapes, x = {"gate": (256, 384), "up": (256, 384)}, exact_x(5, 384)
    layer = empty_layer(Model(kind, shapes), device, [Cut.of(256, 128, 1, 2)] * 2, is_gated=True)
    for seed in (1, 2):  # The second is a reload.
        model = Model(kind, shapes, seed, odd=odd)
        values = np.concatenate([values[128:] for values in model.values.values()])
        assert load(layer, model).alternates == alternates
        assert_product(layer.apply(as_tensor(x, model, device)), layer, x, values)


def test_the_static_input_scale_is_used_and_reloaded(device, require):
    require(KINDS["fp8 static"].format)
    shapes, signs = {"o": (64, 128)}, np.sign(exact_x(3, 128))
    layer = empty_layer(Model("fp8 static", shapes), device)
    for odd, largest in (((), 448 / 16), (["o"], 448 / 32)):
        model = Model("fp8 static", shapes, odd=odd)
        y = load(layer, model).apply(as_tensor(1024 * signs, model, device))
        assert_product(y, layer, largest * signs, model.values["o"])


def test_loading_again_overwrites_in_place(device, require):
    require(KINDS["gptq"].format)
    old, new = (Model("gptq", QKV, seed) for seed in (1, 2))
    layer, x = load(empty_layer(old, device), old), exact_x(5, 384)
    address, inputs = layer.pieces[0].weight.data_ptr(), as_tensor(x, old, device)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer.apply(inputs)
        load(layer, new)
        graph.replay()
    else:
        y = load(layer, new).apply(inputs)
    assert layer.pieces[0].weight.data_ptr() == address
    assert_product(y, layer, x, np.concatenate(list(new.values.values())))


def test_a_reload_that_fuses_differently_is_refused(device, require):
    require(KINDS["gptq act-order"].format)
    old, new = (Model("gptq act-order", QKV, odd=odd) for odd in ((), ["k"]))
    layer = load(empty_layer(old, device), old)
    with pytest.raises(InputError, match=r"do not fuse as the old ones did.*start the engine"):
        load(layer, new)
    check(layer, old, device, np.concatenate(list(old.values.values())))


def test_equal_weights_are_equal_bytes_whatever_the_memory_held(device, require):
    require(KINDS["gptq act-order"].format)
    model = Model("gptq act-order", {"o": (72, 384)})
    layer = load(empty_layer(model, device), model)
    first = layer.pieces[0].weight.clone()
    layer.pieces[0].weight.data.fill_(255 if device == "cuda" else 0)
    assert torch.equal(load(layer, model).pieces[0].weight, first)


@pytest.mark.parametrize("kind", ["fp8 static", "fp8 blocks", "compressed int8", "gptq"])
def test_the_values_are_the_weight_whatever_the_input_scale(device, require, kind):
    require(KINDS[kind].format)
    model = Model(kind, QKV)
    for name in model.tensors.keys() & {"q.input_scale", "k.input_scale"}:
        model.tensors[name] = np.array(0.001, np.float32)
    values = load(empty_layer(model, device), model).values(torch.float32).T.cpu().numpy()
    exact = np.concatenate(list(model.values.values()))
    np.testing.assert_allclose(values, exact, rtol=2**-8)


def test_a_code_that_is_not_a_number_is_named(device, require):
    require(KINDS["fp8 blocks"].format)
    model = Model("fp8 blocks", {"o": (64, 128)})
    model.tensors["o.weight"].view(np.uint8)[3, 5] = 0xFF
    with pytest.raises(InputError, match=r"layer 'o'.*the code at \[3, 5\] is NaN"):
        load(empty_layer(model, device), model)


def test_a_float_layer_is_quantised_whole_and_then_cut(device, require):
    require("int4_g128_bfloat16")
    generator = torch.Generator().manual_seed(0)
    shards = [torch.randn(n, 384, generator=generator).bfloat16() for n in (128, 64)]
    layer = RankLinear(
        Rounding("int4"),
        ["layer"],
        [Cut(128, 0, 128), Cut(64, 0, 64)],
        Cut.of(384, 96, 1, 4),
        device=device,
        dtype=torch.bfloat16,
        warn=pytest.fail,
    )
    for number, shard in enumerate(shards):
        layer.load("weight", shard, range(number, number + 1))
    values = quantize(torch.cat(shards), "int4").dequantize()[:, 96:192].astype(float)
    x = exact_x(5, 96)
    assert_product(layer.apply(torch.tensor(x).to(device, torch.bfloat16)), layer, x, values)
    with pytest.raises(InputError, match="restore the quantization_config"):
        layer.load("weight", shards[0].to(torch.float8_e4m3fn), range(1))
