"""Installs a wheel into a clean environment and uses it. Only then does it count as built."""

from __future__ import annotations

import importlib.util
import json
import os
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from precast_build.core.errors import BuildError
from precast_build.spec.pack_index import read_description
from precast_build.targets.cuda.architectures import ARCHITECTURES

LARGEST_WHEEL = 60_000_000  # bytes

_MULTIPLY_ON_THE_CPU = """
import numpy, precast
weight = precast.quantize(numpy.arange(128.0).reshape(4, 32), "int4")
y = precast.matmul(numpy.ones((1, 32), "float16"), precast.prepare(weight, "cpu", "float16"))
numpy.testing.assert_allclose(y[0], weight.dequantize().sum(axis=1), rtol=2**-9)
"""
_ONE_FORMAT = """
version = 1
architectures = ["sm_80"]
operator = { kind = "matmul", formats = "int4_g128", activations = "float16", shapes = [64, 128], \
search = "minimal" }
"""


class Emulator(NamedTuple):
    """How to run another platform's Python."""

    platform: str
    libraries: str  # a folder
    command: tuple[str, ...]


class Installation:
    """Its programs see nothing of the caller's environment."""

    def __init__(self, folder: Path, emulator: Emulator | None) -> None:
        self.folder, self._emulator = folder, emulator

    def run(self, program: str, *arguments: str, **variables: str) -> str:
        command = [str(self.folder / "bin" / program), *arguments]
        if emulator := self._emulator:
            command = [*emulator.command, *(arguments if program == "python" else command)]
            folders = filter(None, [variables.get("LD_LIBRARY_PATH"), emulator.libraries])
            variables |= {"PYTHONPATH": str(self.folder), "LD_LIBRARY_PATH": ":".join(folders)}
        return _run(command, self.folder, {"PATH": "", "HOME": str(self.folder)} | variables)


def _run(command: list[str], folder: Path, environment: dict[str, str] | None = None) -> str:
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise BuildError(f"`{' '.join(command)}` failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def check_size(wheel: Path) -> None:
    if (size := wheel.stat().st_size) >= LARGEST_WHEEL:
        raise BuildError(
            f"it takes {size / 1e6:.1f} MB, and must stay under {LARGEST_WHEEL / 1e6:.0f} MB: "
            "narrow the catalog's searches, or drop formats or architectures"
        )


@contextmanager
def _installed(
    wheel: Path, python: str, emulator: Emulator | None = None, *others: str
) -> Iterator[Installation]:
    """`python` runs on this machine. `others` are further requirements."""
    check_size(wheel)
    with tempfile.TemporaryDirectory(prefix="precast-") as name:
        folder, pip = Path(name), [python, "-m", "pip"]
        if emulator:
            tags = (
                f"--platform=manylinux_2_{glibc}_{emulator.platform}" for glibc in range(17, 29)
            )
            pip += ["install", *tags, "--only-binary=:all:", f"--target={name}"]
        else:
            _run([python, "-m", "venv", "--without-pip", name], folder)
            pip += ["--python", str(folder / "bin" / "python"), "install"]
        # On PYTHONPATH, the egg-info of an earlier `pip install` would pass for the wheel.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        _run([*pip, "--no-compile", str(wheel), *others], folder, environment)
        yield Installation(folder, emulator)


def smoke_builder(wheel: Path, project: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    sources = (path for path in (project / "precast_build").rglob("*") if path.is_file())
    if missing := sorted({str(path.relative_to(project)) for path in sources} - packed):
        raise BuildError(f"it lacks {', '.join(missing)}: add to `package-data`")
    with _installed(wheel, sys.executable) as installation:
        (installation.folder / "one.toml").write_text(_ONE_FORMAT)
        compiler = {name: os.environ[name] for name in ("PATH", "CXX")}  # nvcc needs a host's
        installation.run("precast-build", "build", "one.toml", "-o", "one.pack", **compiler)


def smoke_runtime(wheel: Path, python: str, pack: Path, emulator: Emulator | None) -> None:
    description = read_description(pack.read_bytes())
    major = int(description["cuda"].split(".")[0])
    if not wheel.name.startswith(f"precast_cu{major}-"):
        raise BuildError(f"its kernels are from CUDA {description['cuda']}: see ci/toolchains.sh")
    with _installed(wheel, python, emulator) as installation:
        installation.run("python", "-c", _MULTIPLY_ON_THE_CPU)
        if description.get("instruction_sets"):
            installation.run("precast", "check", "--device", "cpu")
        driver = {"LD_LIBRARY_PATH": str(_fake_driver(pack.parent.parent))}
        too_old = driver | {"FAKE_CUDA_VERSION": str((major - 1) * 1000 + 80)}
        info = json.loads(installation.run("precast", "info", "--json", **too_old))
        if any(info[key] != description[key] for key in ("cuda", "architectures", "kernels")):
            raise BuildError(f"it does not hold {pack}: see PRECAST_KERNELS in CMakeLists.txt")
        if f"need CUDA {major}" not in (info["driver_error"] or ""):
            raise BuildError(f"it accepts a driver older than CUDA {major}: see driver.cc")
        oldest = driver | {"FAKE_CUDA_VERSION": str(major * 1000)}
        formats = {f["architecture"]: f["serves"][0] for f in description["families"]}
        for name, format in formats.items():
            gpu = ARCHITECTURES[name]
            card = f"Fake:{gpu.capability}:{gpu.processors}:{gpu.shared_memory}"
            layer = ("--format", format, "--shape", "256", "512", "--m", "1", "200")
            installation.run("precast", "bench", *layer, **oldest, FAKE_CUDA_GPUS=card)


def _fake_driver(folder: Path) -> Path:
    """The tests' stand-in for libcuda.so.1, which checks launches and runs no kernel."""
    library = folder / "driver" / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir()
        package = importlib.util.find_spec("nvidia.cu13")
        assert package and package.submodule_search_locations
        headers = Path(*package.submodule_search_locations, "include")
        source = Path(__file__).parents[2] / "tests" / "support" / "fake_driver.cc"
        options = ["-std=c++17", "-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{library.name}"]
        options += shlex.split(os.environ["LDFLAGS"])  # conda's specs break on a path with spaces
        _run([os.environ["CXX"], *options, str(source), "-o", str(library)], folder)
    return library.parent


def main(kind: str, path: str, *arguments: str) -> None:
    wheel = Path(path)
    try:
        if kind == "builder":
            smoke_builder(wheel, Path(arguments[0]))
        else:
            python, pack, *rest = arguments
            emulator = Emulator(rest[0], rest[1], tuple(rest[2:])) if rest else None
            smoke_runtime(wheel, python, Path(pack), emulator)
    except BuildError as error:
        sys.exit(f"{wheel.name}: {error}")
    print(f"{wheel.name} works ({wheel.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main(*sys.argv[1:])
