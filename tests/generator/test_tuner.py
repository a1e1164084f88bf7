"""The tuner from end to end. On the fake driver a launch takes 10 + split us, or 5 if FAST."""

import subprocess
import sys
from dataclasses import replace

import pytest

from precast_build.commands.cli import main
from precast_build.commands.tune import steps
from precast_build.core.database import read_database
from precast_build.core.errors import BuildError
from precast_build.packing.build import build_candidates, build_pack
from precast_build.packing.catalog import render_catalog
from precast_build.spec.pack_index import read_description
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support import tuning
from support.machine import ADA, HOPPER, Gpu, driver_environment
from support.tuning import ARCHITECTURE, SCHEDULES, read_lines, record

CATALOG = tuning.catalog(m=(1, 64), shapes=[(tuning.N, 128)])  # too short a K to split
EVERY = 1000
BAD, FAST = SCHEDULES[0], SCHEDULES[-1]


def winners(schedule, microseconds):
    return [record(schedule, k=128, m=m, microseconds=microseconds) for m in (1, 64)]


def outcomes(results):
    found = [
        (r["m"], r["schedule"], r.get("error") or r["microseconds"]) for r in read_lines(results)
    ]
    return sorted(found)


@pytest.fixture
def driver(fake_driver, monkeypatch, tmp_path):
    """Sets up the GPU that child processes see."""
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tuning.scratch_cache(tmp_path / "cache")))

    def configure(**settings):
        for name, value in driver_environment(fake_driver, **settings).items():
            monkeypatch.setenv(name, value)

    configure()
    return configure


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def measure(driver, tmp_path, results):
    (tmp_path / "candidates.pack").write_bytes(build_candidates(CATALOG, ARCHITECTURE, EVERY))

    def measure(*options):
        command = [sys.executable, "-m", "precast", "measure", tmp_path / "candidates.pack"]
        command += ["-o", results, *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    return measure


@pytest.fixture
def tune(driver, tmp_path):
    catalog = tmp_path / "catalog.toml"
    catalog.write_text(render_catalog(CATALOG))
    return lambda: main(["tune", str(catalog), f"--top={EVERY}", f"--database={tmp_path}/database"])


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("crash", "it crashed with status -6"),
        ("hang", "it hung"),
        ("wrong", "1 of {outputs} outputs are wrong"),
        ("unstable", "its results differ between repeats"),
    ],
)
def test_a_bad_candidate_loses_only_itself(driver, measure, results, tmp_path, fault, error):
    driver(**{fault: f"{BAD.name}_kernel"}, fast=f"{FAST.name}_kernel")
    assert measure("--timeout=4" if fault == "hang" else "--timeout=200").returncode == 0
    assert outcomes(results) == sorted(
        (m, s.name, {BAD: error.format(outputs=m * tuning.N), FAST: 6}.get(s, 11))
        for m in (1, 64)
        for s in SCHEDULES
    )
    steps.merge([results], tmp_path / "database")
    assert read_database(tmp_path / "database") == winners(FAST, 6)


def test_an_interrupted_run_measures_only_what_is_left(driver, measure, results):
    measure()
    whole, lines = outcomes(results), results.read_text().splitlines(keepends=True)
    kept = [(result["m"], result["schedule"]) for result in read_lines(results)[:2]]
    results.write_text(lines[0] + lines[1] + lines[2][:40])
    driver(fast="matmul")
    assert measure().stdout.startswith(f"{len(lines) - 2} candidates to measure")
    assert outcomes(results) == [(m, name, 11 if (m, name) in kept else 6) for m, name, _ in whole]
    assert measure().stdout == f"0 candidates to measure on {HOPPER.name}\n"
    driver(gpus=[HOPPER._replace(name="Another")])
    assert measure().stdout.startswith(f"{len(lines)} candidates to measure on Another")


def test_results_that_an_editor_saved_are_resumed(measure, results):
    measure()
    whole, lines = outcomes(results), results.read_text().splitlines()
    results.write_bytes(("\ufeff" + "\r\n\r\n".join(lines[:-1])).encode())
    assert measure().stdout.startswith("1 candidates to measure")
    results.write_text(results.read_text("utf-8-sig").replace("\n\n", "\n"))
    assert outcomes(results) == whole


def test_a_failure_between_candidates_blames_none_of_them(driver, measure, results):
    driver(fail="cuMemAlloc_v2:2")
    result = measure()
    assert result.returncode == 1
    assert "free some GPU memory): fix that, and run again to resume" in result.stderr
    assert results.read_text() == ""


@pytest.mark.parametrize("text", ["notes", "notes\n", "[1]\n", '{"prompt": "hello"}\n'])
def test_a_file_of_something_else_is_left_alone(measure, results, text):
    results.write_text(text)
    result = measure()
    assert result.stderr.endswith(
        "does not hold results of `precast measure`: choose another file\n"
    )
    assert (result.returncode, results.read_text()) == (1, text)


def test_tune_does_all_three_steps_and_measures_afresh_each_time(driver, tune, tmp_path):
    for schedule in (FAST, BAD):
        driver(fast=f"{schedule.name}_kernel")
        assert tune() == 0
        assert read_database(tmp_path / "database") == winners(schedule, 6)


@pytest.mark.slow
def test_a_build_uses_all_that_is_tuned_on_a_gpu_of_two_architectures(driver, tune, tmp_path):
    (tmp_path / "catalog.toml").write_text(render_catalog(tuning.FOR_ADA))
    driver(gpus=[ADA])
    assert tune() == 0
    database = read_database(tmp_path / "database")
    choices = read_description(build_pack(tuning.FOR_ADA, database))["choices"]
    assert [counts["measured"] for counts in choices.values()] == [1, 1]
    assert len(database) == 2


def test_a_gpu_tunes_only_the_architectures_that_it_would_run():
    def chosen(gpu, catalog):
        found = steps.architectures_for({"name": "X", "architecture": gpu}, catalog)
        return [item.name for item in found]

    every = replace(tuning.FOR_ADA, architectures=tuple(ARCHITECTURES.values()))
    assert (chosen("sm_86", every), chosen("sm_90", every)) == (["sm_80"], ["sm_90a"])
    assert chosen("sm_89", replace(every, tables=CATALOG.tables)) == ["sm_80"]
    only_fp8 = replace(every, tables=every.tables[1:])
    assert chosen("sm_89", only_fp8) == ["sm_89"]
    with pytest.raises(BuildError, match="none of the catalog's formats runs on X"):
        chosen("sm_80", only_fp8)


@pytest.mark.parametrize(
    ("operators", "architecture", "status", "message"),
    [
        (slice(2), "sm_89", 0, "run sm_80's kernels, so make candidates for that too"),
        (slice(1), "sm_89", 1, "has no kernels for sm_89: its GPUs run sm_80's kernels"),
        (slice(1, 2), "sm_80", 1, "has no kernels for sm_80: give another --architecture"),
    ],
)
def test_candidates_says_what_it_leaves_out(
    tmp_path, capsys, operators, architecture, status, message
):
    catalog = replace(tuning.FOR_ADA, tables=tuning.FOR_ADA.tables[operators])
    (path := tmp_path / "catalog.toml").write_text(render_catalog(catalog))
    options = [f"--architecture={architecture}", "--top=1", f"-o{tmp_path}/pack"]
    assert main(["candidates", str(path), *options]) == status
    assert message in capsys.readouterr().err


def test_tune_recovers_from_a_run_that_rejected_everything(driver, tune, tmp_path, capfd):
    driver(wrong="matmul")
    assert tune() == 1
    assert f"no timed candidate ({2 * len(SCHEDULES)} were rejected)" in capfd.readouterr().err
    driver(wrong="", fast=f"{FAST.name}_kernel")
    assert tune() == 0
    assert read_database(tmp_path / "database") == winners(FAST, 6)


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        ([], "tuning needs a GPU (starting CUDA failed"),
        ([Gpu("T4", 75, 40, 65536)], "Precast has no kernels for T4 (sm_75)"),
    ],
)
def test_tune_without_a_suitable_gpu(driver, tune, tmp_path, capfd, gpus, message):
    driver(gpus=gpus)
    assert tune() == 1
    assert capfd.readouterr().err.startswith(f"precast-build: {message}")
    assert not (tmp_path / "database").exists()


def test_results_of_an_older_source_are_not_resumed(measure, results):
    assert measure().returncode == 0
    stale = results.read_text().replace(read_lines(results)[0]["source"], "0" * 16)
    results.write_text(stale)
    assert "holds results of other kernel sources: choose another file" in measure().stderr
    assert results.read_text() == stale
