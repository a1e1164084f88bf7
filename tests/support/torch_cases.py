"""Tests of `precast.torch` for any device. The importer supplies the fixtures `device`, `backend`
(for torch.compile), `preamble` (of a new process) and `supported` (which may skip a format)."""

import copy
import io
import pickle
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import precast
import precast.torch
from precast._operators.matmul.activations import quantize_activations
from precast._operators.matmul.operands import random_weight
from precast._packs.pack import WeightKind
from precast._spec.dtypes import ACTIVATION_TYPES
from precast._weights import QuantizedWeight
from precast.torch import Linear, _operators, _watchers, quantize_model
from precast.torch._state import from_numpy

N, K, BF16 = 48, 256, torch.bfloat16
OPERATOR = torch.ops.precast.matmul.default


class Case(NamedTuple):
    dtype: str
    group_size: int | None
    activation: str = "bfloat16"
    activation_group_size: int | None = None
    block_rows: int = 1
    twist: str = ""

    def __str__(self):
        return "-".join(str(field) for field in self if field and field != 1)

    def weight(self, seed=0):
        random = np.random.default_rng(seed)
        n, k = (2 * N, 2 * K + 64) if self.twist == "shard" else (N, K)
        kind = WeightKind(*self[:3], n, k, block_rows=self.block_rows)
        parts = random_weight(kind, random, self.twist == "offsets")
        if self.twist == "act-order":
            parts = replace(parts, group_index=np.int32(random.permutation(k) // self.group_size))
        weight = QuantizedWeight._of(parts)
        return weight.shard(0, 1, 2).shard(1, 1, 2) if self.twist == "shard" else weight

    @property
    def options(self):
        return {"activation": self.activation, "activation_group_size": self.activation_group_size}

    @property
    def float_type(self):
        return torch.float16 if self.activation == "float16" else BF16


PLAIN = Case("int4", 128)
NARROW = [
    Case("int8", None, "int8"),
    Case("int4", None, "int4"),
    Case("fp8_e5m2", None, "fp8_e5m2"),
    Case("fp8_e4m3", 128, "fp8_e4m3", 128, block_rows=64),
]
CASES = [
    PLAIN,
    *NARROW,
    *(Case(f"{sign}int{bits}", 64) for sign in ("", "u") for bits in (1, 2, 3, 8)),
    *(Case(dtype, 64) for dtype in ("ternary", "nf4", "table4", "fp4_e2m1", "uint4f")),
    *(Case("int4", 128, twist=twist) for twist in ("act-order", "shard")),
    *(Case("dense", None, activation) for activation in ("float16", "bfloat16")),
    Case("uint4", 32, "float16"),
    Case("uint4f", 128, twist="offsets"),
    Case("mxfp4", 32),
    Case("nvfp4", 16),
    Case("fp8_e4m3", 128, block_rows=32, twist="shard"),
    Case("int4", 128, "fp8_e4m3"),
    Case("ternary", None, "int8"),
]


@pytest.fixture(params=CASES, ids=str)
def case(request, supported):
    supported(request.param.weight(), **request.param.options)
    return request.param


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def floats(*shape, device, dtype=BF16):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def layer_of(case, device, seed=0, **options):
    bias = torch.arange(N) / 16 + seed
    weight, options = case.weight(seed), case.options | options
    return Linear.from_weight(weight, bias, device, case.float_type, **options)


def x_for(layer, m=5, dtype=None):
    dtype = dtype or (torch.float16 if layer.activation == "float16" else BF16)
    return floats(m, layer.in_features, device=layer.prepared.device, dtype=dtype)


def small_model(device, seed=0, dtype=BF16):
    torch.manual_seed(seed)
    layers = nn.LayerNorm(K), nn.Linear(K, 128), nn.ReLU(), nn.Linear(128, N, bias=False)
    return nn.Sequential(*layers).to(device, dtype)


def assert_same(y, expected):
    torch.testing.assert_close(y, expected, rtol=0, atol=0)
    assert y.any()


def assert_same_weight(weight, expected):
    def facts(parts):
        return {
            name: (value.dtype, value.shape, value.tobytes()) if hasattr(value, "shape") else value
            for name, value in parts.as_dict().items()
        }

    assert facts(weight._parts) == facts(expected._parts)


def test_the_operator_and_the_module_agree_with_matmul(case, device):
    layer = layer_of(case, device)
    x = x_for(layer, 6).unflatten(0, (2, 3))
    ready = precast.prepare(case.weight(), device, **case.options)
    expected = precast.matmul(x, ready, layer.bias.data)
    assert_same(layer(x), expected)
    assert_same(OPERATOR(x, layer.prepared, layer.layout, layer.bias), expected)
    assert layer(x[:, :0]).shape == (2, 0, N)


@pytest.mark.parametrize("case", [PLAIN, *NARROW], ids=str, indirect=True)
def test_opcheck(case, device):
    prepared = precast.torch.prepare(case.weight(), device, **case.options)
    x = floats(K, 3, device=device).T
    calls = [((x, *prepared), {}), ((x[:0], *prepared, floats(N, device=device)), {})]
    if ACTIVATION_TYPES[case.activation].bits < 16:
        parts = quantize_activations(
            x.float().cpu().numpy(), case.activation, case.activation_group_size, 0
        )
        codes, scales = (from_numpy(part).to(device) for part in parts)
        bias = floats(N, device=device, dtype=torch.float16)
        calls[1] = (codes, *prepared, bias), {"x_scale": scales}
    for arguments, options in calls:
        # The schema check compares inputs with arithmetic that torch lacks for FP8.
        is_fp8 = arguments[0].is_floating_point() and arguments[0].itemsize == 1
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        checks += ["test_schema"] * (not is_fp8)
        torch.library.opcheck(OPERATOR, arguments, options, test_utils=checks)


@pytest.mark.parametrize("role", ["residual", "gate"])
def test_an_operand_may_have_any_strides(device, role):
    prepared = precast.torch.prepare(PLAIN.weight(), device)
    ready, x = precast.prepare(PLAIN.weight(), device), floats(2, 3, K, device=device)
    wide = floats(2, 3, 2 * N, device=device)
    for operand in (
        *(wide[..., N:], wide[..., ::2], wide[0, 0, :N].expand(2, 3, N), x[..., :N]),
        *(floats(3, 2, N, device=device).transpose(0, 1), torch._neg_view(wide[..., :N])),
    ):
        epilogue = {"epilogue": "silu", role: operand}
        expected = precast.matmul(x, ready, epilogue="silu", **{role: operand.contiguous() * 1})
        assert_same(precast.torch.matmul(x, *prepared, **epilogue), expected)
        assert_same(OPERATOR(x, *prepared, **epilogue), expected)
    torch.library.opcheck(OPERATOR, (x, *prepared), {"epilogue": "gelu", role: wide[..., N:]})


def test_a_gated_block_compiles_once_for_every_batch(device, backend):
    prepared = precast.torch.prepare(PLAIN.weight(), device)

    def block(x):
        up = precast.torch.matmul(x, *prepared, residual=x[:, :N])
        return precast.torch.matmul(x, *prepared, epilogue="silu", gate=up)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    compiled(floats(2, K, device=device))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same(compiled(x := floats(19, K, device=device)), block(x))


def test_tracing_refuses_the_epilogues_that_a_call_would(device):
    for place in (device, "meta"):
        arguments = floats(3, K, device=place), *precast.torch.prepare(PLAIN.weight(), place)
        operand = floats(3, N, device=place)
        for epilogue, message in [
            ({"epilogue": "tanh"}, "epilogue is 'tanh'"),
            ({"residual": operand, "gate": operand}, "both given"),
            ({"residual": operand[0]}, r"residual has shape \[48\]"),
            ({"gate": operand.half()}, "gate is float16, but the result is bfloat16"),
        ]:
            with pytest.raises(precast.InputError, match=message):
                precast.torch.matmul(*arguments, **epilogue)


@pytest.mark.parametrize("role", ["residual", "gate"])
def test_a_trainable_operand_is_refused_its_gradient(device, role):
    arguments = floats(3, K, device=device), *precast.torch.prepare(PLAIN.weight(), device)
    y = precast.torch.matmul(*arguments, **{role: floats(3, N, device=device).requires_grad_()})
    with pytest.raises(precast.UnsupportedError, match="for inference only"):
        y.sum().backward()


def test_integer_and_float32_results(device, supported):
    codes = torch.randint(-128, 128, (N + 3, K), dtype=torch.int8)
    weight = QuantizedWeight.from_codes(codes[:N], dtype="int8")
    supported(weight, activation="int8")
    arguments = codes[N:].to(device), *precast.torch.prepare(weight, device, "int8")
    for dtype in (torch.int32, torch.float32):
        y = precast.torch.matmul(*arguments, out_dtype=dtype)
        assert_same(y.cpu(), (codes[N:].int() @ codes[:N].int().T).to(dtype))
    torch.library.opcheck(OPERATOR, arguments, {"out_dtype": torch.int32})


def test_one_compiled_graph_serves_every_batch_and_a_reload(device, backend):
    model = quantize_model(small_model(device)[1:])
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    compiled(floats(2, 7, K, device=device))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed, shape in enumerate([(3, 2), (17, 5), (4, 40)]):
            model.load_state_dict(quantize_model(small_model(device, seed)[1:]).state_dict())
            x = floats(*shape, K, device=device)
            assert_same(compiled(x), model(x))


def test_any_format_compiles(case, device):
    layer = layer_of(case, device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled(x := x_for(layer)), layer(x))


def test_an_exported_program_runs_in_a_new_process(device, preamble, tmp_path):
    model = quantize_model(small_model(device))
    example, x = floats(4, K, device=device), floats(19, K, device=device)
    dynamic = ({0: torch.export.Dim("tokens")},)
    strict = torch.export.export(model, (example,), dynamic_shapes=dynamic, strict=True)
    assert_same(strict.run_decompositions().module()(x), model(x))
    program = torch.export.export(model, (example,), dynamic_shapes=dynamic)
    assert [node.target for node in program.graph.nodes].count(OPERATOR) == 2
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save(x, tmp_path / "x.pt")
    script = f"""import torch, precast.torch; {preamble}
torch.save(torch.export.load("{tmp_path}/model.pt2").module()(torch.load("{tmp_path}/x.pt")),
           "{tmp_path}/y.pt")"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_same(torch.load(tmp_path / "y.pt"), model(x))


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.seen.append(operator)
        return operator(*arguments, **options or {})


def test_only_unwatched_calls_skip_the_dispatcher(device, monkeypatch):
    layer, dispatched = layer_of(PLAIN, device), []
    expected = layer(x := x_for(layer))
    with Watcher() as watcher:
        y = layer(x)
    assert watcher.seen == [OPERATOR]
    assert_same(y, expected)
    assert_same(torch.vmap(layer)(x[None])[0], expected)

    dispatch = _operators._dispatch
    monkeypatch.setattr(_operators, "_dispatch", lambda *a: dispatched.append(1) or dispatch(*a))
    layer(x)
    OPERATOR(x, layer.prepared, layer.layout)  # as a compiled graph calls it
    assert not dispatched
    monkeypatch.delattr(torch._C, "_is_tracing")  # a torch without one of the private functions
    watcher_test = _watchers._watcher_test()
    monkeypatch.setattr(torch._C, "_is_tracing", lambda: False, raising=False)
    monkeypatch.setattr(_operators, "is_watched", watcher_test)
    assert_same(layer(x), expected)
    assert dispatched


@pytest.mark.parametrize("compiles", [False, True])
def test_a_gradient_is_refused_only_when_it_is_asked_for(device, compiles):
    model = quantize_model(small_model(device))  # whose norm has trainable parameters
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiles else model
    y = call(x := floats(3, K, device=device))
    with torch.no_grad():
        assert_same(y.detach(), model(x))
    with pytest.raises(precast.UnsupportedError, match="for inference only"):
        y.sum().backward()


def test_a_trainable_bias_is_refused_too(device):
    layer = layer_of(PLAIN, device).requires_grad_()
    with pytest.raises(precast.UnsupportedError, match="for inference only"):
        layer(x_for(layer)).sum().backward()


def test_the_state_is_portable_and_exact(case, device):
    layer = layer_of(case, device)
    state = load(save(layer.state_dict()))
    assert {name for name in state if name in vars(case.weight()._parts)} == set(
        case.weight()._parts.arrays()
    )
    twin = Linear(layer.in_features, N, device="meta", dtype=case.float_type, weight_dtype="int4")
    if ACTIVATION_TYPES[case.activation].bits < 16:
        sizes = {"weight_dtype": case.dtype, "group_size": case.group_size}
        twin = Linear(K, N, device="meta", dtype=BF16, **sizes, **case.options)
    twin.load_state_dict(state, assign=True)
    for tensor in state.values():
        if tensor is not state["bias"]:
            tensor.zero_()
    assert_same_weight(twin.weight, case.weight())
    assert_same(twin.to(device)(x := x_for(layer)), layer(x))


def test_reloading_keeps_every_address(case, device):
    scale = {"input_scale": 0.03} if ACTIVATION_TYPES[case.activation].bits < 16 else {}
    layer = layer_of(case, device, **scale)
    other = layer_of(case, device, seed=1, **dict.fromkeys(scale, 0.05))
    before, old_weight = layer.state_dict(keep_vars=True), layer.weight

    def addresses():
        return [tensor.data_ptr() for tensor in (*layer.parameters(), *layer.buffers())]

    old_addresses, packed = addresses(), before["packed"].clone()
    layer.load_state_dict(other.state_dict())
    assert addresses() == old_addresses
    assert_same(layer(x := x_for(layer)), other(x))
    assert_same_weight(layer.weight, case.weight(1))
    assert_same_weight(old_weight, case.weight())
    assert torch.equal(before["packed"], packed)


def test_reload_refuses_another_layout_and_changes_nothing(device, supported):
    supported(other := Case("int4", None).weight())
    tensor, layout = precast.torch.prepare(PLAIN.weight(), device)
    before = tensor.clone()
    with pytest.raises(precast.InputError, match="group_size None in place of 128"):
        precast.torch.reload(tensor, layout, other)
    assert torch.equal(tensor, before)


def test_a_tensor_must_fit_its_layout(device):
    tensor, layout = precast.torch.prepare(PLAIN.weight(), device)
    x = floats(1, K, device=device)
    precast.torch.matmul(x, tensor, layout)
    for wrong in (tensor[:-16], tensor.view(torch.int8), tensor[:1].expand_as(tensor)):
        with pytest.raises(precast.InputError, match="contiguous bytes"):
            precast.torch.matmul(x, wrong, layout)
        with pytest.raises(precast.InputError, match="contiguous bytes"):
            precast.torch.reload(wrong, layout, PLAIN.weight())
    with pytest.raises(precast.InputError, match="is not one of this release's"):
        precast.torch.matmul(x, tensor, "int4")


def through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_are_equal_and_independent(device, duplicate):
    layer = layer_of(PLAIN, device, batch_invariant=True).eval()
    expected, twin = layer(x := x_for(layer)), duplicate(layer)
    layer.load_state_dict(layer_of(PLAIN, device, seed=1).state_dict())
    assert_same(twin(x), expected)
    assert (twin.layout, twin.training) == (layer.layout, False)
    assert_same_weight(twin.weight, PLAIN.weight())
    assert duplicate(layer.to("meta")).prepared.is_meta


def test_to_follows_the_device_and_the_float_type(device, supported):
    case = Case("uint4", 32)
    supported(case.weight(), activation="float16")
    layer = Linear.from_weight(case.weight(), torch.arange(N), "cpu", BF16)
    layer.to(device, torch.float16)
    assert (layer.activation, layer.bias.dtype) == ("float16", torch.float16)
    ready, address = precast.prepare(case.weight(), device, "float16"), layer.prepared.data_ptr()
    assert_same(layer(x := x_for(layer)), precast.matmul(x, ready, layer.bias.data))
    assert layer.to(device).half().prepared.data_ptr() == address
    assert_same_weight(layer.cpu().weight, case.weight())
    assert layer.prepared.device.type == "cpu"


def test_a_static_scale_stays_float32(device, supported):
    case = NARROW[0]
    supported(case.weight(), **case.options)
    layer = layer_of(case, "cpu", input_scale=0.0123).to(device).half()
    x, scale = x_for(layer, dtype=torch.float16), torch.tensor(0.0123, device=device)
    ready = precast.prepare(case.weight(), device, "int8")
    assert_same(layer(x), precast.matmul(x, ready, layer.bias.data, x_scale=scale))
    twin = layer_of(case, "meta").half()
    twin.load_state_dict(layer.state_dict(), assign=True)
    assert_same(twin(x), layer(x))


def test_float32_models_and_autocast(device):
    layer = layer_of(PLAIN, device).float()
    x, ready = x_for(layer, dtype=torch.float32), precast.prepare(PLAIN.weight(), device)
    assert_same(layer(x), precast.matmul(x.to(BF16), ready, layer.bias.data, out_dtype="float32"))
    with pytest.raises(precast.InputError, match="x is float16"):
        layer(x.half())
    with torch.autocast(torch.device(device).type, torch.float16):
        y = layer(x.half())
    expected = precast.matmul(x.half().to(BF16), ready, layer.bias.half(), out_dtype="float16")
    assert_same(y, expected)


@pytest.mark.parametrize("assigns", [False, True])
def test_a_model_is_built_on_meta_and_loaded(device, assigns):
    source = quantize_model(small_model(device))
    with torch.device("meta"):
        model = quantize_model(small_model("meta"))
        assert model(torch.empty(7, K, dtype=BF16)).shape == (7, N)
    shapes = [
        {name: (t.shape, t.dtype) for name, t in m.state_dict().items()} for m in (model, source)
    ]
    assert shapes[0] == shapes[1]
    with pytest.raises(precast.InputError, match="load the weight first"):
        model[3](floats(1, 128, device=device))
    if not assigns:
        assert not model.to_empty(device=device)[3](floats(1, 128, device=device)).any()
    model.load_state_dict(source.state_dict(), assign=assigns)
    assert_same(model(x := floats(3, K, device=device)), source(x))


def test_from_linear_quantises_as_quantize_does(device):
    linear = nn.Linear(K, N, device=device, dtype=BF16).eval()
    layer = Linear.from_linear(linear, "int4", None)
    assert_same_weight(layer.weight, precast.quantize(linear.weight, "int4", None))
    assert layer.prepared.device == linear.weight.device
    assert not layer.training
    assert_same(layer.bias.data, linear.bias.data)
    assert layer.bias.data_ptr() != linear.bias.data_ptr()
