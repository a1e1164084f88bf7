"""Wraps a pack in a wheel that holds no code. python/precast/_packs/installed.py finds it."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

from precast_build.core.errors import BuildError
from precast_build.packing.notices import notices_of
from precast_build.packing.wheel_facts import LONGEST_NAME, WheelFacts
from precast_build.spec.files import write_atomically
from precast_build.spec.pack_files import PACK_FOLDER, PACK_SUFFIX

_SUMMARY = "Compiled CUDA kernels for Precast"
# pip lets one wheel overwrite another's file, so `llama` must not have precast-pack-llama's path.
_OF_A_DISTRIBUTION = ".own"
_TAG = "py3-none-any"
_BY_CONTENT = "0+h"  # and a hash, since pip skips a wheel whose version it has installed already
_EARLIEST_ZIP_TIME = "315532800"  # the start of 1980
_WHEEL = f"Wheel-Version: 1.0\nGenerator: precast-build\nRoot-Is-Purelib: true\nTag: {_TAG}\n"


def pack_name(text: str) -> str:
    """Only ASCII letters and digits are kept, so that it is plain in a path, a header or a log."""
    name = "_".join(re.findall("[A-Za-z0-9]+", text)).lower()
    if not 0 < len(name) <= LONGEST_NAME:
        raise BuildError(
            f"{text!r} cannot name a pack: give --name 1 to {LONGEST_NAME} letters and digits"
        )
    return name


def write_wheel(pack: bytes, name: str, facts: WheelFacts, folder: Path) -> Path:
    """Without a version, it replaces the folder's earlier wheel of that name that had none."""
    project = _project(name, facts)
    release = facts.version or _BY_CONTENT + hashlib.sha256(pack).hexdigest()[:12]
    info, notices = f"{project}-{release}.dist-info", notices_of(pack)
    # It requires nothing: the runtime's distribution has several names.
    metadata = ["Metadata-Version: 2.4", f"Name: {facts.name or project.replace('_', '-')}"]
    metadata += [f"Version: {release}", f"Summary: {facts.summary or _SUMMARY}"]
    metadata += [f"License-Expression: {facts.license}"] if facts.license else []
    metadata += [f"License-File: {notice}" for notice in notices]
    files = {
        _path_in_wheel(name, facts): pack,
        **{f"{info}/licenses/{notice}": text for notice, text in notices.items()},
        f"{info}/METADATA": "".join(f"{line}\n" for line in metadata).encode(),
        f"{info}/WHEEL": _WHEEL.encode(),
    }
    write_atomically(wheel := folder / f"{project}-{release}-{_TAG}.whl", _packed(files))
    for earlier in set(replaced_wheels(name, facts, folder)) - {wheel}:
        earlier.unlink()
    return wheel


def replaced_wheels(name: str, facts: WheelFacts, folder: Path) -> list[Path]:
    """The wheels in the folder whose place a new one of this name and version takes."""
    version = facts.version or f"{_BY_CONTENT}*"
    return sorted(folder.glob(f"{_project(name, facts)}-{version}-{_TAG}.whl"))


def holds(wheel: Path, pack: bytes, name: str, facts: WheelFacts) -> bool:
    """Whether the file is a wheel of exactly this pack."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            return archive.read(_path_in_wheel(name, facts)) == pack
    except (zipfile.BadZipFile, zlib.error, KeyError):
        return False


def _project(name: str, facts: WheelFacts) -> str:
    """The distribution's name as a wheel's file name spells it."""
    return pack_name(facts.name) if facts.name else f"precast_pack_{name}"


def _path_in_wheel(name: str, facts: WheelFacts) -> str:
    return f"{PACK_FOLDER}/{name}{_OF_A_DISTRIBUTION if facts.name else ''}{PACK_SUFFIX}"


def _packed(files: dict[str, bytes]) -> bytes:
    """The wheel of these files. Their dates and permissions are fixed, so that its bytes repeat."""
    with tempfile.TemporaryDirectory(prefix="precast-") as folder:
        for name, content in files.items():
            path = Path(folder, "files", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(0o644)
        result = subprocess.run(
            [sys.executable, "-m", "wheel", "pack", "files"],
            cwd=folder,
            env=os.environ | {"SOURCE_DATE_EPOCH": _EARLIEST_ZIP_TIME},
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise BuildError(f"`wheel pack` failed:\n{result.stderr.strip()}")
        (wheel,) = Path(folder).glob("*.whl")
        return wheel.read_bytes()
