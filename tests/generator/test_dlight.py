"""dlight's variants give right results in a simulator, within the tolerance of the tuner."""

import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

from precast._operators.routines.bounds import result_and_slack
from precast._operators.routines.operands import operands_of
from precast_build.core.errors import BuildError
from precast_build.operators.chain import variants as chains
from precast_build.operators.chain.chain import BINARY, REDUCTIONS, UNARY
from precast_build.operators.products.dlight import variants as products
from precast_build.spec.expression import evaluate
from precast_build.spec.routines import PRECISION
from precast_build.targets.cuda import toolchain
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support import ROOT
from support.planning import read_routine
from support.random_chains import random_chain
from support.simulator.dlight import Simulator

HOPPER = ARCHITECTURES["sm_90a"]


def operator(kind, case, dtype="float16", **keys):
    return read_routine(kind, {"dtype": dtype, "cases": case, **keys}, "operator")


def chain(inputs, steps, case, dtype="float16", **options):
    return operator("chain", case, dtype, inputs=inputs, steps=steps, **options)


def side_by_side(forms):
    """One chain whose result holds every form's, so that one kernel tests them all."""
    steps, parts = list(forms), [f"v{2 + number}" for number in range(len(forms))]
    while len(parts) > 1:
        steps.append(f"cat {parts.pop(0)} {parts.pop(0)}")
        parts.append(f"v{1 + len(steps)}")
    return chain(["float32[a,2]", "float32[a,2]"], steps, {"a": 64}, "float32")


AFFINE = ["float16[a,b]", "float16[1,b]", "float16[1,b]"]
NORMALISE = ["layer_norm v0 1e-12", "mul v3 v1", "add v4 v2"]
LAYER_NORM = chain(AFFINE, NORMALISE, {"a": 5, "b": 768})
RMS_NORM = chain(
    ["bfloat16[1,b]", "bfloat16[a,b]"],
    ["mul v1 v1", "mean v2", "add v3 1e-05", "rsqrt v4", "mul v1 v5", "mul v0 v6"],
    {"a": 5, "b": 576},
    "bfloat16",
)
ROTARY = chain(
    ["float16[a,b,c,64]", "float16[1,b,1,64]", "float16[1,b,1,64]"],
    [
        *("mul v0 v1", "slice v0 32 64", "neg v4", "slice v0 0 32", "cat v5 v6"),
        *("mul v7 v2", "add v3 v8"),
    ],
    {"a": 2, "b": 5, "c": 3},
)
SOFTMAX = chain(
    ["float16[a,b,c]", "float32[a,1,c]"],
    ["mul v0 0.125", "add v2 v1", "softmax v3"],
    {"a": 2, "b": 3, "c": 197},
)
GATE = chain(
    ["float16[a,b]", "float16[a,1]"], ["silu v0", "mul v2 v1"], {"a": 7, "b": 200}, dynamic="b"
)
# Inlined, its last step would have thousands of terms.
DOUBLING = chain(["float16[a]"], [f"add v{n} v{n}" for n in range(10)], {"a": 300})
EVERY_STEP = side_by_side(
    [
        *(f"{name} v0" for name in (*UNARY, *REDUCTIONS, "softmax")),
        *(f"{name} v0 v1" for name in BINARY),
        *(f"pow v0 {exponent}" for exponent in (2.0, 3.0, 0.5, -0.5, -1.0, -2.0, 1.7)),
        *("mul v0 0.0", "div v0 0.0", "sub inf v0", "maximum v0 -inf", "slice v0 1 2"),
    ]
)
GATED = {"epilogue": "silu", "operand": "gate"}
RESIDUAL = {"epilogue": "gelu", "operand": "residual"}
WINDOW = {"kernel": [3, 2], "stride": [1, 2], "padding": [2, 1], "dilation": [2, 3]}
IMAGE = {"batch": 2, "height": 11, "width": 9, "channels": 12, "filters": 20} | WINDOW
BATCH = {"batch": 2, "m": 35, "n": 70, "k": 19}
LINEAR = operator("linear", {"m": 130, "n": 136, "k": 136} | RESIDUAL)
CONV = operator("conv2d", IMAGE | GATED)
BATCH_MATMUL = operator("batch_matmul", BATCH, "float32", transposed=False)

# A routine, and how the name of one of its variants starts.
QUICK = {
    "layer norm, a warp a row": (LAYER_NORM, "dlight_rows_w768_t32"),
    "layer norm, three warps": (LAYER_NORM, "dlight_rows_w768_t96"),
    "layer norm, default rules": (LAYER_NORM, "dlight_whole"),
    "layer norm, Relax's groups": (LAYER_NORM, "dlight_relax"),
    "RMS norm": (RMS_NORM, "dlight_rows_w576_t32"),
    "rotary": (ROTARY, "dlight_vectors_t128"),
    "softmax": (SOFTMAX, "dlight_loops_t32"),
    "gate": (GATE, "dlight_vectors_t128"),
    "doubling": (DOUBLING, "dlight_steps"),
    "every step": (EVERY_STEP, "dlight_relax"),
    "linear": (LINEAR, "dlight"),
    "conv2d": (CONV, "dlight"),
    "batch_matmul": (BATCH_MATMUL, "dlight"),
}
THOROUGH = {
    **{name: routine for name, (routine, _) in QUICK.items() if "norm," not in name},
    "layer norm": LAYER_NORM,
    "narrow rows": chain(AFFINE, NORMALISE, {"a": 37, "b": 24}),
    "bfloat16 conv2d": operator("conv2d", IMAGE | RESIDUAL, "bfloat16"),
    "weight of k by n": operator("batch_matmul", BATCH | GATED, transposed=False),
    "weight of n by k": operator("batch_matmul", BATCH, transposed=True),
    **{
        f"seed {seed}": chain(inputs, steps, case, dtype)
        for seed in range(12)
        for inputs, steps, dtype, case in [random_chain(seed)]
    },
}


def variants_of(routine):
    dlight = chains if routine.operator == "chain" else products
    found = dlight.candidates(routine, routine.cases[0], HOPPER) + dlight.general(routine, HOPPER)
    return list({variant.name: variant for variant in found}.values())


def named(routine, prefix):
    return next(variant for variant in variants_of(routine) if variant.name.startswith(prefix))


@functools.cache
def module_of(variant):
    (program,) = variant.programs
    return program.emit()


def is_fit(variant, routine, **sizes):
    return not evaluate(variant.unfit, routine.cases[0].variables() | sizes)


def random_operands(routine):
    rng = np.random.default_rng(0)
    expected = operands_of(routine.identity.to_json(), routine.cases[0].to_json())
    return {
        name: rng.normal(size=shape).astype(dtype)
        for name, (dtype, shape) in expected.items()
        if name != "y"
    }


def run(simulator, routine, variant, operands):
    assert is_fit(variant, routine)
    (case,) = routine.cases
    dtype, shape = operands_of(routine.identity.to_json(), case.to_json())["y"]
    return simulator.run(module_of(variant), case.variables(), operands, shape, dtype)


def check(simulator, routine, variant, operands):
    y = run(simulator, routine, variant, operands)
    entry = SimpleNamespace(identity=routine.identity.to_json(), precision=PRECISION)
    tensors = {k: torch.tensor(v.astype(np.float32)) for k, v in operands.items() if v is not None}
    expected, slack = (t.numpy() for t in result_and_slack(entry, routine.cases[0], tensors))
    limits, found = ml_dtypes.finfo(y.dtype), y.astype(np.float32)
    rounding = float(limits.eps) / 2 * abs(expected) + float(limits.smallest_subnormal)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite], variant.name)
    assert (abs(found[finite] - expected[finite]) <= (slack + rounding)[finite]).all(), variant.name


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    modules = [module_of(named(*choice)) for choice in QUICK.values()]
    return Simulator(modules, tmp_path_factory.mktemp("dlight"))


@pytest.mark.parametrize("name", QUICK)
def test_results(simulator, name):
    routine, _ = QUICK[name]
    check(simulator, routine, named(*QUICK[name]), random_operands(routine))


@pytest.mark.slow
@pytest.mark.parametrize("name", THOROUGH)
def test_results_of_every_variant(name, tmp_path):
    variants = variants_of(routine := THOROUGH[name])
    simulator = Simulator(list(map(module_of, variants)), tmp_path)
    for variant in variants:
        check(simulator, routine, variant, random_operands(routine))


def test_steps_treat_nan_and_infinity_as_torch_does(simulator):
    operands = random_operands(EVERY_STEP)
    operands["input0"][:4] = [[np.nan, 1], [1, np.nan], [-np.inf, -np.inf], [0, -np.inf]]
    operands["input1"][4] = np.nan
    check(simulator, EVERY_STEP, named(*QUICK["every step"]), operands)


@pytest.mark.parametrize("name", [name for name in QUICK if name.startswith("layer norm")])
def test_a_large_mean_does_not_spoil_the_variance(simulator, name):
    x = (30000 + 16 * np.random.default_rng(0).normal(size=(5, 768))).astype(np.float16)
    x[0] = 1001
    operands = {"input0": x, "input1": np.ones_like(x[:1]), "input2": np.zeros_like(x[:1])}
    y = run(simulator, LAYER_NORM, named(*QUICK[name]), operands)
    expected = torch.nn.functional.layer_norm(torch.tensor(x).double(), (768,), eps=1e-12)
    np.testing.assert_allclose(y, expected, rtol=2**-10, atol=2**-11)


def test_a_product_serves_other_rows_and_no_bias(simulator):
    routine = operator("linear", dict(LINEAR.cases[0]) | {"m": 1})
    check(simulator, routine, named(LINEAR, "dlight"), random_operands(routine) | {"bias": None})


def test_only_relax_groups_need_several_kernels_and_scratch():
    for name, choice in QUICK.items():
        module = module_of(named(*choice))
        has_several = choice[1] in ("dlight_relax", "dlight_steps")
        assert (len(module.launches) > 1) == (module.scratch != "0") == has_several, name


def test_a_variant_refuses_what_it_cannot_run():
    rows, loops = named(LAYER_NORM, "dlight_rows"), named(LAYER_NORM, "dlight_loops")
    assert is_fit(rows, LAYER_NORM, a=10**6) and is_fit(loops, LAYER_NORM, b=769)
    assert not any(is_fit(rows, LAYER_NORM, b=width) for width in (760, 776))
    assert not is_fit(loops, LAYER_NORM, a=1, b=2**31 - 1)
    vectors = named(GATE, "dlight_vectors_t128")
    assert is_fit(vectors, GATE, b=8) and not is_fit(vectors, GATE, b=12)
    assert is_fit(*chains.general(GATE, HOPPER), GATE, b=13)
    conv, batched = named(CONV, "dlight"), named(BATCH_MATMUL, "dlight")
    assert is_fit(conv, CONV, batch=9)
    for name in ("filters", "padding.1", "epilogue", "operand"):
        assert not is_fit(conv, CONV, **{name: 0})
    assert is_fit(batched, BATCH_MATMUL, batch=32767)  # two blocks along y for each
    assert not is_fit(batched, BATCH_MATMUL, batch=32768)


def test_the_cheapest_variant_of_a_chain_moves_vectors():
    for routine, rows in ((LAYER_NORM, 128), (RMS_NORM, 4096), (ROTARY, 32)):
        variables = routine.cases[0].variables() | {"a": rows, "processors": 132}
        best = min(variants_of(routine), key=lambda variant: evaluate(variant.cost, variables))
        assert best.name.endswith("_v8")


def test_only_fast_math_asks_nvcc_for_approximations():
    fast = chain(["float16[a]"], ["exp v0"], {"a": 8}, fast_math=True)
    assert module_of(named(fast, "dlight_whole")).flags == ("--use_fast_math",)
    exact = module_of(named(*QUICK["every step"]))
    assert exact.flags == () and "__expf" not in exact.source


def test_an_unscheduled_function_is_refused(monkeypatch):
    monkeypatch.setattr("precast_build.operators.chain.rules.DEFAULTS", [])
    with pytest.raises(BuildError, match="no dlight rule matches"):
        named(LAYER_NORM, "dlight_whole").programs[0].emit()


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        pytest.param(name, architecture, marks=[] if is_quick else pytest.mark.slow)
        for name in QUICK
        for architecture in ("sm_80", "sm_90a")
        for is_quick in [(name, architecture) in (("softmax", "sm_90a"), ("linear", "sm_80"))]
    ],
)
def test_nvcc_compiles(name, architecture):
    module = module_of(named(*QUICK[name]))
    cubin = toolchain.compile_cubin(name, module.source, architecture, None, allows_stack=True)
    assert bool(toolchain.count_instructions(cubin, "HMMA")) == (name in ("linear", "conv2d"))


def digest_of_modules(order):
    modules = {name: module_of(named(*QUICK[name])) for name in order(list(QUICK))}
    return hashlib.sha256(repr(sorted(modules.items())).encode()).hexdigest()


@pytest.mark.slow
def test_another_process_emits_the_same_bytes_and_ends_cleanly():
    folders = [Path(__file__).parent, ROOT / "tests", ROOT / "generator", *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [
        sys.executable,
        "-c",
        "from test_dlight import *; print(digest_of_modules(reversed))",
    ]
    child = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    assert child.stdout.strip() == digest_of_modules(list)
