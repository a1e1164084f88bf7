"""`--architecture`, which narrows a build to a user's cards."""

import json
import os
import shutil
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from precast_build.commands.cli import main
from precast_build.commands.tune import steps
from precast_build.packing.cards import for_cards, read_cards
from precast_build.packing.catalog import DEFAULT_CATALOG, load_catalog, render_catalog
from precast_build.spec.pack_index import read_description
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support import ROOT, SMALL_CATALOG, tuning
from support.planning import formats_of

RELEASE_CATALOG = DEFAULT_CATALOG.with_name("release.toml")
CONFIG = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512}
CONFIG |= {"num_attention_heads": 4, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tuning.scratch_cache(tmp_path / "cache")))
    monkeypatch.setenv("PRECAST_DATABASE", str(tmp_path / "database"))
    monkeypatch.delenv("PRECAST_ARCHITECTURES", raising=False)
    monkeypatch.chdir(tmp_path)
    write_catalog("hopper.toml", "sm_90a")
    write_catalog("three.toml", "sm_80", "sm_90a", "sm_120")
    Path("config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def write_catalog(path, *names):
    catalog = replace(tuning.catalog(), architectures=tuple(ARCHITECTURES[n] for n in names))
    Path(path).write_text(render_catalog(catalog))


def names_of(catalog):
    return " ".join(architecture.name for architecture in catalog.architectures)


@pytest.mark.parametrize(
    ("cards", "kept"),
    [
        ("sm_80", "sm_80"),
        ("sm_86", "sm_80"),
        ("sm_89", "sm_80 sm_89"),
        ("sm_90", "sm_90a"),
        ("SM90a, sm_90a", "sm_90a"),
        ("sm_121,sm_103", "sm_100 sm_120"),
    ],
)
def test_a_card_keeps_all_that_the_whole_catalog_builds_for_it(folder, cards, kept):
    whole = load_catalog(RELEASE_CATALOG)
    part = for_cards(whole, read_cards([cards], "--architecture"))
    assert names_of(part) == kept
    for architecture in part.architectures:
        assert part.requests_for(architecture) == whole.requests_for(architecture)
    (folder / "part.toml").write_text(render_catalog(part))
    assert formats_of(load_catalog(folder / "part.toml")) == formats_of(part)


def test_a_narrowed_build_is_that_of_a_narrow_catalog(monkeypatch, capsys):
    assert main(["build", "hopper.toml", "-o", "plain.pack"]) == 0
    monkeypatch.setenv("PRECAST_ARCHITECTURES", "sm_90")
    assert main(["build", "three.toml", "-o", "variable.pack"]) == 0
    assert "PRECAST_ARCHITECTURES: only the kernels of sm_90a are kept" in capsys.readouterr().err
    monkeypatch.setenv("PRECAST_ARCHITECTURES", "sm_80")
    assert main(["build", "three.toml", "-o", "option.pack", "--architecture", "sm_90a"]) == 0
    assert len({path.read_bytes() for path in Path().glob("*.pack")}) == 1
    assert main(["pack", "three.toml", "-o", "dist", "--architecture", "sm_90a"]) == 0
    (wheel,) = Path("dist").iterdir()
    description = read_description(zipfile.ZipFile(wheel).read("precast_packs/three.pack"))
    assert description["architectures"] == list(description["choices"]) == ["sm_90a"]


def test_a_build_for_the_cpu_alone_compiles_nothing_for_a_gpu(capsys):
    assert main(["build", str(DEFAULT_CATALOG), "-o", "cpu.pack", "--architecture", "cpu"]) == 0
    assert "only the CPU's kernels are kept" in capsys.readouterr().err
    both = ["-o", "both.pack", "--architecture", "CPU,sm_90a"]
    assert main(["build", str(SMALL_CATALOG), *both]) == 0
    alone, both = (read_description(Path(f"{name}.pack").read_bytes()) for name in ("cpu", "both"))
    assert (alone["architectures"], alone["formats"], both["architectures"]) == ([], {}, ["sm_90a"])
    assert alone["instruction_sets"] == both["instruction_sets"] != []


@pytest.mark.parametrize("command", ["build -o out", "pack -o out", "tune"])
@pytest.mark.parametrize(
    ("card", "message"),
    [
        ("sm_09a", 'unknown architecture "sm_09a"; did you mean "sm_90a"?'),
        ("cpu", 'has no kernels for the CPU: add "cpu" to its'),
        ("", 'unknown architecture ""'),
        ("sm_86", 'architectures (sm_90a) runs on sm_86: add "sm_80" to its'),
    ],
)
def test_a_card_without_kernels_is_refused(capsys, command, card, message):
    cards = ["--architecture", "sm_90a", "--architecture", card]
    assert main([*command.split(), "hopper.toml", *cards]) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_tuning_refuses_a_gpu_whose_records_the_build_would_not_use(monkeypatch, capsys):
    monkeypatch.setattr(steps, "_gpu", lambda device: {"name": "H100", "architecture": "sm_90"})
    monkeypatch.setenv("PRECAST_ARCHITECTURES", "sm_80")
    assert main(["tune", "three.toml"]) == 1
    message = capsys.readouterr().err
    assert "runs on H100 (sm_90)" in message and "--architecture" in message


@pytest.mark.parametrize(
    ("card", "activations", "kept", "formats"),
    [
        ("sm_90", "bf16,fp8", "sm_90a", 2),
        ("sm_89", "bf16,fp8", "sm_80 sm_89", 2),
        ("sm_89", "bf16", "sm_80", 1),
        ("sm_89", "fp8", "sm_89", 1),
        ("sm_80", "bf16,fp8", "sm_80", 1),
    ],
)
def test_a_models_catalog_lists_what_the_card_runs(card, activations, kept, formats):
    options = ["--format", "int4_g128", "--activation", activations, "--architecture", card]
    assert main(["catalog", "config.json", "-o", "model.toml", *options]) == 0
    catalog = load_catalog(Path("model.toml"))
    assert (names_of(catalog), len(formats_of(catalog))) == (kept, formats)


def test_a_card_that_runs_none_of_the_formats_is_refused(capsys):
    options = ["--format", "int4_g128", "--activation", "fp8", "--architecture", "sm_80"]
    assert main(["catalog", "config.json", "-o", "model.toml", *options]) == 1
    assert "sm_80 cannot run fp8_e4m3 activations" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "status", "output"),
    [
        ("--architecture sm_80 --architecture=sm_90a", 0, "for sm_80,sm_90a\n"),
        ("", 0, "for sm_120\n"),
        ("--architecture", 2, "give a card's architecture"),
        ("--architecture --tune", 2, "give a card's architecture"),
    ],
)
def test_build_wheel_passes_the_cards_on(folder, options, status, output):
    """The script's helpers are replaced, so that nothing is installed or compiled."""
    script = shutil.copy(ROOT / "ci" / "build-wheel", folder)
    (folder / "environment.sh").write_text(
        "root=. wheel=\nuse_environment() { :; }\n"
        'build_wheel() { echo "for $(printenv PRECAST_ARCHITECTURES)"; }\n'
    )
    environment = os.environ | {"PRECAST_ARCHITECTURES": "sm_120"}
    command = [script, *options.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == status
    assert output in result.stdout + result.stderr
