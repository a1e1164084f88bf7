"""The tuner on this processor, from a catalog to the kernel that a call takes."""

import json

import numpy as np
import pytest

import precast
from precast import _cli
from precast._bench.cpu import matmul as examiner
from precast._packs import cpu
from precast._packs.pack import Pack
from precast_build.commands import cli
from precast_build.core.database import read_database, read_rejected
from precast_build.operators.cpu import operator, signatures
from precast_build.operators.cpu.formats import formats_of
from precast_build.operators.cpu.matmul import CASES
from precast_build.operators.cpu.programs import ProductProgram
from precast_build.operators.cpu.schedules import schedules_for
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog, render_catalog
from precast_build.targets.cpu.architectures import INSTRUCTION_SETS
from support.cpu_functions import catalog_of_functions

SUPPORTED = cpu.supported_instruction_sets()
pytestmark = pytest.mark.skipif(not SUPPORTED, reason="no kernels run here")
TABLE = '[[operator]]\nkind = "cpu"\ntune_bits = [2]\ntune_activations = ["int8"]\n'


def catalog_in(folder, architecture="cpu", table=TABLE):
    path = folder / "catalog.toml"
    path.write_text(f'version = 1\narchitectures = ["{architecture}"]\n{table}')
    return path


def build(*words):
    return cli.main(list(map(str, words)))


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A folder with a catalog, its candidates and their results."""
    folder = tmp_path_factory.mktemp("tuning")
    catalog, pack = catalog_in(folder, SUPPORTED[-1]), folder / "candidates.pack"
    assert (
        build("candidates", catalog, "--architecture", SUPPORTED[-1], "--top", 2, "-o", pack) == 0
    )
    assert _cli.main(["measure", str(pack), "-o", str(folder / "results.jsonl")]) == 0
    return folder


def results_in(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_every_candidate_is_checked_and_timed(measured):
    results = results_in(measured)
    assert sorted(result["case"]["rows"] for result in results) == [1, 1, 16, 16, 256, 256]
    assert all(result["microseconds"] > 0 for result in results)
    settings = {(result["gpu"], result["architecture"]) for result in results}
    assert settings == {(cpu.processor_name(), SUPPORTED[-1])}


def test_a_call_takes_the_winner_and_keeps_its_bits(measured, tmp_path, monkeypatch):
    weight = precast.quantize(np.random.default_rng(0).standard_normal((70, 300)), "int2")
    with precast.cpu_kernels(SUPPORTED[-1]):
        untuned = precast.prepare(weight, "cpu", "int8")
    usual = precast.explain(untuned, 1)
    assert (usual.origin, usual.tuned_gpu) == ("modelled", None)
    others = [result for result in results_in(measured) if result["variant"] != usual.kernel]
    kept = {result["case"]["rows"]: result for result in others if result["case"]["rows"] < 256}
    (tmp_path / "kept.jsonl").write_text("".join(json.dumps(r) + "\n" for r in kept.values()))
    assert build("merge", tmp_path / "kept.jsonl", "--database", tmp_path / "records") == 0

    monkeypatch.setattr(operator, "_FORMATS", [("int2", "int8")])  # which saves compiling the rest
    monkeypatch.setattr(signatures, "OTHERS", ())
    records = read_database(tmp_path / "records")
    (tmp_path / "tuned.pack").write_bytes(
        build_pack(load_catalog(measured / "catalog.toml"), records)
    )
    monkeypatch.setattr(cpu, "known_packs", lambda: (Pack(tmp_path / "tuned.pack"),))
    monkeypatch.setattr(cpu, "_find", cpu._find.__wrapped__)
    tuned = precast.prepare(weight, "cpu", "int8")
    for m, tuned_m, origin in [(1, 1, "measured"), (16, 16, "measured"), (9, 16, "inherited")]:
        choice = precast.explain(tuned, m)
        assert (choice.kernel, choice.origin) == (kept[tuned_m]["variant"], origin)
        assert (choice.tuned_gpu, choice.tuned_m) == (cpu.processor_name(), tuned_m)
        x = np.random.default_rng(m).standard_normal((m, 300)).astype(np.float16)
        assert precast.matmul(x, tuned).tobytes() == precast.matmul(x, untuned).tobytes()
    assert _cli.main(["check", "--device", "cpu", "--pack", str(tmp_path / "tuned.pack")]) == 0

    for subject in (tmp_path / "tuned.pack", tmp_path / "records"):
        page = tmp_path / "report.html"
        assert build("report", subject, "--database", tmp_path / "records", "-o", page) == 0
        text = page.read_text()
        assert cpu.processor_name() in text and "int2 by int8, M = 16" in text
        assert f"{kept[16]['microseconds']:,.2f}" in text
        assert "has no such kernel" not in text and "measured only with" not in text


def test_a_wrong_schedule_is_rejected(measured):
    ((_, row),) = examiner.CpuMatmulExaminer(Pack(measured / "candidates.pack")).subjects(())
    trial = examiner._Trial(row)
    assert trial.fault(row.row.variants[0]) is None
    trial._right[3, 5] += 0.01 * np.abs(trial._right).max()
    assert "it is off by" in trial.fault(row.row.variants[0])


@pytest.mark.parametrize("rows", [5, 62, 64])
def test_a_schedule_that_is_wrong_at_one_m_is_rejected(measured, monkeypatch, rows):
    ((_, row),) = examiner.CpuMatmulExaminer(Pack(measured / "candidates.pack")).subjects(())
    trial = examiner._Trial(row)
    product = trial._layer.product
    monkeypatch.setattr(trial._layer, "product", lambda x, *r: product(x, *r) + (len(x) == rows))
    assert f"its bits at M = {rows} differ" in trial.fault(row.row.variants[0])


@pytest.mark.parametrize("reference", ["right", "wrong"])
@pytest.mark.slow
def test_a_user_s_function_is_tuned_or_rejected(tmp_path, capsys, reference):
    catalog, records = catalog_of_functions(tmp_path, shares=reference), tmp_path / "records"
    status = build("tune", catalog, "--device", "cpu", "--database", records)
    built = build("build", catalog, "--database", records, "-o", tmp_path / "tuned.pack")
    if reference == "wrong":
        assert (status, built, len(read_rejected(records))) == (1, 1, 3)
        assert "failed the tuner's check" in capsys.readouterr().err
        return
    (record,), (row,) = read_database(records), Pack(tmp_path / "tuned.pack").operators
    (packed,) = row.records
    assert (status, built) == (0, 0)
    assert (row.variants[packed.variant].name, packed.is_current) == (record.variant, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tune"], "is for the CPU: add --device cpu"),
        (["candidates", "-o", "x.pack"], "is for the CPU: add --architecture cpu"),
        (["candidates", "--architecture", "neon", "-o", "x.pack"], 'add "neon" to its'),
        (["tune", "--device", "cpu", "--architecture", "sm_80"], "names GPUs: leave it out"),
    ],
)
def test_a_mistaken_command_says_what_to_do(tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    assert build(words[0], catalog_in(tmp_path, "avx2"), *words[1:], "--database", "records") == 1
    assert message in capsys.readouterr().err


def test_a_table_s_keys_limit_only_the_tuning(tmp_path):
    limited = load_catalog(catalog_in(tmp_path))
    (tmp_path / "again.toml").write_text(render_catalog(limited))
    assert load_catalog(tmp_path / "again.toml") == limited
    whole = load_catalog(catalog_in(tmp_path, table='[[operator]]\nkind = "cpu"\n'))
    assert [item.key for item in limited.requests] == [item.key for item in whole.requests]
    assert [r.attributes["coding"] for r in limited.requests if r.cases] == ["int2"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SUPPORTED)
def test_every_schedule_of_4_bit_codes_is_right(tmp_path, name):
    catalog = catalog_in(tmp_path, name, '[[operator]]\nkind = "cpu"\ntune_bits = [4]\n')
    assert build("candidates", catalog, "--architecture", name, "-o", tmp_path / "all.pack") == 0
    assert _cli.main(["check", "--device", "cpu", "--pack", str(tmp_path / "all.pack")]) == 0


@pytest.mark.slow
def test_every_schedule_for_neon_compiles():
    neon = INSTRUCTION_SETS["neon"]
    for format in (item for item in formats_of(neon) if item.coding == "int4"):
        for schedule in {item for case in CASES for item in schedules_for(format, case["rows"])}:
            program = ProductProgram(format, schedule)
            assert program.compile(program.emit(), neon)
