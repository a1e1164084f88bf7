"""`--scheduler`, on a real scheduler and workers. A launch takes 11 us, or 6 if it is FAST."""

import re
import shutil
import sys
from dataclasses import replace

import pytest

from precast_build.commands.cli import main
from precast_build.commands.cluster import tuning as cluster_tuning
from precast_build.core.database import read_database
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog, render_catalog
from precast_build.packing.pack import serialize
from support import EXPERTS_CATALOG, ROOT, own_kernels, tuning
from support.cluster import Cluster, kill, wait_until
from support.machine import ADA, HOPPER, PATIENCE, Gpu
from support.planning import lineups_of
from support.tuning import SCHEDULES, read_lines, record

SHAPES = [(tuning.N, 128), (2 * tuning.N, 128)]  # too short a K to split
CATALOG = tuning.catalog(m=(1, 64), shapes=SHAPES)
BAD, FAST = SCHEDULES[0], SCHEDULES[-1]
IS_FAST = {"fast": f"{FAST.name}_kernel"}
IMPATIENT = "from precast_build.commands.cluster import crew; crew.PATIENCE_SECONDS = 1"
CHAIN = """
[[operator]]
kind = "chain"
dtype = "float16"
inputs = ["float16[a,b]"]
steps = ["neg v0"]
cases = [{a = 8, b = 64}]
search = "first"
"""


def winners(*gpus):
    return sorted(
        record(FAST, device=gpu.name, n=n, k=k, m=m, microseconds=6)
        for gpu in gpus
        for n, k in SHAPES
        for m in (1, 64)
    )


@pytest.fixture
def cluster(fake_driver, tmp_path):
    with Cluster(tmp_path, fake_driver) as cluster:
        yield cluster


@pytest.fixture
def catalog(tmp_path):
    (path := tmp_path / "catalog.toml").write_text(render_catalog(CATALOG))
    return path


@pytest.fixture
def tune(cluster, catalog, tmp_path):
    """Starts a run that has nothing to compile."""
    build_pack(CATALOG, [])
    cache = tuning.scratch_cache(tmp_path / "cache")
    arguments = ("tune", catalog, "--top=1000", f"--database={tmp_path}/database")
    return lambda **options: cluster.client(*arguments, cache=cache, **options)


def kept(tmp_path):
    return [r for path in tmp_path.glob("cache/tuning/cluster/*.jsonl") for r in read_lines(path)]


def succeeds(process, cluster):
    assert process.wait(PATIENCE) == 0, cluster.log("client")


@pytest.mark.parametrize("fault", ["wrong", pytest.param("crash", marks=pytest.mark.slow)])
def test_only_workers_with_a_gpu_measure_and_a_bad_candidate_loses_only_itself(
    cluster, tune, tmp_path, fault
):
    cluster.worker("cpu")
    cluster.worker("gpu", gpus=[HOPPER], **{fault: f"{BAD.name}_kernel"}, **IS_FAST)
    cluster.wait_for("cpu", "gpu")
    succeeds(tune(), cluster)
    assert read_database(tmp_path / "database") == winners(HOPPER)
    assert cluster.log("client").count("will not measure: it has no GPU") == 1
    assert f"4 winners of {4 * len(SCHEDULES) - 4} timed (4 rejected)" in cluster.log("client")
    assert not kept(tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("experts_pack")  # whose kernels are then in the cache
def test_each_layer_of_experts_is_a_part(cluster, tmp_path):
    text = EXPERTS_CATALOG.read_text()
    table = text[text.index("[[operator]]") :]
    (catalog := tmp_path / "experts.toml").write_text(text + table.replace("= 128", "= 64"))
    cluster.worker("gpu", gpus=[HOPPER])
    cluster.wait_for("gpu")
    cache, database = tuning.scratch_cache(tmp_path / "cache"), tmp_path / "database"
    succeeds(cluster.client("tune", catalog, f"--database={database}", cache=cache), cluster)
    assert "2 parts to measure" in cluster.log("client")
    assert [record.operator for record in read_database(database)] == ["moe"] * 4


@pytest.mark.parametrize("address", ["", "inproc://x:1", "tcp://127.0.0.1"])
def test_a_bad_address_never_reaches_dask(address, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["tune", "--scheduler", address]) == 1
    assert "is not a scheduler's address" in capsys.readouterr().err


def test_without_dask_the_error_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "dask", None)
    assert main(["tune", "--scheduler", "tcp://127.0.0.1:1"]) == 1
    assert "its `cluster` extra" in capsys.readouterr().err


def test_a_weight_without_candidates_is_no_part(tmp_path):
    """It would have no file of results to merge."""
    problems = [{"format": "a", "n": n, "k": 1, "candidates": [{}] * n} for n in (0, 1)]
    pack = serialize({"problems": problems, "routine_problems": []}, rows=[])
    assert [part.name for part in cluster_tuning._parts(pack, "", tmp_path)] == ["a at N=1 K=1"]


@pytest.mark.slow
def test_a_scheduler_without_the_builder_is_named(fake_driver, catalog, tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    (hidden / "precast_build.py").touch()
    with Cluster(tmp_path, fake_driver, hidden) as cluster:
        assert cluster.client("tune", catalog, cache=tmp_path / "cold").wait(PATIENCE) == 1
    assert f"the scheduler at {cluster.address} cannot import" in cluster.log("client")


@pytest.mark.slow
def test_broken_workers_are_named_without_a_traceback(cluster, catalog, tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    (hidden / "precast_build.py").touch()
    broken = shutil.copytree(ROOT / "generator", tmp_path / "broken")
    (broken / "tvm.py").write_text("raise RuntimeError('no library')")
    cluster.worker("bare", generator=hidden)
    cluster.worker("tvm", generator=broken)
    cluster.wait_for("bare", "tvm")
    run = cluster.client("build", catalog, "-o", tmp_path / "pack", cache=tmp_path / "cold")
    assert run.wait(PATIENCE) == 1
    log = cluster.log("client")
    assert re.search("will not compile: .*ModuleNotFoundError", log)
    assert log.endswith(": RuntimeError: no library\n") and "Traceback" not in log


@pytest.mark.slow
def test_a_cluster_builds_the_same_pack_and_other_versions_stay_out(cluster, catalog, tmp_path):
    operator = replace(CATALOG.tables[0], search="minimal")
    catalog.write_text(render_catalog(replace(CATALOG, tables=(operator,))) + CHAIN)
    edited = shutil.copytree(ROOT / "generator", tmp_path / "edited")
    with (edited / "precast_build" / "targets/cuda/prelude.cuh").open("a") as prelude:
        prelude.write("// edited\n")
    (nvcc := tmp_path / "nvcc").write_text("#!/bin/sh\necho V99.0.0\n")
    nvcc.chmod(0o755)
    cluster.worker("same")
    cluster.worker("builder", generator=edited)
    cluster.worker("compiler", {"PRECAST_NVCC": str(nvcc)})
    cluster.wait_for("same", "builder", "compiler")
    arguments = ("build", catalog, f"--database={tmp_path}", "-o", tmp_path / "pack")
    succeeds(cluster.client(*arguments, cache=tmp_path / "cold"), cluster)
    assert "will not compile: its precast-build is " in cluster.log("client")
    assert "will not compile: its nvcc is 99.0.0" in cluster.log("client")
    assert not list(tmp_path.glob("*/cache"))  # the workers'
    assert (tmp_path / "pack").read_bytes() == build_pack(load_catalog(catalog), [])
    succeeds(cluster.client(*arguments, cache=tmp_path / "cold"), cluster)
    assert " after " not in cluster.log("client")  # all came back to the client's cache


@pytest.mark.slow
def test_each_model_measures_everything_with_one_job_to_a_card(cluster, tune, tmp_path):
    other = HOPPER._replace(name="Another")
    for name in "abc":  # they see the same two cards
        cluster.worker(name, gpus=[HOPPER, other], log=tmp_path / f"{name}.calls", **IS_FAST)
    cluster.worker("old", gpus=[Gpu("T4", 75, 40, 65536)], host="old")
    cluster.wait_for(*"abc", "old")
    succeeds(tune(), cluster)
    assert read_database(tmp_path / "database") == winners(HOPPER, other)
    assert "Precast has no kernels for T4" in cluster.log("client")
    used = ["cuLaunchKernelEx" in path.read_text() for path in tmp_path.glob("*.calls")]
    assert sorted(used) == [False, True, True]


@pytest.mark.slow
def test_a_gpu_of_two_architectures_measures_both(cluster, tune, catalog, tmp_path):
    catalog.write_text(render_catalog(tuning.FOR_ADA))
    cluster.worker("ada", gpus=[ADA])
    cluster.wait_for("ada")
    succeeds(tune(), cluster)
    assert [r.architecture for r in read_database(tmp_path / "database")] == ["sm_80", "sm_89"]


@pytest.mark.slow
@pytest.mark.parametrize("replaced", [True, False], ids=["replaced", "resumed"])
def test_a_killed_worker_loses_no_finished_result(cluster, tune, tmp_path, replaced):
    # It times M = 1 at 6 us, and then sticks at M = 64. Its successor is slower.
    doomed = cluster.worker("doomed", gpus=[HOPPER], hang=f"{BAD.name}_kernel", **IS_FAST)
    cluster.wait_for("doomed")
    run = tune(setup="pass" if replaced else IMPATIENT)
    wait_until(lambda: any(result.get("microseconds") == 6 for result in kept(tmp_path)))
    kill(doomed)
    early = {(r["n"], r["m"]) for r in kept(tmp_path) if r.get("microseconds") == 6}
    if not replaced:
        assert run.wait(PATIENCE) == 1
        assert f"no worker of the cluster can measure on {HOPPER.name}" in cluster.log("client")
    cluster.worker("next", gpus=[HOPPER])
    cluster.wait_for("next")
    succeeds(run if replaced else tune(), cluster)
    database = read_database(tmp_path / "database")
    assert len(early) < len(database) == 4
    fast = [tuning.fields_of(record) for record in database if record.microseconds == 6]
    assert {(fields["n"], fields["m"]) for fields in fast} == early


@pytest.mark.slow
def test_routines_are_measured_too_by_workers_started_as_in_the_docs(
    cluster, tune, catalog, tmp_path
):
    catalog.write_text(catalog.read_text() + CHAIN)
    cluster.worker("host", gpus=[HOPPER], count=2, **IS_FAST)
    cluster.wait_for("host")
    succeeds(tune(), cluster)
    assert read_database(tmp_path / "database") == winners(HOPPER)
    assert "3 parts to measure" in cluster.log("client")
    assert "(1 rejected)" in cluster.log("client")  # since the fake driver negates nothing


@pytest.mark.slow
def test_a_failing_card_leaves_its_parts_to_another(cluster, tune, tmp_path):
    cluster.worker("full", gpus=[HOPPER], host="full", fail="cuMemAlloc_v2:2")
    cluster.wait_for("full")
    assert tune().wait(PATIENCE) == 1
    assert "2 of 2 parts were not measured" in cluster.log("client")
    assert "free some GPU memory" in cluster.log("client")
    cluster.worker("sound", gpus=[HOPPER], **IS_FAST)
    cluster.wait_for("sound")
    succeeds(tune(), cluster)
    assert read_database(tmp_path / "database") == winners(HOPPER)


@pytest.mark.slow
def test_nothing_waits_for_ever(cluster, tune, tmp_path):
    assert tune(setup=IMPATIENT).wait(PATIENCE) == 1
    assert "no worker of the cluster can measure" in cluster.log("client")
    cluster.worker("cpu")
    cluster.wait_for("cpu")
    assert tune().wait(PATIENCE) == 1
    assert "no worker of the cluster can measure" in cluster.log("client")
    cluster.worker("gpu", gpus=[HOPPER], hang="matmul", log=(calls := tmp_path / "calls"))
    cluster.wait_for("gpu")
    run = tune()
    wait_until(lambda: calls.exists() and "cuLaunchKernelEx" in calls.read_text())
    kill(cluster.scheduler)
    assert run.wait(PATIENCE) == 1
    assert "precast-build: the scheduler was lost" in cluster.log("client")
    assert not (tmp_path / "database").exists()


@pytest.mark.slow
def test_a_users_files_travel_to_the_workers(cluster, tmp_path, monkeypatch):
    """The catalog's paths lead nowhere from a worker's own folder."""
    cluster.worker("cpu")
    cluster.wait_for("cpu")
    own_kernels.write_project(project := tmp_path / "client")
    succeeds(cluster.client("build", "catalog.toml", "-o", "a.pack", cache=tmp_path / "a"), cluster)
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tmp_path / "b"))
    assert (project / "a.pack").read_bytes() == build_pack(
        load_catalog(project / "catalog.toml"), []
    )

    own_kernels.write_project(project, ("parts/times.cuh", "a * b", "a * c"))
    run = cluster.client("build", "catalog.toml", "-o", "a.pack", cache=tmp_path / "a")
    assert run.wait(PATIENCE) == 1
    assert re.search(r':\d+: parts/times.cuh:2: identifier "c" is undefined', cluster.log("client"))


@pytest.mark.slow
def test_a_cluster_tunes_a_users_kernel(cluster, tmp_path):
    """Its right result is to leave y as it was, which is what the fake driver does."""
    cluster.worker("gpu", gpus=[HOPPER])
    cluster.wait_for("gpu")
    edits = [
        ("catalog.toml", '"output"', '"updated"'),
        ("reference.py", "(x, factor):\n    return x * factor", "(y):\n    return y"),
    ]
    own_kernels.write_project(project := tmp_path / "client", *edits)
    run = cluster.client("tune", "catalog.toml", "--database=tuning", cache=tmp_path / "cache")
    succeeds(run, cluster)
    assert "2 winners of 4 timed (0 rejected)" in cluster.log("client")
    (lineup,) = lineups_of(
        load_catalog(project / "catalog.toml"), read_database(project / "tuning")
    )
    assert [len(winners) for winners in lineup.winners.values()] == [1, 1]


@pytest.mark.slow
def test_a_mistake_in_a_users_reference_reaches_the_client(cluster, tmp_path):
    cluster.worker("gpu", gpus=[HOPPER])
    cluster.wait_for("gpu")
    own_kernels.write_project(tmp_path / "client", ("reference.py", "x * factor", "x * factr"))
    run = cluster.client("tune", "catalog.toml", "--database=tuning", cache=tmp_path / "cache")
    assert run.wait(PATIENCE) == 1
    assert "reference.py:2: for scale dtype=float32 at n=1000, scale" in cluster.log("client")
    assert not (tmp_path / "client" / "tuning").exists()
