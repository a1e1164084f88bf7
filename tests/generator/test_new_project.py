"""`precast-build new`. tests/runtime builds, installs and calls what it writes."""

from pathlib import Path

import pytest

from precast_build.commands.cli import main
from precast_build.commands.new_project import FILES, STARTER
from precast_build.packing.catalog import load_catalog


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("folder_name", "distribution"),
    [
        ("deep/Acme_Kernels", "acme-kernels"),
        ("numpy", "numpy-kernels"),
        ("kernels", "my-kernels"),
        ('a "b"\n[c]', "a-b-c-kernels"),
        ("内核", "my-kernels"),
        ("a" * 100, "my-kernels"),
    ],
)
def test_a_project_loads_and_is_named_after_its_folder(folder_name, distribution):
    assert main(["new", folder_name]) == 0
    catalog = load_catalog(Path(folder_name, "catalog.toml"))
    assert catalog.wheel.name == distribution
    assert [request.name for request in catalog.requests] == ["add_rms_norm"] * 2
    starter = {path.name for path in STARTER.iterdir() if path.is_file()}
    assert {path.name for path in Path(folder_name).iterdir()} == starter


@pytest.mark.parametrize("name", FILES)
def test_nothing_is_overwritten(name, capsys):
    Path(name).write_text("mine")
    assert main(["new", "."]) == 1
    assert f"already has {name}, and nothing was written" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "mine"}


def test_a_link_to_nothing_and_a_file_are_left_alone():
    Path("kernel.py").symlink_to("elsewhere.py")
    Path("file").write_text("mine")
    assert (main(["new", "."]), main(["new", "file"])) == (1, 1)
    assert sorted(path.name for path in Path().iterdir()) == ["file", "kernel.py"]
