"""The tuner from end to end. On the fake driver a launch takes 10 + split us, or 5 if FAST."""

import subprocess
import sys

import pytest

from precast_build.catalog import render_catalog
from precast_build.cli import main
from precast_build.tune import steps
from precast_build.tune.database import read_database
from support import tuning
from support.machine import HOPPER, Gpu, driver_environment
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
    steps.write_candidates(CATALOG, ARCHITECTURE, EVERY, tmp_path / "candidates.pack")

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
        ([Gpu("T4", 75, 40, 65536)], "none of the catalog's architectures runs on T4 (sm_75)"),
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
