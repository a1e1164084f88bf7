"""Turns an object file into an image that runs from any page of memory, with no system linker.

csrc/runtime/targets/cpu/image.cc loads one. It has, in this order and in little-endian numbers:

    uint32    the offset of the entry
    uint32    the number of imports, which are functions of the C library
    imports   for each, 8 bytes that get its address and 24 that hold its name
    a stub that jumps to each import, and then the object's code and constants
"""

from __future__ import annotations

import io
import struct
from typing import Any

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_RELOC_TYPE_AARCH64, ENUM_RELOC_TYPE_x64

from precast_build.core.errors import BuildError

ENTRY = "kernel"

_HEADER, _IMPORT = struct.Struct("<II"), struct.Struct("<8x24s")
_WORD, _OFFSET = struct.Struct("<I"), struct.Struct("<i")
_PAGE_BITS = 12  # of Arm's `adrp`, whatever the system's pages are
_LEFT_OUT = (".eh_frame",)  # No exception passes through a kernel.

_MATH = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp10 exp2 expm1 floor
    fma fmod hypot ldexp log log10 log1p log2 nearbyint nextafter pow round sin sincos sinh tan tanh
"""
_IMPORTABLE = {"memcpy", "memmove", "memset"} | {n + f for n in _MATH.split() for f in ("", "f")}
_RELOCATIONS = {
    machine: {number: name for name, number in names.items()}
    for machine, names in (("x64", ENUM_RELOC_TYPE_x64), ("AArch64", ENUM_RELOC_TYPE_AARCH64))
}
_RELOCATIONS["AArch64"][299] = "R_AARCH64_LDST128_ABS_LO12_NC"  # which pyelftools lacks
# Those that put an address's place in its page into an instruction, with the unit's logarithm.
_PAGE_OFFSETS = {"R_AARCH64_ADD_ABS_LO12_NC": 0} | {
    f"R_AARCH64_LDST{8 << shift}_ABS_LO12_NC": shift for shift in range(5)
}


def link(name: str, code: bytes) -> bytes:
    """`name` is the program's, for messages."""
    file = ELFFile(io.BytesIO(code))
    machine = file.get_machine_arch()
    symbol_table: Any = file.get_section_by_name(".symtab")
    symbols = list(symbol_table.iter_symbols())
    imports = sorted({s.name for s in symbols if s.name and s["st_shndx"] == "SHN_UNDEF"})
    if foreign := [symbol for symbol in imports if symbol not in _IMPORTABLE]:
        raise BuildError(
            f"{name} calls {foreign[0]}, which the CPU's kernels cannot: use TVM's own functions"
        )

    image = bytearray(_HEADER.size) + b"".join(_IMPORT.pack(item.encode()) for item in imports)
    stubs = {}
    for number, symbol in enumerate(imports):
        stubs[symbol] = len(image)
        image += _stub(machine, _HEADER.size + number * _IMPORT.size - len(image))
    starts = _add_sections(name, file, image)

    def address_of(symbol: Any) -> int:
        if symbol["st_shndx"] == "SHN_UNDEF":
            return stubs[symbol.name]
        return int(starts[symbol["st_shndx"]] + symbol["st_value"])

    tables: list[Any] = list(file.iter_sections("SHT_RELA"))
    for table in (table for table in tables if table["sh_info"] in starts):
        for item in table.iter_relocations():
            kind = _RELOCATIONS[machine].get(item["r_info_type"], str(item["r_info_type"]))
            target = address_of(symbols[item["r_info_sym"]]) + item["r_addend"]
            _relocate(name, image, kind, starts[table["sh_info"]] + item["r_offset"], target)
    (entry,) = (symbol for symbol in symbols if symbol.name == ENTRY)
    _HEADER.pack_into(image, 0, address_of(entry), len(imports))
    return bytes(image)


def _stub(machine: str, distance: int) -> bytes:
    """Eight bytes that jump to the address which is stored `distance` bytes from their start."""
    if machine == "x64":
        return b"\xff\x25" + _OFFSET.pack(distance - 6) + b"\xcc\xcc"  # jmp [rip + distance]
    load = 0x58000010 | ((distance >> 2) & 0x7FFFF) << 5  # ldr x16, [pc + distance]
    return _WORD.pack(load) + _WORD.pack(0xD61F0200)  # br x16


def _add_sections(name: str, file: ELFFile, image: bytearray) -> dict[int, int]:
    """Gives the offset of each section that it adds, by its number."""
    starts = {}
    for number, section in enumerate(file.iter_sections()):
        flags = section["sh_flags"]
        if not flags & SH_FLAGS.SHF_ALLOC or section.name in _LEFT_OUT or not section["sh_size"]:
            continue
        if flags & SH_FLAGS.SHF_WRITE:
            raise BuildError(f"{name} has variables in {section.name}, but an image is read-only")
        image += bytes(-len(image) % max(section["sh_addralign"], 1))
        starts[number] = len(image)
        image += section.data()
    return starts


def _relocate(name: str, image: bytearray, kind: str, place: int, target: int) -> None:
    if kind in ("R_X86_64_PC32", "R_X86_64_PLT32", "R_AARCH64_PREL32"):
        _OFFSET.pack_into(image, place, target - place)
        return
    if kind in ("R_AARCH64_CALL26", "R_AARCH64_JUMP26"):
        field = ((target - place) >> 2) & 0x3FFFFFF
    elif kind == "R_AARCH64_ADR_PREL_PG_HI21":
        pages = (target >> _PAGE_BITS) - (place >> _PAGE_BITS)
        field = (pages & 3) << 29 | ((pages >> 2) & 0x7FFFF) << 5
    elif kind in _PAGE_OFFSETS:
        field = (target % 2**_PAGE_BITS) >> _PAGE_OFFSETS[kind] << 10
    else:
        raise BuildError(f"{name} has the relocation {kind}, which Precast cannot link")
    (instruction,) = _WORD.unpack_from(image, place)
    _WORD.pack_into(image, place, instruction | field)
