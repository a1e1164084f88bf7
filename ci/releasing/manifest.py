"""Lists a release's files, and what made them, in manifest.json and SHA256SUMS."""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from precast_build.spec.pack_index import read_description

_PACKAGES = (
    *("apache-tvm", "apache-tvm-ffi", "auditwheel", "cmake", "ninja", "pybind11"),
    *("nvidia-cuda-nvdisasm", "scikit-build-core", "setuptools"),
)


def toolchain() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    versions["g++"] = subprocess.check_output([os.environ["CXX"], "-dumpfullversion"], text=True)
    versions |= {"python": platform.python_version(), "zlib": zlib.ZLIB_RUNTIME_VERSION}
    return {name: version.strip() for name, version in sorted(versions.items())}


def write_manifest(
    folder: Path, commit: str, catalog: Path, packs: Sequence[Path], tools: dict[str, str]
) -> None:
    manifest = {
        "commit": commit,
        "catalog": {"name": catalog.name, "sha256": _checksum(catalog)},
        "toolchain": tools,
        "runtimes": dict(map(_runtime, packs)),
        "files": {
            path.name: {"bytes": path.stat().st_size, "sha256": _checksum(path)}
            for path in sorted(folder.iterdir())
        },
    }
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
    lines = [f"{_checksum(path)}  {path.name}\n" for path in sorted(folder.iterdir())]
    (folder / "SHA256SUMS").write_text("".join(lines))


def _runtime(pack: Path) -> tuple[str, dict[str, Any]]:
    description = read_description(pack.read_bytes())
    return f"precast-cu{description['cuda'].split('.')[0]}", {
        "nvcc": description["cuda"],
        "pack_sha256": _checksum(pack),
        "kernels": description["kernels"],
        "instruction_sets": description.get("instruction_sets", []),
        "formats": len(description["formats"]),
        "choices": description["choices"],
    }


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


if __name__ == "__main__":
    folder, commit, catalog, *packs = sys.argv[1:]
    write_manifest(Path(folder), commit, Path(catalog), list(map(Path, packs)), toolchain())
