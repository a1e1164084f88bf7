"""Operators are data in a pack. Python and C call them by name, here on the fake driver."""

import json
import re
import struct

import numpy as np
import pytest

from precast import InputError, UnsupportedError
from precast_build.spec.signature import (
    OUTPUT,
    UPDATED,
    Attribute,
    Operand,
    Scalar,
    Signature,
    Size,
)
from support.c_programs import compiled
from support.fake_cupy import CPU, Device, ndarray
from support.machine import AMPERE, HOPPER
from support.pack_files import described, install
from support.routine_packs import (
    LINEAR,
    TWICE,
    launch,
    operator,
    record,
    routine,
    variant,
    write_pack,
)

X, STATE, INDEX, Y, BEST, WORKSPACE = (number << 36 for number in range(1, 7))
CONV = {"kind": "conv2d", "dtype": "bfloat16"}


def mixed_signature(dtype="bfloat16"):
    """It has something of every kind."""
    return Signature(
        name="mixed",
        kind="custom",
        attributes=(Attribute("dtype", dtype),),
        sizes=(Size("rows", varies=True), Size("n")),
        scalars=(
            Scalar("eps", "float32", "1e-05"),
            Scalar("wide", "float64", "0.0"),
            Scalar("height", "int32"),
        ),
        operands=(
            Operand("x", dtype, ("rows", "n"), is_strided=True),
            Operand("state", "float32", ("n",), UPDATED),
            Operand("index", "int32", ("rows",), is_optional=True),
            Operand("y", dtype, ("rows", "n"), OUTPUT),
            Operand("best", "int64", ("rows",), OUTPUT),
        ),
    )


def mixed(dtype="bfloat16", **facts):
    steps = (
        launch("mixed", "eps", "wide", "x.stride.0", "height"),
        launch("product", "x", "state", "index", "y", "best", "scratch", "rows", "n", "1", "1"),
    )
    only = variant("only", *steps, scratch="rows 4 *", unfit="n 8 %", needs="n % 8 == 0")
    return operator(mixed_signature(dtype), only, **facts)


def arrays(rows=5, n=64, **changes):
    usual = {"x": ndarray(X, (rows, n)), "state": ndarray(STATE, (n,), dtype="float32")}
    return usual | {"height": 3} | changes


def bits(format, number):
    """As the fake driver logs a float."""
    return int.from_bytes(struct.pack(format, number), "little", signed=True)


@pytest.fixture
def installing(machine, tmp_path):
    """Installs a pack of these operators, for processes that start afterwards."""
    machine.imports.append(site := tmp_path / "site")

    def installing(*operators, name="mine", **description):
        content = write_pack(tmp_path / "made.pack", *operators).read_bytes()
        install(site, **{name: described(content, **description)})
        return site / "precast_packs" / f"{name}.pack"

    return installing


@pytest.fixture
def process(machine, installing):
    installing(mixed(), mixed("float16"))
    return machine.start(gpus=[HOPPER, HOPPER, AMPERE])


def test_a_call_allocates_its_outputs_and_hands_each_kernel_its_values(machine, process):
    x, state = ndarray(X, (5, 64), (128, 1)), arrays()["state"]
    index = ndarray(INDEX, (5,), dtype="int32")
    y, best = process.call_operator("mixed", {}, x, state, index, wide=0.1, height=3, stream=77)
    assert [(a.shape, a.dtype) for a in (y, best)] == [((5, 64), "bfloat16"), ((5,), "int64")]
    *_, scratch = process.allocated()
    assert (scratch.shape, scratch.dtype) == ((20,), "uint8")
    first, second = machine.launches()
    assert first.arguments == [bits("f", 1e-5), bits("d", 0.1), 128, 3]
    assert (first.block, first.shared_bytes, first.stream) == ([32, 3, 2], 3072, 77)
    assert second.arguments == [
        X,
        STATE,
        INDEX,
        y.address,
        best.address,
        scratch.address,
        5,
        64,
        1,
        1,
    ]


def test_out_has_arrays_for_some_or_all_of_the_outputs(machine, process):
    given = ndarray(Y, (5, 64))
    y, best = process.call_operator("mixed", {}, **arrays(), out=(given, None))
    assert (y, best.shape) == (given, (5,))
    assert machine.launches()[1].arguments[2:5] == [0, Y, best.address]


def test_only_the_first_call_of_each_width_binds(machine, process):
    process.call_operator("mixed", {}, **arrays())
    machine.calls()
    for rows in (1, 77, 2**21):
        process.call_operator("mixed", {}, **arrays(rows, eps=np.float32(rows), height=np.int8(1)))
    names = {call["call"] for call in machine.calls()}
    assert names == {
        "cuLaunchKernelEx",
        "cuCtxGetCurrent",
        "cuCtxPushCurrent_v2",
        "cuCtxPopCurrent_v2",
    }
    assert process.call_operator("mixed", {}, **arrays(n=128))[0].shape == (5, 128)


def test_the_arrays_choose_the_type_and_the_gpu(machine, process):
    x = ndarray(X, (5, 64), dtype="float16", device=Device(1))
    state = ndarray(STATE, (64,), dtype="float32", device=Device(1))
    y, _ = process.call_operator("mixed", {}, x, state, height=1)
    assert (y.dtype, y.device) == ("float16", Device(1))
    assert [call.device for call in machine.launches()] == [1, 1]


def test_a_size_of_0_is_allowed_only_if_nothing_is_left_to_write(machine, installing):
    twice = routine(TWICE, variant("only", launch("total", "a", "input0", "y")))
    installing(mixed(), twice)
    process = machine.start()
    assert process.call_operator("chain", {}, ndarray(0, (0,), dtype="float32")).shape == (0,)
    with pytest.raises(InputError, match="x has rows = 0: it must be at least 1"):
        process.call_operator("mixed", {}, **arrays(rows=0))
    assert machine.launches() == []


def test_threads_share_an_operator(machine, process):
    xs = [ndarray(X, (index + 1, 8 * (index % 5 + 1))) for index in range(40)]
    calls = [(x, ndarray(STATE, x.shape[1:], dtype="float32"), None, 0, 0, 1) for x in xs]
    process.call_operator_in_threads("mixed", {}, calls)
    seen = [call.arguments[6:8] for call in machine.launches() if call.kernel == "product"]
    assert sorted(seen) == [list(x.shape) for x in xs]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": ndarray(X, (5, 64), dtype="float32")}, "x is float32, .* bfloat16 or float16"),
        ({"x": ndarray(X, (5, 64), dtype="complex64")}, "x is complex64, which no operator takes"),
        ({"x": ndarray(X, (1, 5, 64))}, r"x has shape \[1, 5, 64\], but mixed takes 2 axes"),
        ({"x": ndarray(X, (5, 64), (-64, 1))}, "x has a negative stride"),
        ({"x": ndarray(X + 1, (5, 64))}, "x is not aligned to 2 bytes"),
        ({"x": ndarray(X, (5, 64), device_type=CPU)}, "x is not on a GPU"),
        ({"x": np.zeros((5, 64))}, "x is a ndarray: pass a torch, CuPy or JAX array on a GPU"),
        ({"x": None}, "x is missing"),
        ({"state": None}, "state is missing"),
        ({"state": [0.0] * 64}, "state is a list: pass a cupy array, like x"),
        ({"state": ndarray(STATE, (63,), dtype="float32")}, r"pass an array of shape \[64\]"),
        ({"state": ndarray(STATE, (64,), (2,), "float32")}, "state .* must be contiguous"),
        ({"state": ndarray(X, (64,), dtype="float32")}, "state overlaps x"),
        (
            {"state": ndarray(STATE, (64,), dtype="float32", device=Device(1))},
            "state is on cuda:1, but the call is on cuda:0",
        ),
        ({"index": ndarray(INDEX, (4,), dtype="int32")}, r"index has shape \[4\], .* rows = 5"),
        ({"index": ndarray(INDEX, (5,), dtype="int64")}, "index is int64, but mixed takes int32"),
        ({"height": None}, "height is missing: pass an int"),
        ({"height": 1.0}, "height is a float: pass an int"),
        ({"height": 2**31}, "pass a number that fits int32"),
        ({"height": 2**64}, "height does not fit 64 bits"),
        ({"eps": "1"}, "eps is a str: pass a float"),
        ({"n": 12}, "no kernel of mixed at n = 12 fits the call: it must meet `n % 8 == 0`"),
        ({"rows": 2**26}, "x spans 4294967296 elements, and the limit is 2147483647"),
        ({"out": ndarray(Y, (5, 64))}, r"out has 1 arrays: .* of mixed \(y, best\)"),
        ({"out": (ndarray(X, (5, 64)), None)}, "y overlaps x"),
        ({"out": (ndarray(Y, (4, 64)), None)}, r"y has shape \[4, 64\]"),
        ({"other": 1}, "mixed has no argument other: pass x, state, index, eps, wide, height"),
    ],
)
def test_a_wrong_call_is_refused_and_launches_nothing(machine, process, changes, message):
    process.call_operator("mixed", {}, **arrays())  # so that its binding is there to be misused
    machine.calls()
    with pytest.raises(InputError, match=message):
        process.call_operator("mixed", {}, **arrays(**changes))
    assert machine.launches() == []


def test_a_launch_beyond_the_gpus_limits_is_refused_before_any_step(machine, process):
    with pytest.raises(UnsupportedError, match="mixed would have 2 threads on axis 2 of a block"):
        process.call_operator("mixed", {}, **arrays(height=17))
    assert machine.launches() == []


@pytest.mark.parametrize(
    ("name", "settings", "kind", "message"),
    [
        ("mixd", {}, UnsupportedError, "no pack has an operator 'mixd', and the nearest are mixed"),
        ("mixed", {"dtype": "int8"}, UnsupportedError, r"only \(dtype='bfloat16'\) or \(dtype="),
        ("mixed", {"eps": 1}, InputError, "no attribute or size eps: it has dtype, n, rows"),
        ("mixed", {"n": 32}, InputError, r"x has shape \[5, 64\], .* n = 32"),
        ("mixed", {"n": 1.5}, InputError, "n is 1.5: pass a whole number"),
        ("mixed", {"dtype": np.float16}, InputError, "x is bfloat16, but mixed takes float16"),
        ("mixed", {"pack": "other"}, InputError, "no pack is named 'other': use built-in, mine"),
    ],
)
def test_a_wrong_name_or_setting_is_refused(process, name, settings, kind, message):
    with pytest.raises(kind, match=message):
        process.call_operator(name, settings, **arrays())


def test_a_gpu_without_kernels_is_named(process):
    x = ndarray(X, (5, 64), device=Device(2))
    state = ndarray(STATE, (64,), dtype="float32", device=Device(2))
    with pytest.raises(UnsupportedError, match=r"cuda:2 \(Fake Ampere, sm_80\), only for sm_90a"):
        process.call_operator("mixed", {}, x, state, height=1)


def test_two_packs_with_one_name_are_never_taken_for_each_other(machine, installing):
    installing(mixed(), name="ours")
    path = installing(mixed(), name="theirs")
    process = machine.start()
    with pytest.raises(InputError, match=r"packs ours and theirs each have .* pack='ours'"):
        process.call_operator("mixed", {}, **arrays())
    for pack in ("theirs", path):
        assert process.explain_operator("mixed", {"pack": pack}, **arrays()).pack == "theirs"


KEEPING = """
import copy, pickle, sys, precast
found = precast.operator("mixed", pack=sys.argv[1], n=64)
assert found is precast.operator("mixed", pack=sys.argv[1], n=64)
assert found is copy.deepcopy(found) is pickle.loads(pickle.dumps(found))
assert b"_operators" not in pickle.dumps(found)
print(found)
"""


def test_it_is_found_once_and_copied_by_its_name_without_the_driver(machine, installing):
    result = machine.run(machine.python, "-c", KEEPING, installing(mixed()))
    shown = "<precast operator mixed(x, state, index, eps, wide, height) -> y, best>\n"
    assert (result.stderr, result.stdout, machine.calls()) == ("", shown, [])


def test_a_pack_that_the_driver_is_too_old_for_says_so(machine, installing):
    installing(mixed(), cuda="14.0")
    with pytest.raises(UnsupportedError, match=r"built with CUDA 14\.0.* update the driver"):
        machine.start().call_operator("mixed", {}, **arrays())


def test_each_call_takes_the_nearest_winner_that_fits(machine, installing):
    step = launch("total", "1", "x", "y")
    variants = [
        variant("few", step, cost="9"),
        variant("many", step, cost="9", unfit="x 16 %"),
        variant("modelled", step, cost="1"),
    ]
    records = [record("few", {"rows": 4, "n": 64}), record("many", {"rows": 1000, "n": 64})]
    installing(operator(mixed_signature(), *variants, records=records))
    process = machine.start()

    def choice(rows, n=64, address=X):
        given = arrays(rows, n, x=ndarray(address, (rows, n)))
        chosen = process.explain_operator("mixed", {}, **given)
        process.call_operator("mixed", {}, **given)
        return chosen.variant, chosen.origin, chosen.tuned_case and chosen.tuned_case["rows"]

    assert choice(4) == ("few", "measured", 4)
    assert choice(3) == choice(8) == ("few", "inherited", 4)
    assert choice(1000) == ("many", "measured", 1000)
    assert choice(600) == ("many", "inherited", 1000)
    assert choice(100) == choice(4, n=128) == ("modelled", "modelled", None)
    assert choice(1000, address=X + 2) == ("modelled", "modelled", None)


def test_a_convolution_takes_its_window_and_its_epilogue_by_name(machine, installing):
    values = "x", "weight", "bias", "residual gate +", "y", "stride.1", "padding.0", "epilogue"
    installing(routine(CONV, variant("only", launch("product", *values, "operand", "kernel.1"))))
    x, weight = ndarray(X, (2, 9, 9, 8)), ndarray(STATE, (16, 3, 5, 8))
    gate = ndarray(INDEX, (2, 9, 4, 16))
    settings = {"stride": (1, 2), "padding": 1, "epilogue": "relu"}
    y = machine.start().call_operator("conv2d", settings, x, weight, gate=gate)
    assert y.shape == gate.shape
    assert machine.launches()[0].arguments == [X, STATE, 0, INDEX, y.address, 2, 1, 1, 2, 5]


def test_a_less_exact_routine_runs_only_if_it_is_named(machine, installing):
    installing(routine(LINEAR, variant("only"), fast_math=True))
    process, operands = machine.start(), (ndarray(X, (3, 64)), ndarray(STATE, (8, 64)))
    with pytest.raises(UnsupportedError, match=r"only \(dtype='bfloat16', fast_math=True\)"):
        process.call_operator("linear", {}, *operands)
    assert process.call_operator("linear", {"fast_math": True}, *operands).shape == (3, 8)


def test_chains_are_told_apart_by_their_steps_or_their_names(machine, installing):
    only = variant("only", launch("total", "a", "input0", "y"))
    others = [TWICE | {"steps": [step]} for step in ("neg v0", "abs v0")]
    installing(
        routine(TWICE, only), routine(others[0], only), routine(others[1], only, name="size")
    )
    process, x = machine.start(), ndarray(X, (8,), dtype="float32")
    with pytest.raises(InputError, match=r"several of chain, with .*add v0 v0.* or .*neg v0"):
        process.call_operator("chain", {}, x)
    assert process.call_operator("chain", {"steps": ["neg v0"]}, x).shape == (8,)
    assert process.call_operator("size", {}, x).shape == (8,)


def test_info_lists_what_a_caller_must_know(machine, installing):
    installing(mixed(), mixed(architecture="sm_80", capability=80))
    operators = json.loads(machine.precast("info", "--json").stdout)["operators"]
    (listed,) = (item for item in operators if item["pack"] != "built-in")
    assert (listed["name"], listed["pack"]) == ("mixed", "mine")
    assert listed["architectures"] == ["sm_90a", "sm_80"]
    assert listed["attributes"] == {"dtype": "bfloat16"}
    assert [(size["name"], size["varies"]) for size in listed["sizes"]] == [
        ("rows", True),
        ("n", False),
    ]
    assert listed["scalars"][0] == {"name": "eps", "dtype": "float32", "default": 1e-5}
    state = listed["operands"][1]
    assert (state["name"], state["shape"], state["role"]) == ("state", ["n"], "updated")
    assert (
        "mixed(x: bfloat16[rows, n], state: updated float32[n], " in machine.precast("info").stdout
    )


@pytest.fixture(scope="module")
def c_program(package, tmp_path_factory):
    return compiled("c_operator.c", package, tmp_path_factory)


def test_c_binds_and_runs_it_by_name(machine, installing, c_program):
    result = machine.run(
        c_program, installing(mixed(), mixed("float16")), "mixed", "bfloat16", 5, 20
    )
    assert (result.returncode, result.stdout) == (0, "20\n")
    first, second = machine.launches()
    assert (first.arguments, first.stream) == ([bits("f", 0.5), bits("d", 0.25), 64, 3], 7)
    assert second.arguments == [X, STATE, 0, Y, BEST, WORKSPACE, 5, 64, 1, 1]


@pytest.mark.parametrize(
    ("name", "dtype", "workspace_bytes", "message"),
    [
        ("other", "", 20, "2 the kernel pack .* has no operator other, only mixed"),
        ("mixed", "", 20, "1 .* several of mixed, with {dtype = bfloat16}, {dtype = float16}"),
        ("mixed", "int8", 20, "2 .* has no mixed with these attributes"),
        ("mixed", "float16", 20, "1 x is bfloat16, but mixed takes float16 there"),
        ("mixed", "bfloat16", 19, "1 the workspace has 19 bytes: pass 20"),
    ],
)
def test_c_gets_a_status_and_a_message(
    machine, installing, c_program, name, dtype, workspace_bytes, message
):
    pack = installing(mixed(), mixed("float16"))
    result = machine.run(c_program, pack, name, dtype, 5, workspace_bytes)
    assert re.match(message, result.stdout), result.stdout
    assert machine.launches() == []
