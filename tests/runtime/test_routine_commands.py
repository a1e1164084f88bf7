"""`precast measure`, `check` and `info` on routines."""

import json
import re
import sys
from pathlib import Path

import pytest

from precast import _cli
from support.machine import AMPERE, HOPPER, Machine
from support.routine_packs import LINEAR, TWICE, launch, record, routine, variant, write_pack
from support.tuning import read_lines

SIZES = (100, 200, 300)
LABEL = "chain float32[a] (add) -> float32"


def twice(name, kernel, **facts):
    return variant(name, launch(kernel, "a", "input0", "y"), **facts)


VARIANTS = [
    twice("faulty", "twice_a"),
    twice("faulty_too", "twice_a"),
    twice("right", "twice_b"),
    twice("wrong", "twice_c"),
    twice("quick", "twice_d", source="dlight"),
    twice("large", "large"),
]
BEHAVIOUR = {"fault": "twice_a", "wrong": "twice_c", "fast": "twice_d"}


def candidates(path, variants=VARIANTS, **facts):
    names = [item.name for item in variants]
    problems = [{"routine": 0, "case": {"a": size}, "candidates": names} for size in SIZES]
    return write_pack(
        path, routine(TWICE, *variants, **facts), problems=[], routine_problems=problems
    )


@pytest.fixture
def with_torch(fake_driver, tmp_path):
    """A machine whose workers keep their tensors on the CPU."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif {'routines', 'bench'} & {*sys.orig_argv}:\n    import support.cpu_bench\n"
    )
    machine = Machine(Path(sys.executable), fake_driver, tmp_path)
    machine.imports.append(tmp_path)
    return machine


def test_results_name_a_precision_that_is_not_the_default(with_torch, tmp_path):
    pack = candidates(tmp_path / "candidates.pack", [twice("right", "twice_b")], fast_math=True)
    done = with_torch.precast("measure", pack, "-o", tmp_path / "results.jsonl", "--timeout=200")
    assert done.returncode == 0, done.stderr
    lines = read_lines(tmp_path / "results.jsonl")
    assert [(line["float32"], line["fast_math"]) for line in lines] == [("ieee", True)] * len(SIZES)


def test_measure_times_the_right_and_restarts_once_for_a_faulty_kernel(with_torch, tmp_path):
    pack, results = candidates(tmp_path / "candidates.pack"), tmp_path / "results.jsonl"
    done = with_torch.precast("measure", pack, "-o", results, "--timeout=200", **BEHAVIOUR)
    assert done.returncode == 0, done.stderr
    assert sum(call.get("kernel") == "twice_a" for call in with_torch.calls()) == 1

    lines = read_lines(results)
    assert {(line["variant"], line["case"]["a"]) for line in lines} == {
        (item.name, size) for item in VARIANTS for size in SIZES
    }
    timed = [line for line in lines if "microseconds" in line]
    # The source whose kernel stopped the worker has gone last.
    assert [(line["variant"], line["microseconds"]) for line in timed] == [
        *[("quick", 6)] * 3,
        *[("right", 11)] * 3,
    ]
    assert timed[0] == {
        **{"version": 1, "gpu": HOPPER.name, "architecture": "sm_90a", "compiler": "13.0"},
        **{"processors": 132, "routine": TWICE, "case": {"a": 100}, "variant": "quick"},
        **{"source": "0" * 16, "microseconds": 6},
    }
    summary = done.stdout.partition("12 candidates failed, by kernel:\n")[2].splitlines()
    expected = {
        "faulty": r".*\(700\).*",
        "faulty_too": r"not run, since faulty stopped the worker at a=100 \(.*\)",
        "large": r"no kernel .* on Fake Hopper: large needs \d+ bytes of shared memory.*",
        "wrong": r"1 of 100 outputs are wrong, in \[99:100\]; the worst is off by 1: .*",
    }
    for line, (name, message) in zip(summary, expected.items(), strict=True):
        assert re.fullmatch(rf"  {re.escape(LABEL)} {name}: 3, the first at a=100: {message}", line)

    again = with_torch.precast("measure", pack, "-o", results)
    assert again.stdout == f"0 candidates to measure on {HOPPER.name}\n"
    candidates(pack, [twice("right", "twice_b", source_hash="1" * 16)])
    assert (
        "results of other kernel sources"
        in with_torch.precast("measure", pack, "-o", results).stderr
    )


@pytest.mark.slow  # it imports torch twice more
def test_check_names_each_bad_variant_and_goes_on(with_torch, tmp_path):
    pack = write_pack(tmp_path / "routines.pack", routine(TWICE, *VARIANTS[1:]))
    done = with_torch.precast("check", "--pack", pack, "--timeout=200", **BEHAVIOUR)
    assert re.fullmatch(
        rf"{re.escape(LABEL)}: 4 kernels FAILED\n  faulty_too, a=1096: .*\(700\).*\n"
        r"  wrong, a=1096 \(and 2 more cases\): 1 of 1096 outputs are wrong.*\n"
        r"Precast gives WRONG results on Fake Hopper.\n",
        done.stdout,
    ), done.stdout + done.stderr
    assert done.returncode == 1


def test_check_says_that_it_cannot_verify_a_later_step_and_goes_on(with_torch, tmp_path):
    known = routine(TWICE, twice("right", "twice_b"))
    later = known._replace(
        signature=known.signature._replace(name="later"),
        recorded_as=known.recorded_as.replace("add v0 v0", "cumsum v0"),
    )
    pack = write_pack(tmp_path / "routines.pack", later, known)
    done = with_torch.precast("check", "--pack", pack, "--timeout=200")
    assert done.stdout.splitlines() == [
        f"{LABEL}: 1 kernels ok",
        f"{LABEL.replace('add', 'cumsum')} was not checked: "
        "this release has no reference for cumsum: upgrade precast",
        "Precast works on Fake Hopper.",
    ], done.stderr


def test_bench_times_a_routines_choice(with_torch, tmp_path):
    cases, winner = [{"a": 100}, {"a": 9000}], record("quick", {"a": 100})
    variants = twice("right", "twice_b"), twice("quick", "twice_d", cost="2")
    row = routine(TWICE, *variants, cases=cases, records=[winner])
    pack = write_pack(tmp_path / "routines.pack", row)
    done = with_torch.precast("bench", "--operator=chain", "--pack", pack, **BEHAVIOUR)
    assert [" ".join(line.split()) for line in done.stdout.splitlines()] == [
        f"{LABEL}, from routines, on Fake Hopper",
        "a=100 6.00 us quick (measured)",
        "a=9000 11.00 us right (modelled)",
    ], done.stderr


def test_without_torch_the_commands_say_so(machine, tmp_path):
    pack = candidates(tmp_path / "candidates.pack")
    assert machine.precast("check", "--pack", pack).stdout.splitlines() == [
        "routines were not checked: torch is not installed",
        "Precast works on Fake Hopper.",
    ]
    done = machine.precast("measure", pack, "-o", tmp_path / "results.jsonl")
    assert (done.returncode, "torch, which is missing: install it" in done.stderr) == (1, True)


def test_candidates_for_another_gpu_are_refused_and_not_failed(machine, tmp_path):
    pack, results = candidates(tmp_path / "candidates.pack"), tmp_path / "results.jsonl"
    done = machine.precast("measure", pack, "-o", results, gpus=[AMPERE])
    assert "the candidates are for sm_90a, and Fake Ampere is sm_80" in done.stderr
    assert not results.exists()


def test_info_counts_each_routine_once(monkeypatch, capsys, tmp_path):
    routines = [routine(LINEAR), routine(LINEAR, capability=80), routine(TWICE)]
    routines.append(routine(LINEAR | {"dtype": "float32"}, float32="tf32", fast_math=True))
    path = write_pack(tmp_path / "routines.pack", *routines, choices={})
    monkeypatch.setattr(_cli, "built_in_pack", lambda: _cli.Pack(path))
    _cli.main(["info"])
    printed = capsys.readouterr().out
    assert "routines: 1 chain, 2 linear" in printed.splitlines()
    assert "where the caller allows it: 1 with fast_math, 1 with tf32" in printed
    _cli.main(["info", "--json"])
    assert json.loads(capsys.readouterr().out)["routines"] == {"chain": 1, "linear": 2}
