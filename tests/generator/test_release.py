"""The parts of `ci/release`, and its catalog. test_packaging.py runs the whole."""

import cProfile
import json
import pstats
import subprocess
import sys

import pytest

from precast._installation import require_one_runtime
from precast_build.commands.models import catalog_for_model
from precast_build.core.errors import BuildError
from precast_build.operators.matmul.catalog import MatmulTable
from precast_build.packing import pack_wheel
from precast_build.packing.catalog import DEFAULT_CATALOG, Catalog, load_catalog
from precast_build.packing.pack import serialize
from precast_build.packing.wheel_facts import WheelFacts
from precast_build.targets.cuda import toolchain
from releasing import smoke
from support import ROOT, tuning
from support.planning import lineups_of

SIZES = "hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
MODELS = {  # with the numbers of GPUs that each can be split over
    "Llama-3 8B, Mistral 7B": ((4096, 14336, 32, 8, 128), (1, 2, 4, 8)),
    "Llama-3 70B": ((8192, 28672, 64, 8, 128), (1, 2, 4, 8)),
    "Qwen2.5 7B": ((3584, 18944, 28, 4, 128), (1, 2, 4)),
    "Qwen2.5 72B": ((8192, 29568, 64, 8, 128), (1, 2, 4, 8)),
    "Qwen3 8B": ((4096, 12288, 32, 8, 128), (1, 2, 4, 8)),
    "Qwen3 32B": ((5120, 25600, 64, 8, 128), (1, 2, 4, 8)),
    "Gemma-3 1B": ((1152, 6912, 4, 1, 256), (1, 2, 4)),
    "Gemma-3 4B": ((2560, 10240, 8, 4, 256), (1, 2, 4, 8)),
    "Gemma-3 12B": ((3840, 15360, 16, 8, 256), (1, 2, 4, 8)),
    "Gemma-3 27B": ((5376, 21504, 32, 16, 128), (1, 2, 4, 8)),
    "BitNet b1.58 2B": ((2560, 6912, 20, 5, 128), (1,)),
    "SmolLM2-135M": ((576, 1536, 9, 3, 64), (1, 3)),
}


def test_the_release_catalog_has_the_dense_models(tmp_path):
    listed = set(load_catalog(DEFAULT_CATALOG.with_name("release.toml")).tables[0].shapes)
    config = tmp_path / "config.json"
    for name, (sizes, worlds) in MODELS.items():
        values = dict(zip(SIZES.split(), sizes, strict=True))
        config.write_text(json.dumps(values | {"model_type": "llama"}))
        for world in worlds:
            (operator,) = catalog_for_model(str(config), [], [world]).tables
            assert listed >= set(operator.shapes[:4]), (name, world)


def test_ten_times_the_shapes_are_at_most_ten_times_the_work():
    def calls(count):  # which, unlike time, repeat
        shapes = tuple((1024 + 64 * index, 4096) for index in range(count))
        operator = MatmulTable((tuning.FORMAT,), shapes, (16,), "full")
        with cProfile.Profile() as profile:
            lineups_of(Catalog((tuning.ARCHITECTURE,), (operator,)))
        return pstats.Stats(profile).total_calls

    calls(1)  # fills the caches
    assert calls(20) <= 10 * calls(2)


def test_a_wheel_of_60_mb_is_refused(tmp_path):
    wheel = tmp_path / "precast_build.whl"
    with wheel.open("wb") as file:
        file.truncate(59_999_999)
        smoke.check_size(wheel)
        file.truncate(60_000_000)
    with pytest.raises(BuildError, match=r"60\.0 MB, and must stay under 60 MB: narrow"):
        smoke.check_size(wheel)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cuda 12,11", "'11' is not supported: choose from 12 13"),
        ("--python=3.9", "'3.9' is not supported: choose from 3.10 3.11 3.12 3.13 3.14"),
        ("--platform riscv64", "'riscv64' is not supported: choose from aarch64"),
        ("--catalog nothing.toml", "there is no file"),
        ("--cuda", "usage"),
        ("--jobs 0", "not a whole number"),
        ("--gpu 0", "usage"),
    ],
)
def test_a_wrong_option_is_refused_at_once(arguments, message):
    result = subprocess.run([ROOT / "ci" / "release", *arguments.split()], capture_output=True)
    assert result.returncode == 2
    assert message in result.stderr.decode()


def test_a_leftover_egg_info_does_not_pass_for_the_wheel(tmp_path, monkeypatch):
    pack = serialize({"families": []}, rows=[])
    wheel = pack_wheel.write_wheel(
        pack, "a", WheelFacts(version="1", license="Apache-2.0"), tmp_path
    )
    (tmp_path / "precast_pack_a.egg-info").mkdir()
    (tmp_path / "precast_pack_a.egg-info" / "PKG-INFO").write_text(
        "Name: precast-pack-a\nVersion: 1\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with smoke._installed(wheel, sys.executable) as installation:
        (installed,) = installation.folder.glob("lib/*/site-packages/precast_packs/a.pack")
        assert installed.read_bytes() == pack


def test_two_runtimes_are_refused(tmp_path):
    for name in ("precast_cu12", "precast_build", "precast_pack_llama"):
        (tmp_path / f"{name}-0.1.0.dist-info").mkdir()
    require_one_runtime(tmp_path)
    (tmp_path / "precast_cu13-0.1.0.dist-info").mkdir()
    with pytest.raises(ImportError, match="`pip uninstall precast-cu12 precast-cu13`, then"):
        require_one_runtime(tmp_path)


@pytest.fixture
def version_of(tmp_path, monkeypatch):
    def ask(banner):
        nvcc = tmp_path / "nvcc"
        if banner:
            nvcc.write_text(f"#!/bin/sh\necho '{banner}'\n")
            nvcc.chmod(0o755)
        monkeypatch.setenv("PRECAST_NVCC", str(nvcc))
        return toolchain.compiler_version.__wrapped__()

    return ask


def test_another_compiler_can_be_named(version_of):
    assert version_of("Cuda compilation tools, release 12.9, V12.9.86") == "12.9.86"


@pytest.mark.parametrize(
    ("banner", "message"),
    [(None, "absolute path"), ("gcc 12.2.0", "not nvcc"), ("V12.6.85", r"not nvcc 12\.8 or later")],
)
def test_an_unusable_compiler_is_refused(version_of, banner, message):
    with pytest.raises(BuildError, match=message):
        version_of(banner)
