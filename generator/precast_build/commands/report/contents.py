"""Finds the pack in a wheel, a library or a pack file, and reads back what it holds."""

from __future__ import annotations

import io
import re
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from precast_build.core.errors import BuildError
from precast_build.spec import cpu, pack_index
from precast_build.spec.operator_table import Operator

_LIBRARY = "libprecast.so"
_PACK_SECTION = ".precast_pack"  # csrc/runtime/core/built_in_pack.S makes it
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    ELFError,
    struct.error,
    ValueError,
    LookupError,
    TypeError,
)


class Member(NamedTuple):
    name: str
    compressed: int
    size: int


@dataclass(frozen=True)
class Contents:
    description: dict[str, Any]
    index_bytes: int
    images: list[pack_index.Image]
    families: list[pack_index.Family]
    operators: tuple[Operator, ...]
    members: list[Member]  # of a wheel

    @property
    def public_operators(self) -> list[Operator]:
        return [row for row in self.operators if is_shown(row)]


def is_shown(row: Operator) -> bool:
    """The CPU's rows are private too, but they are the built-in operators and not their helpers."""
    return row.signature.is_public or row.signature.kind == cpu.KIND


def read_build(path: Path) -> Contents:
    try:
        if path.suffix == ".whl":
            members, packs = _read_wheel(path)
        else:
            members, packs = [], _packs_in(path.name, path.read_bytes())
        if len(packs) == 1:
            return Contents(*pack_index.read_index(packs[0]), members)
        cause = f"it holds {len(packs)} intact packs of formats 1 to {pack_index.FORMAT_VERSION}"
    except _DAMAGE as error:
        cause = f"it is damaged ({error})"
    raise BuildError(f"{path}: {cause}; give a wheel or pack from this release of precast-build")


def _read_wheel(path: Path) -> tuple[list[Member], list[bytes]]:
    """The wheel's files, and the intact packs that they hold."""
    with zipfile.ZipFile(path) as wheel:
        items = [item for item in wheel.infolist() if not item.is_dir()]
        members = [Member(item.filename, item.compress_size, item.file_size) for item in items]
        packs = [pack for item in items for pack in _packs_in(item.filename, wheel.read(item))]
    return members, packs


def _packs_in(name: str, content: bytes) -> list[bytes]:
    """The intact packs in a file, which is either Precast's library or a pack itself."""
    if name.endswith(_LIBRARY):
        library = ELFFile(io.BytesIO(content))
        section = library.get_section_by_name(_PACK_SECTION)
        if section is None:
            return _packs_among_constants(library)
        content = section.data()
    return [content] if pack_index.is_intact(content) else []


def _packs_among_constants(library: ELFFile) -> list[bytes]:
    """The pack of a library from release 0.1.0, which gave it no section of its own."""
    section = library.get_section_by_name(".rodata")
    constants = memoryview(b"" if section is None else section.data())
    # The library's own code spells the magic word too.
    tails = (constants[found.start() :] for found in re.finditer(pack_index.MAGIC, constants))
    return [bytes(tail) for tail in tails if pack_index.is_intact(tail)]
