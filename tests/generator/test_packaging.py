"""The ways to a wheel. The slow ones start from a copy of the source, with nothing installed."""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import venv

import pytest

from precast_build import __version__
from precast_build.core.database import read_database
from precast_build.packing.catalog import load_catalog
from precast_build.targets.cuda.architectures import ARCHITECTURES
from releasing import smoke
from support import ROOT, SMALL_CATALOG
from support.language_models import write_llama
from support.machine import HOPPER, driver_environment
from support.tuning import scratch_cache

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CPU_CATALOG = ROOT / "tests" / "catalogs" / "cpu.toml"
FOR_HOPPER = load_catalog(SMALL_CATALOG).requests_for(ARCHITECTURES["sm_90a"])
PROBLEMS = sum(len(request.cases) for request in FOR_HOPPER)


def test_the_wheel_and_the_generator_have_the_same_pins():
    wheel, generator = (
        tomllib.loads((folder / "pyproject.toml").read_text())
        for folder in (ROOT, ROOT / "generator")
    )
    pins = {item for item in wheel["build-system"]["requires"] if "==" in item}
    assert pins == {item for item in generator["project"]["dependencies"] if "==" in item}
    assert {"apache-tvm", "apache-tvm-ffi"} <= {item.split("==")[0] for item in pins}
    # Only `precast-build catalog` uses the Hub's client, so building a wheel does without it.
    missing = set(generator["project"]["dependencies"]) - set(wheel["build-system"]["requires"])
    assert missing == {"huggingface_hub>=0.30"}
    assert wheel["project"]["version"] == generator["project"]["version"] == __version__


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree, at a path that needs quoting."""
    folder = tmp_path / "the source"
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file() or (ROOT / name).is_symlink():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Copy"]):
        subprocess.run([*git, *step], cwd=folder, check=True)
    yield folder
    shutil.rmtree(folder)  # its environment is large


@pytest.fixture
def environment(tmp_path):
    return os.environ | {
        "PRECAST_CACHE_DIR": str(scratch_cache(tmp_path / "cache")),
        "PRECAST_DATABASE": str(tmp_path / "database"),
        "PRECAST_DIST": str(tmp_path / "dist"),
    }


def test_the_copies_of_the_licence_are_the_same():
    text = (ROOT / "LICENSE").read_text()
    assert "Apache License" in text and "The Precast authors" in text
    for copy in ("generator/LICENSE", "generator/precast_build/licenses/LICENSE.kernels.txt"):
        assert (ROOT / copy).read_text() == text


def test_the_licence_of_pybind11_is_that_of_the_release_in_use():
    theirs = importlib.metadata.distribution("pybind11").read_text("licenses/LICENSE")
    assert (ROOT / "csrc" / "bindings" / "LICENSE.pybind11.txt").read_text() == theirs


def build(kind, source, output):
    command = [sys.executable, "-m", "build", kind, "--no-isolation", "--skip-dependency-check"]
    return subprocess.run([*command, "-o", output, source], capture_output=True, text=True)


def test_a_source_distribution_holds_a_copy_of_the_shared_modules(source, tmp_path):
    assert build("--sdist", source, tmp_path / "dist").returncode == 0
    (sdist,) = (tmp_path / "dist").iterdir()
    with tarfile.open(sdist) as archive:
        files = {item.name.split("/", 1)[1] for item in archive if item.isfile()}
    modules = (ROOT / "generator" / "precast_build" / "spec").glob("*.py")
    assert files >= {f"python/precast/_spec/{path.name}" for path in modules} | {"LICENSE"}


def test_a_source_that_lost_its_link_is_refused(source, tmp_path):
    (source / "python" / "precast" / "_spec").unlink()
    result = build("--wheel", source, tmp_path / "dist")
    assert result.returncode != 0
    assert "python/precast/_spec is not a symbolic link" in result.stdout + result.stderr


def installed_choices(requirement, folder, environment):
    """Installs it into a new environment, and returns its origins for Hopper."""
    venv.create(folder, symlinks=True, with_pip=True)
    subprocess.run([folder / "bin" / "pip", "install", requirement], env=environment, check=True)
    info = json.loads(subprocess.check_output([folder / "bin" / "precast", "info", "--json"]))
    return info["packs"][0]["choices"]["sm_90a"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["folder", "git"])
def test_pip_install(source, environment, tmp_path, way):
    requirement = source if way == "folder" else f"git+{source.as_uri()}"
    environment["PRECAST_CATALOG"] = str(SMALL_CATALOG)
    choices = installed_choices(requirement, tmp_path / "venv", environment)
    assert choices == {"measured": 0, "inherited": 0, "modelled": PROBLEMS}


@pytest.mark.slow
def test_the_extra_llm_installs_releases_that_work(tmp_path):
    """The other tests have the releases that transformers allows, and pip may choose later ones."""
    origin = json.loads(importlib.metadata.distribution("precast").read_text("direct_url.json"))
    venv.create(folder := tmp_path / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install"]
    subprocess.run([*pip, f"precast[llm] @ {origin['url']}"], check=True)
    write_llama(tmp_path)
    arguments = ["generate", tmp_path, "--device", "cpu", "--prompt", "Hello", "--max-tokens", "9"]
    fresh = subprocess.check_output([folder / "bin" / "precast", *arguments])
    assert fresh == subprocess.check_output([sys.executable, "-m", "precast", *arguments]) != b"\n"


@pytest.mark.slow
def test_build_wheel_with_tuning(source, environment, fake_driver, tmp_path):
    shutil.copy(SMALL_CATALOG, tmp_path / "mine.toml")
    command = [source / "ci" / "build-wheel", "--tune", "mine.toml"]
    with_gpu = environment | driver_environment(fake_driver) | {"PYTHON": sys.executable}
    subprocess.run(command, cwd=tmp_path, env=with_gpu, check=True)
    assert [item.device for item in read_database(tmp_path / "database")] == [
        HOPPER.name
    ] * PROBLEMS
    (wheel,) = (tmp_path / "dist").iterdir()
    choices = installed_choices(wheel, tmp_path / "venv", environment)
    assert choices == {"measured": PROBLEMS, "inherited": 0, "modelled": 0}
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=source) == b""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="a release needs micromamba")
def test_a_release_repeats(source, environment, tmp_path):
    catalog = source / "tests" / "catalogs" / "tiny.toml"
    command = [source / "ci" / "release", "--python", "3.12", "--catalog", catalog]
    sums = []
    for dist in (tmp_path / "first", tmp_path / "second"):
        subprocess.run(command, env=environment | {"PRECAST_DIST": str(dist)}, check=True)
        subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=dist, check=True)
        sums.append((dist / "SHA256SUMS").read_text())
    assert sums[0] == sums[1]
    runtimes = json.loads((dist / "manifest.json").read_text())["runtimes"]
    assert [(name, item["nvcc"][:2]) for name, item in runtimes.items()] == [
        ("precast-cu12", "12"),
        ("precast-cu13", "13"),
    ]


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("micromamba") and shutil.which("qemu-aarch64"))
    or platform.machine() != "x86_64",
    reason="a cross-build for Arm needs x86, micromamba and qemu-user",
)
def test_an_arm_wheel_passes_the_cpu_s_tests_under_qemu(source, environment, tmp_path):
    options = [
        "--platform",
        "aarch64",
        "--cuda",
        "13",
        "--python",
        "3.14",
        "--catalog",
        CPU_CATALOG,
    ]
    subprocess.run([source / "ci" / "release", *options], env=environment, check=True)
    (wheel,) = (tmp_path / "dist").glob("precast_cu13-*-cp314-manylinux*_aarch64.whl")
    python, arm_python = (source / f".venvs/conda-python3.14{end}" for end in ("", "-aarch64"))
    sysroot = source / ".venvs/conda-cxx-aarch64/aarch64-conda-linux-gnu/sysroot"
    qemu = shutil.which("qemu-aarch64"), "-L", str(sysroot), str(arm_python / "bin" / "python")
    emulator = smoke.Emulator("aarch64", str(arm_python / "lib"), qemu)
    with smoke._installed(wheel, str(python / "bin" / "python"), emulator, "pytest") as installed:
        arguments = "-m", "pytest", "-q", str(source / "tests" / "cpu")
        summary = installed.run("python", *arguments, QEMU_CPU="neoverse-n1").splitlines()[-1]
        assert " passed" in summary and "skipped" not in summary
        without_dot_products = installed.run("precast", "info", "--json", QEMU_CPU="cortex-a72")
        assert json.loads(without_dot_products)["cpu"]["instruction_sets"] == []
