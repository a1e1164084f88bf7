"""No input takes the readers of packs, models and expressions out of bounds. Runs are seeded."""

import os
import subprocess
from pathlib import Path

import pytest

from precast_build.core.compiler import compile_all
from precast_build.packing import pack, planner
from precast_build.packing.families import Family
from support import ROOT, tuning
from support.model_graphs import classifier
from support.planning import lineups_of
from support.routine_packs import LINEAR, kernel_rows, launch, record, routine, template, variant
from support.tuning import SCHEDULES

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]


def built(name, tmp_path_factory):
    program, csrc = tmp_path_factory.mktemp("fuzzer") / name, ROOT / "csrc"
    command = [os.environ.get("CXX", "c++"), "-std=c++17", *SANITIZERS, "-o", program]
    command += ["-I", csrc / "runtime", "-I", csrc / "include"]
    subprocess.run([*command, Path(__file__).with_name(f"{name}.cc")], check=True)
    return program


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    return built("fuzz_pack", tmp_path_factory)


def assert_survives(command, rounds):
    result = subprocess.run([*command, str(rounds)], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    accepted, refused = map(int, result.stdout.split())
    assert min(accepted, refused) > rounds // 20, "the mutations no longer reach both outcomes"


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    """A real index with a row of every kind. Its cubins are cut, as the reader only sums them."""
    schedule = next(item for item in SCHEDULES if item.name.startswith("decode"))  # tensor maps
    winner = tuning.record(schedule)
    (lineup,) = lineups_of(tuning.catalog(), [winner])
    lineup.variants = {winner.variant: lineup.variants[winner.variant]}
    compiled = compile_all(planner.units_of([lineup])).compiled
    short = {unit: item._replace(image=item.image[:48]) for unit, item in compiled.items()}
    family = Family(lineup, lineup.request, planner.Built([lineup], short))
    rows = family.rows()
    encoded = family.encode({key: number for number, key in enumerate(rows)})
    folder = tmp_path_factory.mktemp("seeds")
    made_up = [row._replace(cubin=row.cubin[:48]) for row in kernel_rows()[:3]]
    step = launch("total", "m", "x", "y")
    variants = variant("own", step._replace(kernel=len(rows) + step.kernel)), template("lent", "")
    case = {"m": 1, "n": 2, "k": 3}
    linear = routine(LINEAR, *variants, cases=[case], records=[record("own", case)])
    (folder / "pack").write_bytes(
        pack.serialize({}, [*rows.values(), *made_up], [encoded], [linear])
    )
    launches = [row.launch for row in rows.values()]
    values = [argument.value for item in launches for argument in item.arguments]
    values += [size for item in launches for size in item.grid]
    (folder / "expressions").write_text("\n".join(v for v in values if isinstance(v, str)))
    return folder


@pytest.mark.parametrize(
    ("target", "seed", "rounds"),
    [
        ("pack", 0, 500),
        ("expressions", 0, 10_000),
        pytest.param("pack", 1, 30_000, marks=pytest.mark.slow),
        pytest.param("expressions", 1, 500_000, marks=pytest.mark.slow),
    ],
)
def test_mutated_inputs_are_read_or_refused(fuzzer, seeds, target, seed, rounds):
    assert_survives([fuzzer, target, seeds / target, str(seed)], rounds)


@pytest.mark.slow
def test_mutated_models_run_or_are_refused(model_pack, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "seed.precast"
    program = built("fuzz_model", tmp_path_factory)
    for seed, stages in enumerate([{}, {"cuts": ["doubled"], "devices": ["cpu", "cpu"]}]):
        classifier().write(path, model_pack, targets=["cpu"], **stages)
        assert_survives([program, path, str(seed)], 10_000)
