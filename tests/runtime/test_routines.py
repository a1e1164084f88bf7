"""Choosing and launching routines, on plain addresses."""

import json

import pytest

from precast import InputError, PackError
from precast._spec import copies
from precast_build.operators.products.copying import Copying
from precast_build.packing.pack import Row
from precast_build.spec.operator_table import Step, Value
from precast_build.targets.cuda import toolchain
from support.fake_cupy import ndarray
from support.machine import ADA, AMPERE, HOPPER
from support.routine_packs import (
    LINEAR,
    PLAIN,
    launch,
    operator,
    record,
    routine,
    template,
    variant,
    with_operators,
    write_pack,
)

CASE = {"m": 100, "n": 64, "k": 256} | PLAIN
X, WEIGHT, BIAS, OPERAND, Y, SCRATCH = (index << 36 for index in range(1, 7))
ADDRESSES = {"x": X, "weight": WEIGHT, "y": Y}
OTHER_HOPPER = HOPPER._replace(name="Another Hopper")


@pytest.fixture
def pack_of(tmp_path):
    return lambda *routines: write_pack(tmp_path / "routines.pack", *routines)


def test_a_call_hands_each_kernel_its_values(machine, process, pack_of):
    addresses = ("x", "weight", "bias", "residual gate +", "y", "scratch")
    first = launch("product", *addresses, "epilogue", "operand", "processors", "m 63 + 64 /")
    second = launch("total", "n", "scratch m n * +", "y", dependent=True)
    pack = pack_of(routine(LINEAR, variant("two", first, second, scratch="m n * 8 *")))
    case = CASE | {"epilogue": "silu", "operand": "gate"}
    given = ADDRESSES | {"bias": BIAS, "operand": OPERAND, "scratch": SCRATCH, "stream": 77}

    assert process.run_routine(pack, LINEAR, case, **given) == 100 * 64 * 8
    assert [(c.kernel, c.grid, c.overlaps, c.stream, c.arguments) for c in machine.launches()] == [
        ("product", [1, 2, 1], 0, 77, [X, WEIGHT, BIAS, OPERAND, Y, SCRATCH, 4, 2, 132, 2]),
        ("total", [1, 64, 1], 1, 77, [64, SCRATCH + 6400, Y]),
    ]
    process.run_routine(pack, LINEAR, CASE, **ADDRESSES, scratch=SCRATCH)
    assert machine.launches()[0].arguments[2:8] == [0, 0, Y, SCRATCH, 0, 0]


def test_a_pair_is_two_variables(machine, process, pack_of):
    identity = {"kind": "conv2d", "dtype": "float16"}
    case = {"batch": 1, "height": 9, "width": 9, "channels": 8, "filters": 8} | PLAIN
    case |= {"kernel": (3, 5), "stride": [1, 2], "padding": [0, 0], "dilation": [1, 1]}
    only = variant("only", launch("total", "kernel.0", "kernel.1", "stride.1 width *"))
    process.run_routine(pack_of(routine(identity, only)), identity, case, **ADDRESSES)
    assert machine.launches()[0].arguments == [3, 5, 18]


def test_the_choice_goes_from_records_to_the_model(process, pack_of):
    variants = [
        variant("here", cost="9000"),
        variant("elsewhere", cost="9000"),
        variant("even", unfit="m 2 %", cost="9000"),
        variant("few", cost="m"),
        variant("many", cost="500"),
        variant("aligned", unfit="k 512 %", cost="0"),
    ]
    records = [
        record("elsewhere", CASE, OTHER_HOPPER),
        record("here", CASE),
        record("even", CASE | {"m": 160}, current=False),
        record("elsewhere", CASE | {"n": 128}, OTHER_HOPPER),
    ]
    pack = pack_of(routine(LINEAR, *variants, records=records))
    expected = [
        ({}, ("here", "measured")),
        ({"m": 160}, ("even", "inherited")),
        ({"n": 128}, ("elsewhere", "inherited")),
        ({"m": 126}, ("here", "inherited")),  # nearer by ratio
        ({"m": 128}, ("even", "inherited")),  # though nearer to 100 by difference
        ({"m": 159}, ("here", "inherited")),  # the nearest is unfit
        ({"m": 50}, ("here", "inherited")),
        ({"m": 49}, ("few", "modelled")),
        ({"m": 600}, ("many", "modelled")),
        ({"epilogue": "relu"}, ("few", "modelled")),
        ({"k": 512}, ("aligned", "modelled")),
        ({"m": 0}, None),
        ({"m": 2**15, "k": 2**16}, None),
    ]
    assert [
        (change, process.routine_choice(pack, LINEAR, CASE | change)) for change, _ in expected
    ] == expected


def test_a_variant_beyond_the_cards_limits_is_passed_over(process, pack_of):
    large = variant("large", launch("large", "m", "x", "y"), cost="0")
    flat = variant("flat", launch("total", "1", "x", "y"), cost="2", unfit="k 256 -")
    pack = pack_of(routine(LINEAR, large, variant("tall"), flat, records=[record("large", CASE)]))
    assert process.routine_choice(pack, LINEAR, CASE) == ("tall", "modelled")
    assert process.routine_choice(pack, LINEAR, CASE | {"m": 65535}) == ("tall", "modelled")
    assert process.routine_choice(pack, LINEAR, CASE | {"m": 65536}) == ("flat", "modelled")
    assert process.routine_choice(pack, LINEAR, CASE | {"m": 65536, "k": 8}) is None


def test_each_gpu_gets_the_newest_routine_that_it_can_run(machine, pack_of):
    def built_for(capability, exact=False):
        only = variant(f"for_{capability}", launch("total", "m", "x", "y", dependent=True))
        return routine(LINEAR, only, capability=capability, is_exact=exact)

    pack = pack_of(built_for(89), built_for(80), built_for(90, exact=True))
    gpus = [AMPERE, AMPERE._replace(capability=86), ADA, HOPPER, HOPPER._replace(capability=91)]
    process = machine.start(gpus=gpus)
    found = [process.routine_choice(pack, LINEAR, CASE, device=index) for index in range(5)]
    assert [item and item[0] for item in found] == ["for_80", "for_80", "for_89", "for_90", None]
    assert process.routine_choice(pack, LINEAR | {"dtype": "float32"}, CASE) is None
    process.run_routine(pack, LINEAR, CASE, device=2, **ADDRESSES)
    assert [call.overlaps for call in machine.launches()] == [0]


def test_threads_and_gpus_share_a_routine_and_load_its_cubin_once_each(machine, pack_of):
    both = variant(
        "both", launch("total", "m", "x", "y"), launch("product", *["x"] * 6, *["1"] * 4)
    )
    process = machine.start(gpus=[HOPPER, HOPPER])
    calls = [
        {"device": index % 2, "x": X + 16 * index, "weight": WEIGHT, "y": Y + 16 * index}
        for index in range(40)
    ]
    process.run_routine_in_threads(pack_of(routine(LINEAR, both)), LINEAR, CASE, calls=calls)
    log = machine.calls()
    assert sorted(c["device"] for c in log if c["call"] == "cuModuleLoadData") == [0, 1]
    totals = [(c["arguments"][1:], c["device"]) for c in log if c.get("kernel") == "total"]
    assert sorted(totals) == [([call["x"], call["y"]], call["device"]) for call in calls]


def test_the_first_call_may_be_captured(process, pack_of):
    pack = pack_of(routine(LINEAR, variant("only")))
    assert process.capture_routine(pack, LINEAR, CASE, **ADDRESSES) == pytest.approx(11)


def test_a_kernel_may_have_static_shared_memory(machine, pack_of):
    pack = pack_of(routine(LINEAR, variant("only")))
    machine.start(static=128).run_routine(pack, LINEAR, CASE, **ADDRESSES)
    assert [call.kernel for call in machine.launches()] == ["total"]


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (launch("total", "rows", "x", "y"), "an expression has an unknown word"),
        (launch("total", "m", "x"), "a step gives no value to value2"),
        (launch("total", "m", "x", "y")._replace(kernel=99), "a number is out of range"),
    ],
)
def test_a_broken_launch_is_refused(process, pack_of, broken, message):
    with pytest.raises(PackError, match=f"routines.pack is damaged .{message}.*build it again"):
        process.run_routine(pack_of(routine(LINEAR, variant("only", broken))), LINEAR, CASE)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("x", None, "x is missing"),
        ("x", ndarray(X, (99, 256)), r"x has shape \[99, 256\], .* of shape \[100, 256\]"),
        ("bias", ndarray(BIAS, (64,)), "bias is bfloat16, but linear takes float32 there"),
        ("weight", ndarray(WEIGHT, (64, 256), (1, 64)), "must be contiguous: pass a contiguous"),
        ("y", ndarray(Y + 2, (100, 64)), "y is not aligned to 16 bytes"),
        ("x", ndarray(0, (100, 256)), "x has no storage"),
        ("y", X, "y overlaps x"),
    ],
)
def test_a_call_refuses_what_its_kernels_cannot_read(
    machine, process, pack_of, name, array, message
):
    problem = pack_of(routine(LINEAR, variant("only"))), LINEAR, CASE
    process.run_routine(*problem, **ADDRESSES | {"x": ndarray(X, (4, 25, 256))})
    with pytest.raises(InputError, match=message):
        process.run_routine(*problem, **ADDRESSES | {name: array})
    assert len(machine.launches()) == 1


@pytest.fixture
def with_matmul(process, wide_packs, tmp_path):
    """Writes a pack with the dense matmul and these rows. Its `schedule` is one of that matmul."""
    format, source = "dense_channel_bfloat16", wide_packs["sm_90a"]
    (family,) = (f for f in process.description(source)["families"] if f["format"] == format)

    def write(*operators):
        (tmp_path / "template.pack").write_bytes(with_operators(source.read_bytes(), *operators))
        return tmp_path / "template.pack"

    write.schedule = max(family["schedules"], key=lambda n: family["schedules"][n]["max_split"])
    return write


def test_a_template_reads_the_weight_and_the_bias_from_their_copy(machine, process, with_matmul):
    schedule = with_matmul.schedule
    pack = with_matmul(routine(LINEAR, template("only", schedule)))
    case, copy = CASE | {"epilogue": "gelu", "operand": "gate"}, 9 << 36
    offset = process.lay_out_for_routine(pack, LINEAR, case, weight=WEIGHT, target=copy)
    assert offset >= 2 * 64 * 256
    (reader,) = (call for call in machine.launches() if WEIGHT in call.arguments)
    assert reader.values("codes", "weight") == (WEIGHT, copy)

    given = {"x": X, "weight": copy, "operand": OPERAND, "y": Y}
    assert process.run_routine(pack, LINEAR, case, **given, bias=copy + offset, stream=5) == 0
    process.run_routine(pack, LINEAR, CASE | {"operand": "residual"}, **given)
    gated, added = machine.launches()
    assert (gated.schedule.name, gated.stream, gated.overlaps) == (schedule, 5, 1)
    assert gated.values("M", "N", "x", "weight", "y") == (100, 64, X, copy, Y)
    names = ("bias", "epilogue", "operand", "operand_kind")
    assert gated.values(*names) == (copy + offset, 2, OPERAND, 2)
    assert added.values(*names) == (0, 0, OPERAND, 1)


def test_a_template_that_failed_in_precast_tune_is_not_chosen(machine, process, with_matmul):
    schedule, format = with_matmul.schedule, "dense_channel_bfloat16"
    plain = variant("plain", cost="9")._replace(steps=())
    pack = with_matmul(routine(LINEAR, template("tiled", schedule), plain))
    assert process.routine_choice(pack, LINEAR, CASE)[0] == "tiled"

    facts = process.description(pack)
    (family,) = (item for item in facts["families"] if item["format"] == format)
    failure = {"version": 1, "gpu": HOPPER.name, "processors": HOPPER.processors, "error": "wrong"}
    failure |= {"compiler": facts["cuda"], "architecture": "sm_90a", "format": format}
    failure |= {"schedule": schedule, "source": family["sources"][schedule]}
    failure |= dict.fromkeys(("m", "n", "k", "split"), 1)
    (folder := machine.folder / ".local" / "share" / "precast" / "tuning").mkdir(parents=True)
    (folder / "fake-hopper-132sm.another-pack.00000000.jsonl").write_text(json.dumps(failure))
    assert machine.start().routine_choice(pack, LINEAR, CASE)[0] == "plain"


def test_a_template_takes_a_ragged_x_through_scratch(machine, process, with_matmul):
    pack = with_matmul(routine(LINEAR, template("only", with_matmul.schedule)))
    problem = (pack, LINEAR, CASE | {"k": 331})
    assert process.run_routine(*problem, **ADDRESSES, scratch=SCRATCH) >= 100 * 331 * 2
    gather, matmul = machine.launches()
    assert (gather.values("x", "y"), matmul.values("x")) == ((X, SCRATCH), (SCRATCH,))
    with pytest.raises(InputError, match="workspace is null"):
        process.run_routine(*problem, **ADDRESSES)


def test_the_kernels_that_copy_weights_take_a_job_or_a_table(machine, process, tmp_path):
    module = Copying().emit()
    cubin = toolchain.compile_cubin("copying", module.source, "sm_90a", None, module.flags)
    kernels, operators = [], []
    for item, signature in zip(module.launches, (copies.ONE, copies.MANY), strict=True):
        step = Step(len(kernels), None, tuple(Value(name, name) for name in item.names()), "0")
        kernels.append(Row(item.symbol, item, cubin))
        operators.append(operator(signature, variant("only", step)))
    path = write_pack(tmp_path / "copying.pack", *operators, kernels=kernels)
    copy = copies.Copy(*range(len(copies.Copy._fields)))._replace(rows=33, columns=600)
    sources = [index << 36 for index in range(1, 7)]

    process.copy_weights(path, sources, copy, table=X, workspace=Y, stream=77)
    table = [X, X + 2 * 8 * len(copies.JOB_FIELDS), Y]
    assert [(c.kernel, c.grid, c.overlaps, c.stream, c.arguments) for c in machine.launches()] == [
        ("copy_one", [6, 1, 1], 0, 77, [*sources, *copy, Y]),
        ("copy_many", [12, 1, 1], 0, 77, table),
    ]


@pytest.mark.parametrize(
    ("copy_cost", "cost", "chosen"), [(10, 90, "tiled"), (90, 150, "plain"), (90, 200, "tiled")]
)
def test_a_weight_is_read_in_place_if_copying_it_would_cost_more(
    process, with_matmul, copy_cost, cost, chosen
):
    tiled = template("tiled", with_matmul.schedule, cost="100", copy_cost=str(copy_cost))
    plain = variant("plain", cost=str(cost))._replace(steps=())
    linear = routine(LINEAR, tiled, plain, records=[record("tiled", CASE)])
    copiers = (operator(item, plain._replace(name="only")) for item in (copies.ONE, copies.MANY))
    problem = with_matmul(linear, *copiers), LINEAR, CASE
    assert process.routine_choice(*problem, keeps_copies=False)[0] == chosen
    assert process.routine_choice(*problem) == ("tiled", "measured")


def test_a_chain_in_another_spelling_gets_the_right_inputs(machine, process, pack_of):
    inputs = ["float32[1,b]", "float32[a,b]"]
    stored = {"kind": "chain", "dtype": "float32", "inputs": inputs, "steps": ["mul v0 v1"]}
    pack = pack_of(routine(stored, variant("only", launch("total", "a", "input0", "input1"))))
    asked = stored | {"inputs": inputs[::-1]}
    process.run_routine(pack, asked, {"a": 2, "b": 8}, input0=X, input1=WEIGHT, y=Y)
    assert machine.launches()[0].arguments == [2, WEIGHT, X]
