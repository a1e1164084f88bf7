"""`precast-build report`."""

import io
import json
import re
import subprocess
import sys
import zipfile
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from elftools.elf.elffile import ELFFile

from precast_build.commands.cli import main
from precast_build.commands.report import contents
from precast_build.core import own_records
from precast_build.core.database import (
    DEFAULT_DATABASE,
    read_database,
    update_database,
)
from precast_build.core.errors import BuildError
from precast_build.core.record import Record
from precast_build.operators.matmul import floor
from precast_build.packing.build import build_pack
from precast_build.targets.cuda import toolchain
from support import ROOT, tuning
from support.tuning import FORMAT, SCHEDULES, K, N, record

MARKED_UP = '"><b id="intruder">&'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)
        self.text = " ".join(self.texts)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def report(tmp_path):
    def report(records, subject=None):
        (database := tmp_path / "database").mkdir(exist_ok=True)
        update_database(database, records)
        options = [f"--database={database}", "-o", str(tmp_path / "page.html")]
        assert main(["report", str(subject or database), *options]) == 0
        return Page((tmp_path / "page.html").read_text())

    return report


def test_times_stand_beside_the_floor(report):
    n = 4096  # for which M = 1 waits for memory, and M = 4096 for arithmetic
    moved = n * K / 2 + n * K / 128 * 2 + 2 * K + 2 * n
    least = moved / floor.MEMORY_BYTES_PER_MICROSECOND, 2 * 4096 * n * K / 797e6
    page = report(
        record(device=floor.GPU, n=n, m=m, microseconds=time)
        for m, time in ((1, 3 * least[0]), (4096, 1.5 * least[1]))
    )
    assert f"{FORMAT.name} 1 shape 3.00 1.50 N {n}, K {K}" in page.text
    assert "None of 2 records is stale." in page.text


def test_another_gpu_is_not_given_the_floor_of_an_h100(report):
    page = report([record()])
    assert "The floor of this GPU is not known" in page.text
    assert f"M = 1: 10 \N{MICRO SIGN}s\n{SCHEDULES[0].name}, split 1" in page.texts


def test_each_kind_of_stale_record_is_named(report):
    current = [record(), record(compiler="1.0")]  # which serves builds with that compiler
    stale = [record(m=2, source="old"), record(m=3, compiler="1.0"), record(m=4, schedule="gone")]
    text = report(current + stale).text
    assert "2 measured 3 stale" in text
    for why, m in (("source has changed", 2), ("only with nvcc 1.0", 3), ("no such kernel", 4)):
        assert f"{why} Problem Kernel N={N} K={K} M={m} " in text


def test_a_routines_record_is_checked_against_its_source(report):
    routines = (r for r in read_database(DEFAULT_DATABASE) if r.operator != "matmul")
    ours = (r for r in routines if r.compiler == toolchain.compiler_version())
    current = next(r for r in ours if r.variant.startswith("cutlass"))
    text = report([current, replace(current, device="Other", source="old")]).text
    assert "1 measured 1 stale" in text
    assert "Other, sm_90a: the kernel's source has changed" in text


def test_names_are_only_text_and_nothing_is_loaded(report):
    fields = ("device", "architecture", "compiler", "schedule")
    records = [record(m=m, **{name: MARKED_UP}) for m, name in enumerate(fields, 1)]
    attributes = json.dumps({"dtype": MARKED_UP, "steps": [MARKED_UP]})
    case = json.dumps({MARKED_UP: MARKED_UP})
    for operator in (MARKED_UP, "chain", "matmul"):
        records += [Record("a", "sm_80", "1", operator, attributes, case, 1, MARKED_UP, 1.0, "")]
    page = report([*records, record(m=9, microseconds=0)])
    assert MARKED_UP in page.texts
    assert not [attributes for _, attributes in page.tags if attributes.get("id") == "intruder"]
    assert not {"script", "link", "img"} & {name for name, _ in page.tags}
    assert all(found["href"][0] == "#" for _, found in page.tags if "href" in found)
    assert not re.search(r"url\(|@import", page.text)


def test_an_empty_database_has_a_page(report):
    assert "Nothing has been timed." in report([]).text


def library_with(pack, folder, section):
    """Links Precast's own assembly file, after other constants that spell the magic word."""
    source = (ROOT / "csrc" / "runtime" / "core" / "built_in_pack.S").read_text()
    source = source.replace(".precast_pack,", f"{section},")
    (folder / "library.S").write_text(f'.section .rodata\n.asciz "PRECAST"\n.zero 99\n{source}')
    (folder / "embedded").write_bytes(pack)
    command = ["c++", "-shared", '-DPRECAST_PACK_FILE="embedded"', "library.S", "-o", "library.so"]
    subprocess.run(command, cwd=folder, check=True)
    return (folder / "library.so").read_bytes()


def test_the_built_in_pack_is_read_from_its_section(tmp_path):
    pack = build_pack(tuning.catalog(), [])
    library = library_with(pack, tmp_path, ".precast_pack")
    assert ELFFile(io.BytesIO(library)).get_section_by_name(".precast_pack").data() == pack
    (path := tmp_path / "libprecast.so").write_bytes(library[:100])
    with pytest.raises(BuildError, match="it is damaged"):
        contents.read_build(path)


@pytest.mark.parametrize("name", ["kernels.pack", "precast.whl", "precast-0.1.0.whl"])
def test_a_build_shows_its_own_records_and_sizes(report, tmp_path, name):
    records = [record(microseconds=12.5), record(m=2, source="old")]
    pack, path = build_pack(tuning.catalog(m=(1, 2, 3)), records), tmp_path / name
    path.write_bytes(pack)
    if path.suffix == ".whl":
        with zipfile.ZipFile(path, "w") as wheel:
            section = ".rodata" if "0.1.0" in name else ".precast_pack"
            wheel.writestr("precast/lib/libprecast.so", library_with(pack, tmp_path, section))
            wheel.writestr(MARKED_UP, bytes(5000))
    page = report([records[0], record(m=64)], path)
    assert "measured 1 inherited 1 modelled 1" in page.text
    assert f"{len(SCHEDULES)} kernels 1 measured 1 stale" in page.text
    assert re.findall(r"M = \d+: \S+", page.text) == ["M = 1: 12.5"]
    assert "The database lacks the times of 1 record" in page.text
    assert f"The pack, by format or routine {(len(pack) - 24) / 1e3:,.0f} kB" in page.text
    assert (f"{MARKED_UP} 5 kB" in page.text) == (path.suffix == ".whl")
    assert not [attributes for _, attributes in page.tags if attributes.get("id") == "intruder"]
    found = contents.read_build(path)
    assert 24 + found.index_bytes + sum(size for _, size in set(found.images)) == len(pack)


def test_a_users_pack_has_the_times_of_the_shipped_records_too(report, tmp_path, monkeypatch):
    shipped, own = record(microseconds=7), record(m=2, microseconds=8)
    update_database(tmp_path / "shipped", [shipped])
    monkeypatch.setattr(own_records, "DEFAULT_DATABASE", tmp_path / "shipped")
    (tmp_path / "a.pack").write_bytes(build_pack(tuning.catalog(m=(1, 2)), [shipped, own]))
    text = report([own], tmp_path / "a.pack").text
    assert re.findall(r"M = \d+: \S+", text) == ["M = 1: 7", "M = 2: 8"]
    assert "sm_80" not in text


def test_the_page_says_what_runs_where_sm_89_has_no_kernels(report, tmp_path):
    (tmp_path / "a.pack").write_bytes(build_pack(tuning.FOR_ADA, []))
    assert "its GPUs run those of sm_80" in report([], tmp_path / "a.pack").text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.pack", "0 intact packs"),
        ("a.whl", "it is damaged"),
        ("absent", "there is nothing at"),
        (".", "give a database's top folder"),
    ],
)
def test_anything_else_is_refused(tmp_path, capsys, name, message):
    pack = build_pack(tuning.catalog(), [])
    for damaged in ("a.pack", "a.whl"):
        (tmp_path / damaged).write_bytes(pack[:50] + b"?" + pack[51:])
    assert main(["report", str(tmp_path / name), "-o", str(tmp_path / "page.html")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "page.html").exists()


def test_the_benchmarks_find_the_floor_in_the_checkout():
    program = "import floor; print(floor.floor_microseconds('bf16', 4096, 4096, 4096))"
    command = [sys.executable, "-S", "-E", "-c", program]
    printed = subprocess.check_output(command, cwd=ROOT / "benchmarks")
    assert float(printed) == 2 * 4096**3 / 797e6
