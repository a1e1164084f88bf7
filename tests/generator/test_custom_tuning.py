"""What the tuner's results for a user's operator do to its database and its pack."""

import json
from pathlib import Path

import pytest

from precast_build.commands.cli import main
from precast_build.core.database import REJECTED, read_database, read_rejected
from precast_build.core.errors import BuildError
from precast_build.packing import own_kernels, planner
from precast_build.packing.catalog import load_catalog
from support.own_kernels import only_request, write_project

DATABASE = Path("tuning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project(".", ("catalog.toml", '["sm_90a"]', '["sm_80", "sm_90a"]'))


def merge(*results):
    """Each result is a size, a number of threads, and a time or else None for a failure."""
    routine = {"kind": "custom", **only_request(Path("catalog.toml")).attributes}
    shared = {"version": 1, "gpu": "GPU", "architecture": "sm_90a", "compiler": "13.0.88"}
    shared |= {"processors": 132, "routine": routine, "source": ""}
    lines = [
        shared
        | {"case": {"n": n}, "variant": f"threads{threads}"}
        | ({"microseconds": time} if time else {"error": "it is wrong"})
        for n, threads, time in results
    ]
    Path("results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return main(["merge", "results.jsonl", "--database", str(DATABASE)])


def shipped():
    """The names of the variants that a pack would have, for each architecture."""
    catalog = load_catalog(Path("catalog.toml"))
    left_out = own_kernels.rejected_units(catalog, read_rejected(DATABASE))
    policy = planner.for_shipping(read_database(DATABASE))
    lineups = planner.plan(catalog, policy, catalog.architectures, left_out)
    own_kernels.report_untuned(lineups)
    return [sorted(lineup.variants) for lineup in lineups]


def test_winners_are_packed_and_untuned_cases_are_named(capsys):
    assert merge((1000, 128, 2), (1000, 256, 1)) == 0
    assert shipped() == [["threads128"], ["threads128", "threads256"]]
    assert "of 1 of 2 cases of scale" in capsys.readouterr().err
    assert merge((4096, 256, 1)) == 0
    assert shipped() == [["threads128"], ["threads256"]]
    assert capsys.readouterr().err == ""


def test_a_variant_that_failed_anywhere_is_in_no_pack_until_it_passes(capsys):
    assert merge((1000, 128, None), (1000, 256, 2), (4096, 128, 1)) == 0
    assert shipped() == [["threads256"], ["threads256"]]
    assert """threads128 failed the tuner's check at {"n": 1000}""" in capsys.readouterr().err
    assert merge((1000, 128, 1)) == 0
    assert shipped() == [["threads128"], ["threads128"]]
    assert not (DATABASE / REJECTED).exists()


def test_a_kernel_whose_every_variant_failed_is_not_packed_until_it_changes(capsys):
    assert merge((1000, 128, None), (1000, 256, None)) == 1
    with pytest.raises(BuildError, match="correct it and tune again"):
        shipped()
    for command in ("pack", "build"):
        assert main([command, "catalog.toml", "-o", "out", "--database", str(DATABASE)]) == 1
        assert "no kernel for scale" in capsys.readouterr().err
    write_project(".", ("scale.cu", "i < n", "n > i"))
    assert shipped() == [["threads128"]]
