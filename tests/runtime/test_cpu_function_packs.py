"""A pack of users' functions for the CPU: `precast check`, and a C program."""

import re
import subprocess

import pytest

from precast import _cli
from precast._packs.cpu import supported_instruction_sets
from precast._packs.installed import named_pack
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog
from support.c_programs import compiled
from support.cpu_functions import catalog_of_functions

SUPPORTED = supported_instruction_sets()
pytestmark = pytest.mark.skipif(not SUPPORTED, reason="no kernels run here")


def pack_of(folder, **references):
    catalog = load_catalog(catalog_of_functions(folder, **references))
    (folder / "all.pack").write_bytes(build_pack(catalog, []))
    return str(folder / "all.pack")


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return pack_of(tmp_path_factory.mktemp("pack"), shares="right", bare=None)


def check(pack):
    return _cli.main(["check", "--device", "cpu", "--pack", pack])


def test_check_runs_each_function_that_has_a_reference(pack, capsys):
    assert check(pack) == 0
    out = capsys.readouterr().out
    assert (
        int(re.search(rf"shares dtype=float32 for {SUPPORTED[-1]}: (\d+) kernels ok", out)[1]) == 1
    )
    assert re.search("bare .* was not checked: .* give it a `reference`", out)
    assert out.endswith("Precast works on this CPU.\n")


def test_bench_times_a_function(pack, capsys):
    words = ["bench", "--device", "cpu", "--pack", pack, "--operator", "shares", "--size", "m=5"]
    assert _cli.main(words) == 0
    line = rf"m=5.* [\d.]+ us +plain_{SUPPORTED[-1]} \(modelled\)"
    assert re.search(line, capsys.readouterr().out)


def test_check_finds_wrong_results(tmp_path, capsys):
    assert check(pack_of(tmp_path, shares="wrong")) == 1
    out = capsys.readouterr().out
    assert "kernels FAILED" in out and "elements of y are wrong" in out and "WRONG results" in out


def test_check_does_not_vouch_for_a_pack_of_which_it_ran_nothing(tmp_path, capsys):
    assert check(pack_of(tmp_path, bare=None)) == 1
    assert "has nothing that can be checked on this CPU" in capsys.readouterr().err


def test_check_runs_no_python_of_a_pack_that_is_only_installed(pack, capsys, monkeypatch):
    monkeypatch.setattr(_cli, "installed_packs", lambda: ((named_pack(pack),), {}))
    monkeypatch.setattr(_cli, "_check_built_in_on_cpu", lambda: [True])
    assert _cli.main(["check", "--device", "cpu"]) == 0
    assert re.search(
        "shares .* was not checked: .*`precast check --pack all --device cpu`",
        capsys.readouterr().out,
    )


def test_a_c_program_runs_a_function_with_a_workspace(pack, package, tmp_path_factory):
    program = compiled("cpu_function.c", package, tmp_path_factory)
    workspace, *results = subprocess.check_output([program, pack], text=True).split()
    assert int(workspace) > 0
    assert list(map(float, results)) == [0.125, 0.125, 0.25, 0.5, 0, 0.75, 0, 0.25]
