"""From routines to their variants, a pack and the database."""

from collections import Counter
from dataclasses import replace

import pytest

from precast_build.commands.cli import main
from precast_build.core.compiler import compile_all
from precast_build.core.database import read_database
from precast_build.core.errors import BuildError
from precast_build.core.record import as_line
from precast_build.operators.products.cutlass.tiles import FEW_FILTER_TILES, TILES
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import Catalog, render_catalog
from precast_build.spec.expression import evaluate
from precast_build.spec.pack_index import read_description, read_index
from precast_build.targets.cuda.architectures import ARCHITECTURES, SMALLEST_SHARED_MEMORY
from support import tuning
from support.planning import lineups_of, offer_toys, read_routine, schedules_of
from support.tuning import routine_record as winner

HOPPER = ARCHITECTURES["sm_90a"]
DEEP = {"m": 49, "n": 512, "k": 2048}


def linear(cases=DEEP, **options):
    table = {"dtype": "float16", "sources": "cutlass", "cases": cases} | options
    return read_routine("linear", table, "operator")


def candidates(routine, architecture=HOPPER, top=1000):
    (case,) = routine.cases
    return routine.search(architecture, failures={}).candidates(case, top)


def shipped(routine, records=()):
    return lineups_of(Catalog((HOPPER,), (routine,)), records)


def with_matmul(*routines):
    return replace(tuning.catalog(), tables=(*tuning.catalog().tables, *routines))


@pytest.fixture
def toys(monkeypatch):
    return lambda *names: offer_toys(monkeypatch, *names)


def test_top_bounds_each_source():
    found = candidates(linear(sources=["template", "cutlass"]), top=3)
    assert Counter(variant.source for variant in found) == {"template": 3, "cutlass": 3}


def test_first_takes_only_the_cheapest():
    variables = linear().cases[0].variables() | {"processors": HOPPER.processors}
    cheapest = min(candidates(linear()), key=lambda variant: evaluate(variant.cost, variables))
    assert candidates(linear(search="first")) == [cheapest]


@pytest.mark.parametrize(
    ("options", "loads"),
    [({}, {4}), ({"alignments": "all"}, {4, 2, 1}), ({"dtype": "float32"}, {1})],
)
def test_alignments(options, loads):
    found = candidates(linear(DEEP | {"k": 2044}, split_k=2, **options))
    assert {v.programs[0].alignment for v in found if v.constants == (("split", 2),)} == loads


@pytest.mark.parametrize(
    ("name", "endings"),
    [("sm_90a", {"cluster2", "split2", "split16"}), ("sm_80", {"split2", "split16"})],
)
def test_splits_and_shared_memory_follow_the_architecture(name, endings):
    found = candidates(linear(split_k=[2, 16, 64], cases=DEEP | {"k": 1024}), ARCHITECTURES[name])
    assert {v.name.rpartition("_")[2] for v in found} - {"store8", "store1"} == endings
    largest = max(variant.programs[0].emit().launches[0].shared_bytes for variant in found)
    assert (largest <= SMALLEST_SHARED_MEMORY) == (name == "sm_80")


def test_a_wheel_has_each_gpus_winner_and_fits_any_size():
    routine = linear()
    best, old, new, foreign = (variant.name for variant in candidates(routine, top=4))
    (modelled,) = shipped(routine)
    general = modelled.search.general(routine.cases[0], chosen=[])
    assert modelled.variants.keys() - {variant.name for variant in general} == {best}
    records = [
        winner(routine, old, compiler="1.0"),
        winner(routine, new),
        winner(routine, foreign, device="B"),
        winner(routine, "of_another_release", device="C"),
        winner(routine, best, device="D", architecture="sm_80"),
    ]
    (lineup,) = shipped(routine, records)
    assert [item.record for item in lineup.winners[routine.cases[0]]] == records[1:3]
    variants = lineup.sorted_variants()
    assert len(variants) == 4
    assert sum(not evaluate(v.unfit, {"m": 1, "n": 3, "k": 5}) for v in variants) == 1


def test_a_winning_template_brings_only_its_own_schedule():
    routine = linear(sources=["template", "cutlass"])
    *_, template = (variant for variant in candidates(routine) if variant.source == "template")
    _, family = shipped(routine, [winner(routine, template.name)])
    assert family.request.format.name == "dense_channel_float16"
    assert schedules_of(family) == {template.matmul.variant.schedule}


def test_a_case_that_no_source_serves():
    with pytest.raises(BuildError, match=r'sources \["template"\] has a kernel for .*"float32"'):
        candidates(linear(sources="template", dtype="float32"))


def test_a_failing_variant_gives_way_to_the_next(toys, capfd):
    toys("unemittable", "broken", "sound")
    pack = build_pack(Catalog((HOPPER,), (linear(),)), [])
    (variant,) = read_index(pack).operators[0].variants
    assert (variant.name, variant.scratch) == ("sound", "m 8 * 3 *")
    (step,) = variant.steps
    assert (step.kernel, step.dependent) == (0, "0")
    assert dict(step.values) == {"y": "y", "scratch": "scratch", "m": "m", "split": "3"}
    report = capfd.readouterr().err
    assert "left out unemittable: no rule" in report and "left out broken: nvcc failed" in report
    assert all(line.startswith("precast-build: ") for line in report.splitlines())


def test_the_last_variant_of_a_case_fails_the_build(toys):
    toys("broken")
    with pytest.raises(BuildError, match=r'(?s)no kernel for .*"k": 2048.* be built: .*nonsense'):
        build_pack(Catalog((HOPPER,), (linear(),)), [])


def test_tuning_by_its_commands(toys, tmp_path):
    toys("modelled", "fastest", "wrong")
    routine = linear([DEEP, DEEP | {"m": 1}, DEEP | {"m": 2}])
    catalog, pack, results = (tmp_path / name for name in ("c.toml", "out.pack", "results.jsonl"))
    catalog.write_text(render_catalog(with_matmul(routine)))
    assert main(["candidates", str(catalog), "--only=routines", f"--output={pack}"]) == 0
    description = read_description(pack.read_bytes())
    assert (description["problems"], description["kernels"]) == ([], 1)
    (row,), (first, second, _) = (
        read_index(pack.read_bytes()).operators,
        description["routine_problems"],
    )
    assert first["candidates"] == ["modelled", "fastest", "wrong"]
    hashes = {variant.name: variant.source_hash for variant in row.variants}

    def line(problem, name, **changes):
        record = winner(routine, name, source=hashes[name])
        return tuning.line(
            record, routine=routine.identity.to_json(), case=problem["case"], **changes
        )

    lines = [line(first, "modelled", microseconds=6), line(first, "fastest")]
    lines += [line(first, "wrong", microseconds=1), line(first, "wrong", error="it hung")]
    lines += [line(second, "fastest", source="stale"), tuning.line(tuning.record())]
    results.write_text("".join(lines))
    database = f"--database={tmp_path}/database"
    assert main(["merge", str(results), database]) == 0
    stored = [
        winner(routine, "fastest", case=1, source="stale"),
        winner(routine, "fastest", source=hashes["fastest"]),
    ]
    text = (tmp_path / "database" / "a" / "routines.jsonl").read_text()
    assert text == "".join(map(as_line, stored))
    assert len(read_database(tmp_path / "database")) == 3

    assert main(["build", str(catalog), database, f"--output={pack}"]) == 0
    description = read_description(pack.read_bytes())
    assert description["choices"] == {"sm_90a": {"measured": 2, "inherited": 1, "modelled": 1}}
    row = read_index(pack.read_bytes()).operators[0]
    assert [(row.variants[item.variant].name, item.is_current) for item in row.records] == [
        ("fastest", True),
        ("fastest", False),
    ]


def test_the_licence_is_there_exactly_while_cutlass_is(toys, tmp_path):
    toys("sound")
    catalog, notices = tmp_path / "catalog.toml", tmp_path / "notices"
    for routines, count in (((linear(),), 1), ((), 0)):
        catalog.write_text(render_catalog(with_matmul(*routines)))
        assert main(["build", str(catalog), f"-o{tmp_path}/pack", f"--notices={notices}"]) == 0
        assert len(list(notices.glob("LICENSE.cutlass.txt"))) == count


def test_emit_shows_a_listed_program(tmp_path, capsys):
    (catalog := tmp_path / "c.toml").write_text(render_catalog(Catalog((HOPPER,), (linear(),))))
    assert main(["emit", "--list", str(catalog), f"--database={tmp_path}"]) == 0
    program = shipped(linear())[0].programs()[-1]
    assert program.name in capsys.readouterr().out.split()
    assert main(["emit", "--list", f"--catalog={catalog}", f"--database={tmp_path}"]) == 0
    assert program.name in capsys.readouterr().out.split()
    assert main(["emit", program.name, f"--catalog={catalog}"]) == 0
    assert program.emit().source in capsys.readouterr().out
    assert main(["emit", "cutlass_unknown", f"--catalog={catalog}"]) == 1
    assert "name its catalog with --catalog" in capsys.readouterr().err


def assert_all_compile(routine, architectures):
    targets = [
        (program, ARCHITECTURES[name])
        for name in architectures
        for variant in candidates(routine, ARCHITECTURES[name])
        for program in variant.programs
    ]
    assert targets and compile_all(targets).compiled.keys() == set(targets)


CONV = {"batch": 1, "height": 7, "width": 7, "channels": 64, "filters": 64, "kernel": 3}


def test_an_unaligned_split_convolution_compiles_without_clusters():
    table = {"dtype": "bfloat16", "sources": "cutlass", "search": "first", "split_k": 4}
    routine = read_routine("conv2d", table | {"cases": CONV | {"channels": 63}}, "operator")
    multiply, _ = candidates(routine, ARCHITECTURES["sm_80"])[0].programs
    assert multiply.alignment == 1
    assert_all_compile(routine, ["sm_80"])


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", TILES)
def test_every_tile_compiles_without_spilling(arithmetic):
    is_wide = arithmetic.endswith("16")
    types = {"dtype": arithmetic} if is_wide else {"dtype": "float32", "float32": arithmetic}
    routine = read_routine("conv2d", types | {"sources": "cutlass", "cases": CONV}, "operator")
    tiles = {variant.programs[0].tile for variant in candidates(routine)}
    assert tiles == {*TILES[arithmetic], *(FEW_FILTER_TILES * is_wide)}
    assert_all_compile(routine, ["sm_80", "sm_90a", "sm_120"])
