"""Compiles emitted CUDA with nvcc, and refuses code that would be quietly slow."""

from __future__ import annotations

import functools
import importlib.util
import io
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from precast_build.core.errors import BuildError, SlowCodeError
from precast_build.spec.processes import ending_with_this_process

NVCC_FLAGS = (
    "-cubin",
    "-diag-suppress=174,177,550",  # TVM leaves unused variables and expressions in its output
    "-Xptxas=-v",
)
_OLDEST_COMPILER = (12, 8)  # the first to know sm_100 and sm_120
# Names of internal linkage hold a hash of the source's path, which is in a temporary folder.
_FIXED_PATH = tuple(f"-X{tool}=--orig_src_path_name=kernel.cu" for tool in ("cudafe", "cicc"))
_HAS_PRELUDE = "PRECAST_WITHOUT_RUNTIME_HEADER"
# The low bits of a 16-byte instruction. A test compares the counts with nvdisasm's.
OPCODES = {
    "HMMA": 0x03C,
    "IMMA": 0x037,
    "QMMA": 0x07A,
    "HGMMA": 0x1F0,
    "IGMMA": 0x1F1,
    "QGMMA": 0x1F3,
}
_OPCODE_MASK = 0x1FF
HEADER_LINK = "headers"  # the folder under which a message may name a header


@functools.cache
def find_tool(name: str) -> Path:
    """Never the system's: tuning records belong to one compiler version."""
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        if (tool := Path(folder, "cu13", "bin", name)).is_file():
            return tool
    raise BuildError(
        f"{name} is not installed in this Python environment: "
        "build with ci/build-wheel, or run `pip install ./generator`"
    )


def _nvcc() -> Path:
    """PyPI has no nvcc for CUDA 12, so another compiler can be named."""
    if not (named := os.environ.get("PRECAST_NVCC")):
        return find_tool("nvcc")
    if not (Path(named).is_absolute() and shutil.which(named)):
        raise BuildError(f"PRECAST_NVCC is {named!r}: set it to nvcc's absolute path, or unset it")
    return Path(named)


@functools.cache
def compiler_version() -> str:
    """Such as 13.0.88."""
    nvcc = _nvcc()
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)\b", banner)
    if not found or (int(found[1]), int(found[2])) < _OLDEST_COMPILER:
        oldest = ".".join(map(str, _OLDEST_COMPILER))
        raise BuildError(f"{nvcc} is not nvcc {oldest} or later: correct or unset PRECAST_NVCC")
    return ".".join(found.groups())


def flags_for(source: str) -> tuple[str, ...]:
    """A source with prelude.cuh does without the header that nvcc would otherwise include."""
    lean = ("-D__CUDA_RUNTIME_H__", f"-D{_HAS_PRELUDE}") if _HAS_PRELUDE in source else ()
    return NVCC_FLAGS + lean


def tvm_file(path: str) -> Path:
    """A file or folder that TVM's package carries. Importing TVM would take seconds."""
    package = importlib.util.find_spec("tvm")
    for folder in (package and package.submodule_search_locations) or ():
        if (found := Path(folder, path)).exists():
            return found
    raise BuildError(f"the apache-tvm package lacks {path}: run `pip install ./generator`")


def compile_cubin(
    name: str,
    source: str,
    architecture: str,
    instruction: str | None,
    flags: Sequence[str] = (),
    allows_stack: bool = False,
    spill_allowance: float = 0,
    headers: Mapping[str, str] | None = None,
    header_folder: str = ".",
) -> bytes:
    """A stack frame without a spill may be allowed, since CUDA's sinf keeps one for rare inputs.

    `headers` are texts by their relative paths, and the source includes them from `header_folder`.
    """
    flags, headers = [*flags_for(source), *_FIXED_PATH, *flags], headers or {}
    if any(map(includes_cutlass, [source, *headers.values()])):
        flags += ["-I", str(tvm_file("3rdparty/cutlass/include"))]
    with tempfile.TemporaryDirectory(prefix="precast-") as folder:
        Path(folder, "kernel.cu").write_text(source, encoding="utf-8")
        if headers:
            _write_headers(Path(folder), headers, header_folder)
            flags += ["-I", HEADER_LINK]
        target = f"-gencode=arch={architecture.replace('sm_', 'compute_')},code={architecture}"
        what = f"{name} for {architecture}"
        report = _run_nvcc(what, folder, *flags, target, "kernel.cu", "-o", "kernel.cubin")
        slow = "spill" if allows_stack else "stack frame|spill"
        sizes = re.findall(rf"(\d+) bytes (?:{slow})", report)
        if any(int(size) > spill_allowance for size in sizes):
            raise SlowCodeError(
                f"{what} spills registers", f"give its schedule smaller tiles\n{report}"
            )
        if "Performance Loss" in report:
            raise SlowCodeError(
                f"ptxas made {what} slower than it was written", f"see its report\n{report}"
            )
        cubin = Path(folder, "kernel.cubin").read_bytes()
    if instruction and not count_instructions(cubin, instruction):
        raise BuildError(f"{what} lacks the matrix instruction {instruction}: fix its template")
    return cubin


def includes_cutlass(source: str) -> bool:
    return bool(re.search(r'#\s*include\s*[<"](cutlass|cute)/', source))


def _write_headers(folder: Path, headers: Mapping[str, str], searched: str) -> None:
    """nvcc hands its options to a shell, so a link with a plain name stands for `searched`."""
    for path, text in headers.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    (folder / searched).mkdir(parents=True, exist_ok=True)
    (folder / HEADER_LINK).symlink_to(searched)


def count_instructions(cubin: bytes, instruction: str) -> int:
    """Reads opcodes itself, because starting nvdisasm takes as long as compiling a kernel."""
    count = 0
    for section in ELFFile(io.BytesIO(cubin)).iter_sections("SHT_PROGBITS"):
        if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR:
            words = struct.iter_unpack("<H14x", section.data())
            count += sum(word & _OPCODE_MASK == OPCODES[instruction] for (word,) in words)
    return count


def _run_nvcc(what: str, folder: str, *arguments: str) -> str:
    # Flags from the environment would change a cubin without changing its cache key.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NVCC_")}
    environment["NVCC_CCBIN"] = shutil.which(os.environ.get("CXX") or "c++") or "gcc"
    result = subprocess.run(
        [_nvcc(), *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        errors="replace",
        preexec_fn=ending_with_this_process(),
    )
    if result.returncode:
        raise BuildError(f"nvcc failed on {what}:\n{result.stdout}{result.stderr}")
    return result.stdout + result.stderr
