"""`precast-build pack`, and where a user's records go. tests/runtime installs such a wheel."""

import base64
import csv
import email
import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from precast_build.commands.cli import main
from precast_build.core import own_records
from precast_build.core.database import DEFAULT_DATABASE, read_database, update_database
from precast_build.packing import pack_wheel
from precast_build.packing.catalog import render_catalog
from precast_build.packing.pack import serialize
from precast_build.packing.wheel_facts import WheelFacts
from precast_build.spec.pack_index import read_description
from support import ROOT, tuning
from support.routine_packs import LINEAR, routine, variant
from support.tuning import line, record

NOTICES = ["LICENSE.kernels.txt", "NOTICE.cuda.txt", "NOTICE.kernels.txt"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.toml").write_text(render_catalog(tuning.catalog(m=(1, 64))))
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tuning.scratch_cache(tmp_path / "cache")))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def only_wheel(folder):
    (wheel,) = Path(folder).iterdir()
    return wheel


def write_wheel(pack, name, version, folder):
    return pack_wheel.write_wheel(pack, name, WheelFacts(version=version), folder)


def made_up(*sources):
    linear = routine(LINEAR, *(variant(name, source=name) for name in sources))
    return serialize({"families": []}, rows=[], operators=[linear])


def test_the_wheel_repeats_and_holds_only_data(folder, monkeypatch):
    assert main(["pack", "mine.toml", "-o", "first", "--version", "1.02"]) == 0
    os.utime("mine.toml", (0, 0))
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    usual_mask = os.umask(0o077)
    try:
        assert main(["pack", "mine.toml", "-o", "second", "--version", "1.2"]) == 0
    finally:
        os.umask(usual_mask)
    wheel = only_wheel("first")
    assert wheel.name == "precast_pack_mine-1.2-py3-none-any.whl"
    assert wheel.read_bytes() == only_wheel("second").read_bytes()
    assert {entry.date_time[0] for entry in zipfile.ZipFile(wheel).infolist()} == {1980}
    files, info = contents(wheel), "precast_pack_mine-1.2.dist-info"
    *data, listed = files
    licences = [f"{info}/licenses/{name}" for name in NOTICES]
    assert data == [*licences, "precast_packs/mine.pack", f"{info}/METADATA", f"{info}/WHEEL"]
    assert "Requires-Dist" not in email.message_from_bytes(files[f"{info}/METADATA"])
    *rows, last = csv.reader(files[listed].decode().splitlines())
    assert ([row[0] for row in rows], last) == (data, [f"{info}/RECORD", "", ""])
    for name, digest, size in rows:
        recorded = base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=")
        assert (recorded, int(size)) == (hashlib.sha256(files[name]).digest(), len(files[name]))


@pytest.mark.parametrize(("source", "more"), [("cutlass", ["LICENSE.cutlass.txt"]), ("dlight", [])])
def test_kernels_bring_their_licences(folder, source, more):
    files = contents(write_wheel(made_up("template", source), "a", "1", folder))
    info = "precast_pack_a-1.dist-info"
    names = email.message_from_bytes(files[f"{info}/METADATA"]).get_all("License-File")
    assert names == NOTICES + more
    assert sorted(names) == [Path(name).name for name in files if "/licenses/" in name]
    assert b"Apache TVM" in files[f"{info}/licenses/NOTICE.kernels.txt"]
    assert all(b"NVIDIA CORPORATION" in files[f"{info}/licenses/{name}"] for name in more)


def test_other_kernels_get_another_version_and_replace_the_earlier_wheel(folder):
    dist = folder / "dist"
    kept = [write_wheel(made_up(), *name, dist) for name in (("a", "1"), ("a_b", None))]
    old, new = (write_wheel(made_up(s), "a", None, dist) for s in ("dlight", "template"))
    assert old != new
    assert set(dist.iterdir()) == {*kept, new}


def pack(catalog, m, *options):
    Path(catalog).parent.mkdir(exist_ok=True)
    Path(catalog).write_text(render_catalog(tuning.catalog(m=range(1, m + 1))))
    return main(["pack", catalog, "-o", "dist", "--database", "none", *options])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a/catalog.toml", "b/catalog.toml"),
        ("千问-7b.toml", "书生-7b.toml"),
        ("a/x.toml --version 1", "b/x.toml --version 1"),
        ("a.toml --name Llama-7B", "b.toml --name llama_7b"),
        ("a.toml", "b.toml --name a"),
    ],
)
def test_a_pack_does_not_replace_another_catalogs_wheel(capsys, first, second):
    (catalog, *options), (rival, *rivals_options) = first.split(), second.split()
    assert pack(catalog, 1, *options) == 0
    before = contents(only_wheel("dist"))
    assert pack(rival, 2, *rivals_options) == 1
    assert f"{catalog}: give it another --name" in capsys.readouterr().err
    assert contents(only_wheel("dist")) == before
    assert pack(catalog, 3, *options) == 0
    assert contents(only_wheel("dist")) != before


def test_a_wheel_of_unknown_origin_is_replaced_only_by_its_like(folder):
    assert pack("a.toml", 1) == 0
    shutil.rmtree(folder / "cache" / "wheels")
    assert [pack("a.toml", m) for m in (2, 1, 2)] == [1, 0, 0]


def test_own_records_lie_on_top_of_the_shipped_ones(folder, monkeypatch):
    update_database(folder / "shipped", [record(), record(m=64)])
    update_database(folder / "own", [record(source="of an older kernel")])
    monkeypatch.setattr(own_records, "DEFAULT_DATABASE", folder / "shipped")
    assert main(["pack", "mine.toml", "-o", "dist", "--database", "own"]) == 0
    description = read_description(contents(only_wheel("dist"))["precast_packs/mine.pack"])
    assert description["choices"] == {"sm_90a": {"measured": 1, "inherited": 1, "modelled": 0}}


def test_a_folder_without_records_is_not_passed_over_in_silence(folder, capsys):
    update_database(folder / "own", [record()])
    for database, notices in (("own", 0), ("own/fake-hopper", 1), ("absent", 1)):
        assert main(["pack", "mine.toml", "-o", "dist", "--database", database]) == 0
        assert capsys.readouterr().err.count("only the shipped records count") == notices


def test_an_installed_builder_keeps_records_out_of_its_own_folder(folder):
    assert own_records.default_database() == DEFAULT_DATABASE  # in the checkout
    site = folder / "site"
    package = shutil.copytree(ROOT / "generator" / "precast_build", site / "precast_build")
    (site / "precast_build-0.1.0.dist-info").mkdir()
    (folder / "results.jsonl").write_text(line(record()))
    environment = os.environ | {"PYTHONPATH": str(site), "PRECAST_DATABASE": ""}
    command = [sys.executable, "-m", "precast_build", "merge", "results.jsonl"]
    subprocess.run(command, env=environment, check=True)
    own, shipped = folder / "data" / "precast-build" / "tuning", read_database(DEFAULT_DATABASE)
    assert (read_database(own), read_database(package / "tuning")) == ([record()], shipped)
    assert set(own_records.read_records(own)) == {record(), *shipped}


@pytest.mark.parametrize(
    ("options", "file", "name", "pack_file"),
    [
        ([], "acme_kernels-2.1", "Acme.Kernels", "acme_kernels.own"),
        (["--distribution", "a-b", "--version", "3"], "a_b-3", "a-b", "a_b.own"),
        (["--name", "small"], "precast_pack_small-2.1", "precast-pack-small", "small"),
    ],
)
def test_a_wheel_may_have_its_own_name(options, file, name, pack_file):
    table = '[wheel]\nname = "Acme.Kernels"\nversion = "2.1"\nsummary = "Ours"\nlicense = "MIT"\n'
    Path("mine.toml").write_text(Path("mine.toml").read_text() + table)
    assert main(["pack", "mine.toml", "-o", "dist", *options]) == 0
    assert only_wheel("dist").name == f"{file}-py3-none-any.whl"
    files = contents(only_wheel("dist"))
    assert f"precast_packs/{pack_file}.pack" in files
    metadata = email.message_from_bytes(files[f"{file}.dist-info/METADATA"])
    assert [metadata[key] for key in ("Name", "Summary", "License-Expression")] == [
        name,
        "Ours",
        "MIT",
    ]
