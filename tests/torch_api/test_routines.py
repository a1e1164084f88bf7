"""Routines' definitions, and the torch side of calling and checking them, on CPU tensors."""

import ctypes
import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from precast import InputError, _driver
from precast._bench.routines.trial import Bench, RoutineTrial
from precast._operators.matmul.epilogues import apply_function
from precast._operators.routines import cases
from precast._operators.routines.binding import WeightLayout
from precast._operators.routines.operands import operands_of, result_shape
from precast._operators.routines.reference import reference, run_step
from precast._packs.operators import PackedOperator
from precast._spec.epilogues import FUNCTION_CODES, OPERAND_CODES
from precast.torch import _routines
from precast.torch._routines import Call, find
from precast_build.operators.chain import chain as chains
from support.compiling import made_up_bound
from support.routine_packs import LINEAR, PLAIN, record, routine, variant

CPU = torch.device("cpu")
DEVICE = _driver.Device(0, "Fake", 90, 132, 2**20)
CASE = {"m": 24, "n": 40, "k": 512} | PLAIN
CONV = {"batch": 2, "height": 7, "width": 9, "channels": 3, "filters": 5} | PLAIN
CONV |= {"kernel": [3, 2], "stride": [2, 1], "padding": [1, 0], "dilation": [1, 3]}
RMS_NORM = ["mul v0 v0", "mean v2", "add v3 1e-05", "rsqrt v4", "mul v0 v5", "mul v6 v1"]


def chain(steps, *inputs, dtype="float32"):
    return {"kind": "chain", "dtype": dtype, "inputs": list(inputs), "steps": steps}


def random_operands(identity, case):
    torch.manual_seed(0)
    return {
        name: torch.randn(operand.shape).to(getattr(torch, operand.dtype))
        for name, operand in operands_of(identity, case).items()
        if name != "y"
    }


def test_every_epilogue_is_the_matmuls():
    for epilogue, kind in itertools.product(FUNCTION_CODES, OPERAND_CODES):
        case = CASE | {"k": 4, "epilogue": epilogue, "operand": kind}
        given = random_operands(LINEAR, case)
        wide = {name: tensor.double().numpy() for name, tensor in given.items()}
        sums = wide["x"] @ wide["weight"].T + wide["bias"]
        expected = apply_function(epilogue, sums + wide["operand"] if kind == "residual" else sums)
        expected *= wide["operand"] if kind == "gate" else 1
        with torch.autocast("cpu"):
            y = reference(LINEAR, case, **given)
        torch.testing.assert_close(y, torch.from_numpy(expected).float())


@pytest.mark.parametrize(("transposed", "axes"), [(True, "bnk"), (False, "bkn")])
def test_a_batched_weight_lies_either_way(transposed, axes):
    identity = {"kind": "batch_matmul", "dtype": "float32", "transposed": transposed}
    given = random_operands(identity, case := CASE | {"batch": 3, "k": 8}) | {"bias": None}
    expected = torch.einsum(f"bmk,{axes}->bmn", given["x"], given["weight"])
    torch.testing.assert_close(reference(identity, case, **given), expected)


def test_a_convolution_has_channels_last():
    identity = {"kind": "conv2d", "dtype": "float32"}
    given = random_operands(identity, CONV)
    padded = functional.pad(given["x"], (0, 0, 0, 0, 1, 1))
    expected = given["bias"] + sum(
        padded[:, row : row + 7 : 2, 3 * column : 3 * column + 6]
        @ given["weight"][:, row, column].T
        for row, column in itertools.product(range(3), range(2))
    )
    assert result_shape(identity, CONV) == (2, 4, 6, 5)
    torch.testing.assert_close(reference(identity, CONV, **given), expected)


@pytest.mark.parametrize(
    ("steps", "formula"),
    [
        (RMS_NORM, lambda x, w: functional.rms_norm(x, (8,), w[0], 1e-5)),
        (
            ["slice v0 4 8", "neg v2", "cat v3 v1"],
            lambda x, w: torch.cat([-x[:, 4:], w.expand(3, 8)], 1),
        ),
        (
            ["div 2.0 v0", "maximum v2 -1.0", "sub v3 v1", "amax v4"],
            lambda x, w: ((2 / x).clamp(min=-1) - w).amax(1, True),
        ),
        (
            ["layer_norm v0 0.1", "pow v2 3.0", "add v3 v1", "softmax v4"],
            lambda x, w: (functional.layer_norm(x, (8,), eps=0.1) ** 3 + w).softmax(1),
        ),
    ],
)
def test_a_chain_computes_its_steps(steps, formula):
    identity = chain(steps, "float16[a,8]", "float32[1,8]")
    given = random_operands(identity, {"a": 3})
    expected = formula(given["input0"].float(), given["input1"])
    assert result_shape(identity, {"a": 3}) == expected.shape
    torch.testing.assert_close(reference(identity, {"a": 3}, **given), expected)


def test_there_are_no_kernels_on_the_cpu():
    assert find(LINEAR, CPU) is None


class Recorder(list):
    def run(self, *arguments):
        self.append(arguments)

    prepare = run


@pytest.fixture
def call_of(monkeypatch):
    monkeypatch.setattr(_routines, "current_stream", lambda place: 7)

    def call_of(scratch_bytes=0, layout=None):
        bound = made_up_bound(LINEAR, CASE, (runs := Recorder()).run, scratch_bytes, layout=layout)
        y = torch.empty(2, 12, 40, dtype=torch.bfloat16)
        return Call(bound, CPU), runs, random_operands(LINEAR, CASE) | {"y": y}

    return call_of


def test_a_call_passes_its_tensors_in_order_and_scratch(call_of):
    call, runs, given = call_of(scratch_bytes=64)
    call(**given)
    call(**given | {"bias": None, "operand": None})
    x, weight, bias, y = (id(given[name]) for name in ("x", "weight", "bias", "y"))
    none = id(None)
    assert [(list(map(id, values)), size, stream) for values, _, size, stream in runs] == [
        ([x, weight, bias, none, none, y], 64, 7),
        ([x, weight, none, none, none, y], 64, 7),
    ]
    assert all(scratch for _, scratch, _, _ in runs)


def test_a_laid_out_weight_holds_the_bias(call_of):
    layout = WeightLayout("key", plan := Recorder(), 2 * 40 * 512, 256, 80)
    call, runs, given = call_of(layout=layout)
    weight, bias = given["weight"], given["bias"]
    with torch.inference_mode():
        copy = call.lay_out(weight, bias=bias)
    assert call.lay_out(weight, copy, bias=bias.add_(1).requires_grad_()) is copy
    assert plan == [({"codes": weight.data_ptr()}, 0, copy.data_ptr(), 7)] * 2
    assert copy[256:].view(torch.bfloat16).equal(bias.bfloat16())
    call(**given | {"weight": copy})
    assert (call.layout, runs[0][0][1:3]) == ("key", [copy.data_ptr(), copy.data_ptr() + 256])
    for other in (weight, call.lay_out(weight)):
        with pytest.raises(InputError, match="from lay_out, which takes a bias if the call does"):
            call(**given | {"weight": other})


@pytest.fixture
def attempt(monkeypatch):
    """What a trial says of a kernel that stores `compute(its inputs)` and then does `stray`."""
    stream = SimpleNamespace(handle=0, synchronize=lambda: None)
    monkeypatch.setattr(_driver, "stream_of", lambda device: stream)

    def attempt(identity, case, compute, stray=lambda y_end, scratch: None, **options):
        packed = PackedOperator(None, 0, routine(identity, only := variant("only"), **options))
        trial = RoutineTrial(Bench(DEVICE, CPU), packed, case)

        def run(addresses, scratch, scratch_bytes, stream):
            y = compute(**trial.inputs).to(getattr(torch, identity["dtype"])).contiguous()
            ctypes.memmove(addresses[-1], y.data_ptr(), y.nbytes)
            stray(addresses[-1] + y.nbytes, scratch)

        bound = made_up_bound(identity, case, run, scratch_bytes=100)
        monkeypatch.setattr("precast._bench.routines.trial.bind", lambda *_, **__: bound)
        outcome = trial.attempt(only)
        return "right" if outcome is bound else outcome

    return attempt


def product(x, weight, bias):
    return x.double() @ weight.double().T + bias


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (product, "right"),
        (lambda x, weight, bias: product(x, weight, 0), "outputs are wrong, in [0:24, 0:40]"),
        (lambda x, weight, bias: product(x[:, 1:], weight[:, 1:], bias), "the worst is off by 0."),
        (lambda x, weight, bias: product(x, weight, 0).bfloat16() + bias, "outputs are wrong"),
        (lambda **given: product(**given)[:-1], "in [23:24, 0:40]; 40 are NaN or unwritten"),
    ],
)
def test_a_trial_allows_one_rounding_and_no_more(attempt, compute, message):
    assert message in attempt(LINEAR, CASE, compute)


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        (lambda y_end, scratch: ctypes.memset(scratch, 0, 100), "right"),
        (
            lambda y_end, scratch: ctypes.memset(y_end + 9000, 0, 2),
            "it wrote 2 bytes beyond the end of y",
        ),
        (
            lambda y_end, scratch: ctypes.memset(scratch, 0, 101),
            "it wrote 1 bytes beyond its 100 of scratch",
        ),
        (lambda y_end, scratch: ctypes.memmove(y_end - 2, scratch, 2), "1 are NaN or unwritten"),
    ],
)
def test_a_trial_sees_stray_accesses(attempt, stray, message):
    assert message in attempt(LINEAR, CASE, product, stray)


def test_a_trial_needs_the_same_bits_twice(attempt):
    errors = iter((1, 1 + 2**-22))
    outcome = attempt(LINEAR | {"dtype": "float32"}, CASE, lambda **g: product(**g) * next(errors))
    assert outcome == "its results differ between repeats"


@pytest.mark.parametrize(("mode", "allowed"), [("ieee", False), ("3xtf32", False), ("tf32", True)])
def test_tf32_passes_only_where_it_was_asked_for(attempt, mode, allowed):
    def compute(x, weight, bias):
        return product(*((t.view(torch.int32) & -(2**13)).view(t.dtype) for t in (x, weight)), bias)

    outcome = attempt(LINEAR | {"dtype": "float32"}, CASE, compute, float32=mode)
    assert (outcome == "right") == allowed


@pytest.mark.parametrize("fast_math", [False, True])
def test_a_rough_function_passes_only_with_fast_math(attempt, fast_math):
    def compute(**given):
        return functional.gelu(product(**given), approximate="tanh")

    identity, case = LINEAR | {"dtype": "float16"}, CASE | {"epilogue": "gelu"}
    assert (attempt(identity, case, compute, fast_math=fast_math) == "right") == fast_math


@pytest.mark.parametrize(
    "steps",
    [
        RMS_NORM,
        ["add v0 v1", "layer_norm v2 1e-12", "mul v3 v1"],
        ["mul v0 8.0", "add v2 v1", "softmax v3"],
        ["exp v0", "sum v2", "div v2 v3", "add v4 v1"],
        ["log v0", "pow v1 0.5", "minimum v2 v3"],
        *([f"{name} v0", "mul v2 v1"] for name in chains.UNARY),
    ],
    ids=", ".join,
)
def test_a_chain_may_differ_by_rounding_and_no_more(attempt, steps):
    def exactly(**inputs):
        values = [tensor.double() for tensor in inputs.values()]
        for step in steps:
            values.append(run_step(step, values))
        assert values[-1].isfinite().all()
        return values[-1]

    problem = chain(steps, "float16[a,b]", "float16[1,b]"), {"a": 40, "b": 333}
    assert attempt(*problem, exactly) == "right"
    assert "outputs are wrong" in attempt(*problem, lambda **inputs: exactly(**inputs).half())


def test_a_check_gives_each_variant_every_epilogue_and_its_records_cases():
    variants = [variant("any"), variant("aligned", unfit="k 8 %")]
    variants.append(variant("baked", unfit="k 512 - 512 k - max"))
    entry = routine(LINEAR, *variants, cases=[CASE], records=[record("aligned", CASE)])
    runs = [(v.name, case) for case, fit in cases.runs(PackedOperator(None, 0, entry)) for v in fit]

    def seen(name, *keys):
        return {tuple(case[key] for key in keys) for variant, case in runs if variant == name}

    for name in ("any", "aligned", "baked"):
        assert seen(name, "epilogue", "operand") == {
            *itertools.product(FUNCTION_CODES, OPERAND_CODES)
        }
    assert {math.gcd(n, k, 8) for n, k in seen("any", "n", "k")} == {1, 2, 4, 8}
    assert {k % 8 for (k,) in seen("aligned", "k")} == {0}
    assert seen("baked", "m", "k") == {(37, 512)}
    assert runs[-1] == ("aligned", CASE)
