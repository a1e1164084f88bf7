"""`precast tune`, and what later processes make of its results."""

import fcntl
import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import precast
from precast import _cli
from precast._bench.tuning.rivals import MOST_RIVALS
from precast_build.commands.cli import main
from precast_build.core.database import read_database
from precast_build.operators.matmul.resources import arithmetic
from precast_build.operators.matmul.schedule import Schedule
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog
from precast_build.spec.pack_files import PACK_FOLDER
from support import EXPERTS_CATALOG, fake_cupy, tuning
from support.machine import ADA, HOPPER, Machine
from support.tuning import FORMAT, K, N

BATCHES = (1, 64)
LAYER = ("--format", FORMAT.name, "--shape", N, K, "--m", *BATCHES)
MODEL = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 640,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True},
}
EXPLAINING = f"""
import numpy as np, precast
weight = precast.quantize(np.ones(({N}, {K})), "int4")
print(*(precast.explain(precast.prepare(weight), m).origin for m in {BATCHES}))
"""


def folder_of(machine):
    return machine.folder / ".local" / "share" / "precast" / "tuning"


def tune(machine, *arguments, status=0, **settings):
    result = machine.precast("tune", *arguments, log="", **settings)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def start_tuning(machine, *arguments, stderr=None, **settings):
    command = [machine.python.with_name("precast"), "tune", *map(str, arguments)]
    environment = machine.environment(log="", **settings)
    options = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
    # A job in the background would pass on that it ignores interrupts.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    child = machine.enter_context(subprocess.Popen(command, env=environment, **options))
    machine.callback(child.kill)
    return child


def origins(machine, **settings):
    """Those that a new process gives, and its warnings."""
    result = machine.run(machine.python, "-W", "error", "-c", EXPLAINING, **settings)
    assert result.returncode == 0, result.stderr
    return result.stdout.split(), result.stderr


def kernel_of(schedule):
    return f"matmul_{FORMAT.name}_{schedule}_kernel"


@pytest.fixture(scope="module")
def one_run(clean_python, fake_driver, tmp_path_factory):
    """The model's choices, a schedule that then turns out faster at the last M, and the file."""
    with Machine(clean_python, fake_driver, tmp_path_factory.mktemp("tuned")) as machine:
        process = machine.start()
        before = process.choices(None, N, K, BATCHES)
        ranked = sorted(process.estimates(N, K, BATCHES[-1]), key=lambda option: option[2])
        fast = next(name for name, _, _ in ranked if name != before[-1].schedule)
        output = tune(machine, *LAYER, fast=kernel_of(fast))
        assert f"[2/2] {FORMAT.name} {N} x {K}: faster by " in output
        (path,) = folder_of(machine).glob("*.jsonl")
        return before, fast, path


@pytest.fixture
def stored(machine, one_run):
    """A copy of that file, where the machine looks for it."""
    folder_of(machine).mkdir(parents=True)
    return Path(shutil.copy(one_run[2], folder_of(machine)))


def test_later_processes_launch_the_winner_until_it_is_cleared(machine, one_run, stored):
    before, fast, _ = one_run
    process = machine.start()
    weight = process.prepare(N, K)
    choice = process.explain(weight, BATCHES[-1])
    assert (choice.schedule, choice.origin) == (fast, "measured")
    assert (choice.tuned_gpu, choice.tuned_m) == (HOPPER.name, BATCHES[-1])
    assert process.explain(process.prepare(N, 2 * K), 1).origin == "modelled"
    assert process.explain(process.prepare(N, K, "uint4_g32_float16"), 1).origin == "modelled"
    machine.calls()
    process.matmul(fake_cupy.ndarray(2**40, (BATCHES[-1], K)), weight)
    assert [launch.kernel for launch in machine.launches()] == [kernel_of(fast)]
    assert json.loads(machine.precast("info", "--json").stdout)["tuned"] == [
        {"pack": "built-in", "gpu": HOPPER.name, "path": str(stored), "choices": len(BATCHES)}
        | {"failed": []}
    ]

    (other := stored.with_name("results.jsonl")).touch()
    assert tune(machine, "--clear", gpus=[]) == f"Removed {stored}\n"
    assert other.exists()
    assert machine.start().choices(None, N, K, BATCHES) == before
    # A process that has started keeps to its choices, and so to its bits.
    assert process.explain(process.prepare(N, K, dependent_launch=True), BATCHES[-1]) == choice


def test_the_builder_merges_the_file_into_measured_records(machine, one_run, tmp_path):
    _, fast, path = one_run
    assert main(["merge", str(path), "--database", str(tmp_path / "database")]) == 0
    pack = tmp_path / "merged.pack"
    pack.write_bytes(build_pack(tuning.catalog(BATCHES), read_database(tmp_path / "database")))
    choices = machine.start().choices(pack, N, K, BATCHES)
    assert [choice.origin for choice in choices] == ["measured"] * len(BATCHES)
    assert choices[-1].schedule == fast


def test_each_card_has_only_its_own_results(machine, stored):
    smaller = HOPPER._replace(processors=HOPPER.processors // 2)
    gpus = [ADA, HOPPER, HOPPER._replace(name="Another Hopper"), smaller, HOPPER]
    tune(machine, *LAYER[:-1], "--device", 0, gpus=gpus)
    process = machine.start(gpus=gpus)
    found = [
        [choice.origin == "measured" for choice in process.choices(None, N, K, BATCHES, device=gpu)]
        for gpu in range(len(gpus))
    ]
    assert found == [[True, False], [True, True], [False, False], [False, False], [True, True]]


def test_another_builds_results_are_reported_and_not_used(machine, stored):
    owner, checksum, _ = stored.name.rsplit(".", 2)
    stored.rename(stored.with_name(f"{owner}.{int(checksum, 16) ^ 1:08x}.jsonl"))
    found, warnings = origins(machine)
    assert found == ["modelled", "modelled"]
    assert warnings.count("was tuned with another build") == 1


def test_no_stale_or_damaged_line_counts(machine, stored):
    sound, other = tuning.read_lines(stored)
    faults = {
        "source": ["0" * 16, None, []],
        "compiler": ["11.0"],
        "gpu": [ADA.name],
        "processors": [1],
        "version": [2],
        "architecture": ["sm_80", {}],
        "schedule": ["gone", []],
        "format": ["int9"],
        "routine": [None, {"format": FORMAT.name, "dtype": None}],
        "m": [0, 64.0, "64", 2**70],
        "split": [0, True, 2**70],
        "microseconds": [0, "fast", float("nan")],
    }
    lines = [json.dumps(other | {key: value}) for key in faults for value in faults[key]]
    lines += ["[]", "7", "null", "[" * 10_000, json.dumps(other)[:-9]]
    text = "\r\n".join([json.dumps(sound), *lines])
    stored.write_bytes(b"\xef\xbb\xbf" + text.encode() + b"\xff\0")
    found, warnings = origins(machine)
    assert found == ["measured", "modelled"]
    assert f"lines of other kernels or GPUs ({len(lines)}): run `precast tune`" in warnings
    assert "1 problems to tune" in tune(machine, *LAYER)
    assert origins(machine) == (["measured", "measured"], "")


def test_a_pipe_in_the_files_place_does_not_stop_a_load(machine, stored):
    stored.unlink()
    os.mkfifo(stored)
    found, warnings = origins(machine)
    assert found == ["modelled", "modelled"] and "is not a file of results" in warnings


def test_no_winner_changes_the_bits_of_a_batch_invariant_weight(machine, stored):
    def sums_in(process):
        weight = process.prepare(N, K, batch_invariant=True)
        choices = (process.explain(weight, m) for m in range(1, 200))
        return {(arithmetic(FORMAT, Schedule.parse(c.schedule)), c.split) for c in choices}

    line, _ = tuning.read_lines(stored)
    stored.unlink()
    untuned = machine.start()
    (expected,) = sums_in(untuned)
    sources = {schedule.name: tuning.record(schedule).source for schedule in tuning.SCHEDULES}
    winners = [
        line | {"m": m, "schedule": name, "split": split, "source": sources[name]}
        for m, (name, split, _) in enumerate(untuned.estimates(N, K, 1), 1)
    ]
    stored.write_text("\n".join(map(json.dumps, winners)))
    process = machine.start()
    plain = process.choices(None, N, K, range(1, len(winners) + 1))
    assert [(c.schedule, c.split) for c in plain] == [(w["schedule"], w["split"]) for w in winners]
    assert sums_in(process) == {expected}


@pytest.mark.parametrize(
    ("fault", "message"), [("wrong", "outputs are wrong"), ("crash", "it crashed with status -6")]
)
def test_a_kernel_that_fails_wins_nowhere(machine, one_run, stored, fault, message):
    bad = kernel_of(fast := one_run[1])
    output = tune(machine, *LAYER, "--again", status=1, fast=bad, **{fault: bad})
    assert output.count(f"{fast} FAILED on {FORMAT.name}") == 1 and message in output
    lines = tuning.read_lines(stored)
    assert [line["schedule"] for line in lines if "error" in line] == [fast]
    choices = machine.start().choices(None, N, K, BATCHES)
    assert all(choice.origin == "measured" and choice.schedule != fast for choice in choices)


def test_a_lack_of_memory_counts_against_no_kernel(machine):
    usual = schedules_in_use(machine)
    result = machine.precast("tune", *map(str, LAYER), fail="cuGraphInstantiateWithFlags:2")
    assert result.returncode != 0 and "ran out of memory" in result.stderr
    assert "FAILED" not in result.stdout + machine.precast("info").stdout
    assert schedules_in_use(machine) == usual


def schedules_in_use(machine, **settings):
    """At many sizes, of which hardly any is tuned, and with batch invariance too."""
    process, sizes = machine.start(**settings), [*range(1, 600, 7), 4096]
    weights = [
        process.prepare(n, k, batch_invariant=is_invariant)
        for n, k in ((N, K), (3 * N, K // 2))
        for is_invariant in (False, True)
    ]
    return {process.explain(weight, m).schedule for weight in weights for m in sizes}


def test_no_size_chooses_a_failed_kernel_until_that_is_cleared(machine, one_run):
    bad = one_run[0][0].schedule  # the model's own choice
    usual = schedules_in_use(machine)
    assert bad in usual
    assert "FAILED on Fake Hopper (1)" in tune(machine, *LAYER[:-1], status=1, wrong=kernel_of(bad))
    assert bad not in schedules_in_use(machine)
    assert schedules_in_use(machine, gpus=[HOPPER._replace(name="Another Hopper")]) == usual
    assert f"FAILED, and not used: {FORMAT.name} {bad}: 1 of" in machine.precast("info").stdout
    checked = machine.precast("check", "--format", FORMAT.name, log="", wrong=kernel_of(bad))
    assert checked.returncode == 1 and bad in checked.stdout

    # It stays out of use after an upgrade that keeps its source, and after tuning again.
    (path,) = folder_of(machine).glob("*.jsonl")
    owner, checksum, _ = path.name.rsplit(".", 2)
    earlier = path.rename(path.with_name(f"{owner}.{int(checksum, 16) ^ 1:08x}.jsonl"))
    assert bad not in schedules_in_use(machine)
    assert "FAILED on Fake Hopper (1)" in tune(machine, *LAYER[:-1], "--again", fast=kernel_of(bad))
    earlier.unlink()
    assert bad not in schedules_in_use(machine)

    assert "kernels that had FAILED (1) may run again" in tune(machine, "--clear")
    assert schedules_in_use(machine) == usual


def test_a_format_whose_kernels_have_all_failed_is_refused(machine):
    other = "uint4_g32_float16"
    output = tune(machine, *LAYER[:-1], "--format", FORMAT.name, other, status=1, wrong="_int4_")
    refusal = "every kernel for this weight has failed in `precast tune` on Fake Hopper"
    assert f"{FORMAT.name} {N} x {K}: {refusal}" in output
    process = machine.start()
    with pytest.raises(precast.UnsupportedError, match=f"{refusal}.*`precast tune --clear`"):
        process.prepare(2 * N, K)
    assert process.explain(process.prepare(N, K, other), 1).origin == "measured"


def test_a_model_has_its_fused_and_unfused_layers_tuned_once(machine):
    (machine.folder / "config.json").write_text(json.dumps(MODEL))
    output = tune(machine, machine.folder, "--tp", "1,2", "--m", 1)
    assert "left out, since there are no kernels for dense" in output  # the head
    whole = [(512, 256), (256, 256), (1280, 256), (256, 640), (128, 256), (640, 256)]
    halves = [(256, 128), (256, 320), (64, 256), (320, 256)]
    process = machine.start()
    for shape in whole + halves:
        assert process.explain(process.prepare(*shape), 1).origin == "measured"
    machine.calls()
    again = machine.precast("tune", machine.folder, "--m", 1)
    assert "tuned already" in again.stdout and machine.launches() == []


def test_few_candidates_run_and_each_is_checked_before_it_is_timed(machine):
    assert machine.precast("tune", *map(str, LAYER[:-1])).returncode == 0
    checked, timed, is_capturing = set(), set(), False
    for call in machine.calls():
        if "Capture" in call["call"]:
            is_capturing = "Begin" in call["call"]
        elif call.get("kernel", "").startswith("matmul"):
            candidate = call["kernel"], *call["cluster"]
            assert candidate in checked or not is_capturing
            (timed if is_capturing else checked).add(candidate)
    assert checked == timed and 1 < len(timed) <= MOST_RIVALS


def test_an_interrupted_run_keeps_its_work_and_resumes(machine):
    layers = (*LAYER[:-1], "--format", FORMAT.name, "uint4_g32_float16")
    child = start_tuning(machine, *layers, stderr=subprocess.PIPE, hang="matmul_uint4_g32")
    assert child.stdout.readline() == f"2 problems to tune on {HOPPER.name}\n"
    assert child.stdout.readline().startswith("[1/2] ")
    child.send_signal(signal.SIGINT)
    output, errors = child.communicate()
    assert (child.returncode, errors) == (130, "") and "carries on from here" in output
    assert "1 problems to tune" in tune(machine, *layers)


def test_runs_take_turns_and_keep_each_others_results(machine, stored):
    with (folder_of(machine) / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        children = [start_tuning(machine, *LAYER[:-2], m) for m in (8, 16)]
        for child in children:
            assert child.stdout.readline().startswith("Waiting for another `precast tune`")
    assert [child.wait() for child in children] == [0, 0]
    assert sorted(line["m"] for line in tuning.read_lines(stored)) == [1, 8, 16, 64]


def test_a_terminal_gets_a_bar(machine):
    ours, theirs = pty.openpty()
    assert start_tuning(machine, *LAYER, stderr=theirs).wait() == 0
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        shown = terminal.read(4096).decode()
    assert f"Tuning [{'#' * 15:<30}] 1/2" in shown and shown.endswith("\r\x1b[K")


def test_a_home_that_cannot_be_written_is_refused_before_any_timing(machine, monkeypatch):
    (machine.folder / ".local").touch()
    result = machine.precast("tune", *LAYER)
    assert result.returncode == 1 and "set PRECAST_TUNING_DIR" in result.stderr
    assert machine.launches() == []
    assert origins(machine) == (["modelled", "modelled"], "")
    usual, elsewhere = machine.environment, {"PRECAST_TUNING_DIR": "elsewhere"}
    monkeypatch.setattr(machine, "environment", lambda **settings: usual(**settings) | elsewhere)
    tune(machine, *LAYER)
    assert origins(machine) == (["measured", "measured"], "")


@pytest.fixture
def stacks(machine, experts_pack, tmp_path):
    """A layer's weights. The machine has a pack for them, and `tmp_path` their model's config."""
    (packs := tmp_path / "site" / PACK_FOLDER).mkdir(parents=True)
    shutil.copy(experts_pack, packs)
    machine.imports.append(packs.parent)
    mixture = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(MODEL | mixture | {"intermediate_size": 128}))
    return [precast.quantize(np.ones(shape), "int4") for shape in ((4, 256, 256), (4, 256, 128))]


def test_no_variant_of_experts_shares_a_product_with_one_that_failed(machine, stacks, tmp_path):
    def variants_in_use():
        process = machine.start()
        experts = process.prepare_experts(*stacks)
        return {process.explain(experts, 2**power, 3).schedule for power in range(13)}

    bad = "mma_m8_n32x2_slices4"
    assert any(bad in name for name in variants_in_use())
    output = tune(machine, tmp_path, "--m", 1, status=1, crash=f"experts_{FORMAT.name}_{bad}")
    assert output.count("FAILED on int4") == 1  # though a sorted and a direct variant have it
    assert not any(bad in name for name in variants_in_use())

    tune(machine, tmp_path, "--m", 1, "--again", status=1, crash=f"experts_{FORMAT.name}_wgmma")
    with pytest.raises(precast.UnsupportedError, match=r"every kernel for moe.* has failed in"):
        variants_in_use()


def test_the_experts_of_an_installed_pack_are_tuned(machine, stacks, tmp_path):
    assert "2 of 4 experts of 128 x 256" in tune(machine, tmp_path, "--m", 48)
    (path,) = folder_of(machine).glob("*.experts.*.jsonl")
    (line,) = tuning.read_lines(path)

    process = machine.start()
    experts = process.prepare_experts(*stacks)
    choice = process.explain(experts, 48, 2)
    assert (choice.origin, choice.schedule, choice.tuned_m) == ("measured", line["variant"], 48)
    assert process.explain(experts, 48, 3).origin == "modelled"
    invariant = process.prepare_experts(*stacks, batch_invariant=True)
    assert process.explain(invariant, 48, 2).origin == "modelled"

    assert main(["merge", str(path), "--database", str(tmp_path / "database")]) == 0
    (record,) = read_database(tmp_path / "database")
    (request,) = load_catalog(EXPERTS_CATALOG).requests
    assert json.loads(record.attributes).items() >= request.attributes.items()
    assert json.loads(record.case) == request.cases[0].to_json() | {"tokens": 48}


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ("", {}, "give a model, or --shape and --format"),
        ("absent/folder/", {}, "does not exist"),
        (". --clear", {}, "--clear forgets every model"),
        ("--clear --device 0", {}, "--clear forgets every model"),
        (". --device cpu", {}, "run `precast-build tune --device cpu`"),
        (".", {}, "has no config.json"),
        ("--shape 1 1 --format int3", {}, "there is no format 'int3'"),
        (f"--shape 1 9999999 --format {FORMAT.name}", {}, "the most that is tuned is 1048576"),
        (f"--shape 1 1 --format {FORMAT.name}", {"gpus": []}, "no GPU is visible"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(machine, arguments, settings, message):
    (line,) = tune(machine, *arguments.split(), status=1, **settings).splitlines()
    assert line.startswith("precast: ") and message in line
    assert not folder_of(machine).exists()


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_a_timeout_that_would_fail_every_kernel_is_refused(seconds, capsys):
    with pytest.raises(SystemExit):
        _cli.main(["tune", *map(str, LAYER), f"--timeout={seconds}"])
    assert "is not a number of seconds above 0" in capsys.readouterr().err
