"""Experts in the tuner, `report`, `emit`, `precast check` and `precast bench`."""

import html
import re

import numpy as np
import pytest

import precast
from precast_build.commands.cli import main
from precast_build.core.database import read_database
from support import EXPERTS_CATALOG, tuning
from support.machine import HOPPER, driver_environment

FORMAT = "int4_g128_bfloat16"
LAYER = "hidden=256 inner=128 experts=4 top_k=2"


def build(*arguments):
    assert main(list(map(str, arguments))) == 0


def text_of(page):
    return html.unescape(" ".join(re.sub("<[^>]*>", " ", page.read_text()).split()))


@pytest.mark.usefixtures("experts_pack")  # whose kernels are then in the cache
def test_from_tuning_to_a_measured_call_and_its_reports(machine, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tuning.scratch_cache(tmp_path / "cache")))
    for name, value in driver_environment(machine.driver).items():
        monkeypatch.setenv(name, value)
    catalog, pack, page = tmp_path / "both.toml", tmp_path / "tuned.pack", tmp_path / "page.html"
    matmul = '[[operator]]\nkind = "matmul"\nformats = "int4_g128"\nshapes = [64, 128]\n'
    catalog.write_text(EXPERTS_CATALOG.read_text() + matmul)
    database = tmp_path / "database"
    build("tune", catalog, "--only=experts", "--database", database)
    records = read_database(database)
    assert [(record.operator, record.device) for record in records] == [("moe", HOPPER.name)] * 2
    build("build", EXPERTS_CATALOG, "--database", database, "-o", pack)

    process, shapes = machine.start(), ((4, 256, 256), (4, 256, 128))
    process.use_pack(pack)
    experts = process.prepare_experts(*(precast.quantize(np.ones(s), "int4") for s in shapes))
    for tokens, record in zip((1, 64), records, strict=True):
        choice = process.explain(experts, tokens, 2)
        assert (choice.origin, choice.tuned_m) == ("measured", tokens)
        assert (choice.schedule, choice.tuned_gpu) == (record.variant, HOPPER.name)
    assert process.explain(experts, 64, 3).origin == "modelled"
    capsys.readouterr()
    build("emit", choice.kernel, "--catalog", EXPERTS_CATALOG)
    assert f"// symbol: experts_{FORMAT}_" in capsys.readouterr().out

    timed = machine.precast("bench", "--operator=moe", "--pack", pack).stdout.splitlines()
    assert timed[0] == f"moe {FORMAT}, from tuned, on {HOPPER.name}"
    for line, tokens, record in zip(timed[1:], (1, 64), records, strict=True):
        case = f"tokens={tokens} top_k=2 experts=4 hidden=256 inner=128 gated=1"
        assert " ".join(line.split()) == (
            f"{case} {record.microseconds:.2f} us {record.variant} (measured)"
        )

    times = " ".join(f"{record.microseconds:,.1f}" for record in records)
    for subject, figure in ((database, "2 cases of experts"), (pack, "1 formats of experts")):
        build("report", subject, "--database", database, "-o", page)
        text = text_of(page)
        assert f"{figure} 0 routine" in text
        assert f"Format Layer 1 64 moe {FORMAT} {LAYER} {times} " in text
        assert "2 measured" in text
        assert "None of 2 records is stale." in text


def test_check_runs_every_variant_and_names_a_kernel_that_crashes(machine, experts_pack):
    done = machine.precast("check", "--pack", experts_pack, "--format", FORMAT, "--timeout=200")
    assert re.search(rf"^moe {FORMAT}: \d+ kernels ok\nPrecast works", done.stdout, re.MULTILINE)
    done = machine.precast("check", "--pack", experts_pack, "--timeout=200", crash="experts_sort")
    assert re.search(rf"^moe {FORMAT}: \d+ kernels FAILED\n  sorted", done.stdout, re.MULTILINE)
    assert (done.returncode, "not checked" in done.stdout) == (1, False)


def test_bench_takes_other_sizes_but_none_that_it_has_no_operands_for(machine, experts_pack):
    def bench(*sizes):
        return machine.precast("bench", "--operator=moe", "--pack", experts_pack, "--size", *sizes)

    _, line = bench("tokens=9", "gated=0", "invariant=1", f"format={FORMAT}").stdout.splitlines()
    assert line.startswith("tokens=9 top_k=2 experts=4 hidden=256 inner=128 gated=0 invariant=1 ")
    for size, cause in (
        ("inner_padding=64", "experts are not timed with inner_padding"),
        ("experts=5000", "experts <= 4096"),
    ):
        done = bench(size)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
