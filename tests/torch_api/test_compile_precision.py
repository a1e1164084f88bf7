"""Casts round, equal chains are one chain, and only the caller allows TF32 or fast math."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import precast
from precast._operators.routines.reference import reference
from precast._packs import installed
from precast._packs.pack import Pack, WeightKind
from precast._spec.chains import usual_spelling
from precast.torch import Linear, coverage
from precast.torch._graph.quantized_tasks import _activation, _format
from precast_build.operators.matmul.problem import FORMATS
from precast_build.packing.catalog import load_catalog
from support.compiling import compile_anew, taken
from support.planning import formats_of
from support.routine_packs import launch, routine, variant, write_pack

RMS_NORM = {
    "kind": "chain",
    "dtype": "float16",
    "inputs": ["float16[a,b]", "float16[1,b]"],
    "steps": ["mul v0 v0", "mean v2", "add v3 1e-05", "rsqrt v4", "mul v0 v5", "mul v6 v1"],
}
SWAPPED_NORM = RMS_NORM | {
    "inputs": ["float16[1,b]", "float16[a,b]"],
    "steps": ["mul v1 v1", "mean v2", "add v3 1e-05", "rsqrt v4", "mul v1 v5", "mul v0 v6"],
}


pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a pack of made-up routines, which only `coverage` on the CPU sees."""
    found = SimpleNamespace(packs=[])
    monkeypatch.setattr(installed, "installed_packs", lambda: found)
    return lambda name, *routines: found.packs.append(
        Pack(write_pack(tmp_path / f"{name}.pack", *routines))
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.bfloat16().float(),
        lambda x: x - x.to(torch.float16),
        lambda x: (x * 3).type(torch.bfloat16).type_as(x) / 3 - x,
        lambda x: x.half().bfloat16().half(),
        lambda x: x.half().bfloat16().float() * 2,
        lambda x: (x * 1e5).half().float().clamp(max=1e6),
        lambda x: x.sum(-1, keepdim=True, dtype=torch.bfloat16).float() * 2,
        lambda x: x.bfloat16().add_(x).float() - 2 * x,
    ],
)
def test_a_cast_rounds(function):
    x, compiled = torch.randn(8, 8), compile_anew(function)
    assert torch.equal(compiled(x), function(x))
    assert taken(coverage(compiled))


@pytest.mark.parametrize(
    "cast", [lambda x: x.bfloat16(), lambda x: x.to(x.dtype), lambda x: x.to("cpu", x.dtype)]
)
def test_a_cast_to_the_type_that_a_tensor_has_rounds_too(cast):
    def residues(a, b, product):
        return a.float() * b.float() - cast(a * b).float(), cast(a @ b) + product

    a, b = torch.randint(-200, 200, (2, 8, 8)).bfloat16()  # whose float32 sums are exact
    inputs = a, b, -(a @ b)
    torch.testing.assert_close(compile_anew(residues)(*inputs), residues(*inputs), rtol=0, atol=0)


def test_a_move_to_the_same_device_is_no_cast():
    compiled = compile_anew(lambda a, b: (a @ b).to(a.device).relu())
    compiled(*torch.randn(2, 8, 8).half())
    assert taken(coverage(compiled)) == ["matmul relu"]


def llama_norm(x, weight):
    h = x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def identity_of(function, *inputs):
    compiled = compile_anew(function)
    torch.testing.assert_close(compiled(*inputs), function(*inputs))
    return coverage(compiled).rows[0].identity


def test_swapped_operands_make_one_chain():
    x, weight = torch.randn(4, 8), torch.randn(8)
    usual = identity_of(lambda x, weight: F.rms_norm(x, (8,), weight, 1e-5), x, weight)
    assert identity_of(llama_norm, x, weight) == usual
    assert usual["steps"] == RMS_NORM["steps"]


@pytest.mark.parametrize("stored", [RMS_NORM, SWAPPED_NORM])
def test_a_norm_that_does_not_round_serves_one_that_does_exactly(install, stored):
    install("norm", routine(stored, variant("rows", launch("total", "a", "input0", "y"))))
    x, weight, compiled = (
        torch.randn(2, 9, 64).half(),
        torch.randn(64).half(),
        compile_anew(llama_norm),
    )
    assert torch.equal(compiled(x, weight), llama_norm(x, weight))
    (row,) = coverage(compiled).rows
    assert row.pack == "norm" and "round_float16 v6" in row.identity["steps"]


def test_any_order_of_a_chain_has_one_spelling_and_the_same_values():
    generator = random.Random(0)

    def spell(tree, numbers):
        steps = []

        def visit(item):
            if isinstance(item, int):
                return f"v{numbers[item]}"
            operation, *operands = item
            if operation != "sub":
                generator.shuffle(operands)
            words = [visit(operand) for operand in operands]
            steps.append(" ".join((operation, *words)))
            return f"v{len(numbers) + len(steps) - 1}"

        visit(tree)
        return steps

    def result(steps, tensors):
        identity = {"kind": "chain", "dtype": "float32", "inputs": inputs, "steps": steps}
        operands = {f"input{number}": tensor for number, tensor in enumerate(tensors)}
        return reference(identity, {"a": 5}, **operands)

    inputs, tensors = ["float32[a]"] * 3, torch.randn(3, 5)
    for _ in range(100):
        parts = [0, 1, 2, *generator.choices(range(3), k=3)]
        while len(parts) > 1:
            generator.shuffle(parts)
            parts.append((generator.choice(["add", "mul", "sub"]), parts.pop(), parts.pop()))
        steps = spell(parts[0], [0, 1, 2])
        usual = usual_spelling(inputs, steps)
        assert usual_spelling(inputs, spell(parts[0], [2, 0, 1])).steps == usual.steps
        assert usual_spelling(inputs, usual.steps).steps == usual.steps
        assert torch.equal(result(usual.steps, tensors[usual.order]), result(steps, tensors))


@pytest.fixture
def flags():
    yield torch.backends
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True


def pack_of_last_call(compiled, x):
    def calls():
        return {row.pack: row.calls for row in coverage(compiled).rows}

    compiled(x)
    before = calls()
    compiled(x)
    (pack,) = (pack for pack, count in calls().items() if count > before[pack])
    return pack


def test_tf32_follows_torchs_flags_from_call_to_call(install, flags):
    linear = {"kind": "linear", "dtype": "float32"}
    install("a", routine(linear, variant("v"), float32="tf32"))
    install("b", routine(linear, variant("v")))
    compiled, x = compile_anew(nn.Linear(8, 8)), torch.randn(2, 8)
    assert pack_of_last_call(compiled, x) == "b"
    flags.cuda.matmul.allow_tf32 = True
    assert pack_of_last_call(compiled, x) == "a"
    torch.set_float32_matmul_precision("highest")
    assert pack_of_last_call(compiled, x) == "b"
    flags.cuda.matmul.fp32_precision = "tf32"
    assert pack_of_last_call(compiled, x) == "a"

    # A convolution obeys cuDNN's flag, even where it runs as a linear layer.
    compiled, x = compile_anew(nn.Conv2d(8, 8, 1)), torch.randn(2, 8, 3, 3)
    flags.cudnn.allow_tf32 = False
    assert pack_of_last_call(compiled, x) == "b"
    flags.cuda.matmul.fp32_precision, flags.cudnn.conv.fp32_precision = "ieee", "tf32"
    assert pack_of_last_call(compiled, x) == "a"


def test_fast_math_is_an_option_and_coverage_on_the_cpu_shows_what_a_gpu_would_run(install):
    install("fast", routine({"kind": "linear", "dtype": "float32"}, variant("v"), fast_math=True))
    for options, share, text in (({}, 0, "fast math"), ({"fast_math": True}, 1, "pack fast")):
        compiled = compile_anew(nn.Linear(8, 8), options=options)
        compiled(torch.randn(2, 8))
        report = coverage(compiled)
        assert report.share == share and text in str(report)


def test_a_gpus_layout_has_a_catalogs_name_in_every_format():
    for name, format in FORMATS.items():
        kind = WeightKind(
            format.weight,
            format.group_size or None,
            format.activation,
            n=256,
            k=256,
            block_rows=format.block_rows,
            activation_group_size=format.activation_group_size or None,
        )
        assert f"{_format(kind)}_{_activation(kind)}" == name
    one_scale = WeightKind("fp8_e4m3", None, "bfloat16", 256, 256, block_rows=256)
    assert _format(one_scale) == "fp8_e4m3_channel"


@pytest.mark.parametrize("name", ["dense_channel", "uint4f_g32"])
def test_a_layer_on_the_cpu_lists_the_format_that_a_gpu_needs(name, tmp_path):
    weight = precast.quantize(torch.randn(16, 64), "bfloat16", group_size=None)
    if name != "dense_channel":
        terms = {"scales": torch.ones(16, 2), "zeros": torch.full((16, 2), 0.5)}
        codes = torch.randint(0, 16, (16, 64))
        weight = precast.QuantizedWeight.from_codes(codes, dtype="uint4", group_size=32, **terms)
    layer, x = Linear.from_weight(weight, dtype=torch.bfloat16), torch.randn(2, 64).bfloat16()
    compiled = compile_anew(layer)
    assert torch.equal(compiled(x), layer(x))
    coverage(compiled).write_catalog(tmp_path / "layer.toml")
    assert [f.name for f in formats_of(load_catalog(tmp_path / "layer.toml"))] == [
        f"{name}_bfloat16"
    ]
