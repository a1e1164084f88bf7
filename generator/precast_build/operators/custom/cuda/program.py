"""A user's CUDA file with one value for each knob: its source, and the mistakes in it."""

from __future__ import annotations

import io
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.elffile import ELFFile

from precast_build.core.cache import digest
from precast_build.core.errors import BuildError, SlowCodeError
from precast_build.core.program import Module, Program, Target
from precast_build.operators.custom.cuda.includes import Sources
from precast_build.operators.custom.cuda.launches import Passed, WrittenLaunch
from precast_build.operators.custom.names import Value, Values, described
from precast_build.operators.custom.tvm import DefinitionError
from precast_build.spec.dtypes import OPERAND_BYTES
from precast_build.targets.cuda import toolchain

C_TYPES = {
    "bool": "bool",
    **{dtype: f"{dtype}_t" for dtype in OPERAND_BYTES if "int" in dtype},
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
_HEADERS = {
    "float8_e4m3fn": "cuda_fp8.h",
    "float8_e5m2": "cuda_fp8.h",
    "float16": "cuda_fp16.h",
    "bfloat16": "cuda_bf16.h",
}
_PARAMETERS = Path(__file__).with_name("parameters.cuh")
_FOLDER = "user"  # under which the compiler sees the user's files
_CHECKS = "precast-checks"  # the file in which the compiler finds a mismatch of parameters
_OWN_FOLDERS = f"(?:{_FOLDER}|{toolchain.HEADER_LINK})/"
_DIGITS = 8

# The two forms of a compiler's complaint: `a.cu(3): error: ...` and `a.cu:3:10: error: ...`.
_COMPLAINT = re.compile(
    r"^(?P<file>[^\n]+?)(?:\((?P<line>\d+)\)|:(?P<other_line>\d+)(?::\d+)?): "
    r"(?:fatal |catastrophic )?error(?: #[\w-]+)?: (?P<text>.*(?:\n +.*)*)",
    re.MULTILINE,
)
_LEFT_OPEN = re.compile(r"At end of source: error: (.*)\n(.*?): note .*: to match this")
_OWN_PLACE = re.compile(
    rf"at line (?P<line>\d+) of \"?(?P<file>{_OWN_FOLDERS}[^\n\"]+)|"
    rf"from (?P<other_file>{_OWN_FOLDERS}[^\n]+?):(?P<other_line>\d+)"
)


@dataclass(frozen=True)
class CudaProgram(Program):
    operator: str
    sources: Sources
    attributes: Values
    knobs: Values
    launches: tuple[WrittenLaunch, ...]
    scratch: str
    aligned: tuple[str, ...]  # the operands whose addresses `requires` looks at
    flags: tuple[str, ...]
    allows_spills: bool

    @property
    def variant_name(self) -> str:
        words = "_".join(f"{name}{value}" for name, value in self.knobs) or "cuda"
        return words.replace("-", "m").replace(".", "p").replace("+", "")

    @property
    def name(self) -> str:
        attributes = digest(described(self.attributes))[:_DIGITS]
        return f"{self.operator}_{self.variant_name}_{attributes}"

    def emit(self) -> Module:
        values = (*self.attributes, *self.knobs)
        types = {value for _, value in values if isinstance(value, str)}
        types |= {a.operand.dtype for item in self.launches for a in item.arguments if a.operand}
        headers = ["stdint.h", *sorted({_HEADERS[name] for name in types & _HEADERS.keys()})]
        # The image's key and the records' hash are made from this text, so it covers the headers.
        own_headers = digest(*(part for header in self.sources.headers for part in header))
        lines = [
            *(f"#include <{header}>" for header in headers),
            _PARAMETERS.read_text(),
            f"// The hash of its own headers is {own_headers}.",
            *["// It may spill registers."] * self.allows_spills,
            *(f"#define {name.upper()} {_as_c(value)}" for name, value in values),
            f"#line 1 {_quoted(f'{_FOLDER}/{self.sources.main}')}",
            self.sources.text,
            f'\n#line 1 "{_CHECKS}"',
            *(f"static_assert({test});" for test, _, _ in self._checks()),
        ]
        launches = [launch.as_launch() for launch in self.launches]
        return Module("\n".join(lines) + "\n", launches, self.scratch, self.flags)

    def compile(self, module: Module, target: Target) -> bytes:
        """A mistake in the file ends the build. Only a lack of resources lets another knob try."""
        main_folder = Path(_FOLDER, self.sources.main).parent
        try:
            cubin = toolchain.compile_cubin(
                self.name,
                module.source,
                target.name,
                instruction=None,
                flags=module.flags,
                allows_stack=True,
                spill_allowance=math.inf if self.allows_spills else 0,
                headers={f"{_FOLDER}/{path}": text for path, text in self.sources.headers},
                header_folder=str(main_folder),
            )
        except SlowCodeError as error:
            advice = error.advice.replace(
                "give its schedule smaller tiles", "use fewer, or write `allow_spills = true`"
            )
            raise SlowCodeError(error.cause, advice) from None
        except BuildError as error:
            if "uses too much" in str(error):
                raise
            raise DefinitionError(self._explained(str(error), target)) from None
        self._check_symbols(cubin)
        return cubin

    def _checks(self) -> Iterator[tuple[str, str, str]]:
        """Each test of the kernels' parameters, with its kernel and the message if it fails."""
        for launch in self.launches:
            name, count = launch.kernel, len(launch.arguments)
            listed = ", ".join(item.words for item in launch.arguments)
            yield (
                f"precast_parameters::count<decltype({name})> == {count}",
                name,
                f"{name} must be a kernel with {count} parameters, since the catalog passes it "
                f"{listed or 'nothing'}",
            )
            for index, argument in enumerate(launch.arguments):
                parameter = f"precast_parameters::at<{index}, decltype({name})>"
                for test, demand in self._demands(argument, parameter):
                    yield (
                        f"precast_parameters::{test}",
                        name,
                        f"parameter {index + 1} of {name} gets `{argument.words}`, {demand}",
                    )

    def _demands(self, argument: Passed, parameter: str) -> Iterator[tuple[str, str]]:
        if operand := argument.operand:
            element = C_TYPES[operand.dtype]
            yield (
                f"points_to<{parameter}, {element}>",
                f"so it must be a pointer to {element}, to void or to a vector",
            )
            if operand.name not in self.aligned:
                alignment = max(operand.alignment, OPERAND_BYTES[operand.dtype])
                yield (
                    f"alignment<{parameter}> <= {alignment}",
                    f"which is aligned to only {alignment} bytes; raise that operand's `alignment`",
                )
        elif argument.is_address:
            yield f"is_pointer<{parameter}>", "so it must be a pointer"
        else:
            demand = f"so its type must be {C_TYPES[argument.type]}"
            if argument.type == "int32":
                demand += f'; for an int64_t, pass "int64({argument.words})"'
            yield f"holds<{parameter}, {C_TYPES[argument.type]}>", demand

    def _explained(self, output: str, target: Target) -> str:
        """The compiler's first complaint, at its place in the user's files."""
        setting = described((*self.attributes, *self.knobs))
        context = f"(for {target.name}{', with ' if setting else ''}{setting})"
        complaint = _COMPLAINT.search(_LEFT_OPEN.sub(r"\2: error: \1 to match this", output))
        if complaint is None:  # ptxas knows no line of the source.
            details = output.partition("\n")[2].strip()
            return f"{self._shown(self.sources.main)}: nvcc refused it {context}:\n{details}"
        file, line = complaint["file"], int(complaint["line"] or complaint["other_line"])
        text = complaint["text"].rstrip()
        if file == _CHECKS:
            return self._mismatch(line, text)
        if not re.match(_OWN_FOLDERS, file):
            text = f"in {Path(file).name}:{line}: {text}"
            place = _OWN_PLACE.search(output)
            if place is None:
                macros = ", ".join(name.upper() for name, _ in (*self.attributes, *self.knobs))
                advice = f"\nIf it uses one of the names {macros}, rename that." if macros else ""
                return f"{self._shown(self.sources.main)}: {text}\n{context}{advice}"
            file = place["file"] or place["other_file"]
            line = int(place["line"] or place["other_line"])
        folder, _, path = file.partition("/")
        if folder != _FOLDER:
            path = str(Path(self.sources.main).parent / path)
        return f"{self._shown(path)}:{line}: {text}\n{context}"

    def _mismatch(self, line: int, complaint: str) -> str:
        checks = list(self._checks())
        if line > len(checks):
            return f"{self._shown(self.sources.main)}: {complaint}; is a bracket left open?"
        _, kernel, message = checks[line - 1]
        if not complaint.startswith("static assertion failed"):
            cause = complaint.partition("\n")[0]
            message = (
                f"the catalog launches {kernel}, which must be one function at the top level that "
                f'is declared `extern "C" __global__` ({cause})'
            )
        return f"{self._place_of(kernel)}: {message}"

    def _check_symbols(self, cubin: bytes) -> None:
        sections = {section.name for section in ELFFile(io.BytesIO(cubin)).iter_sections()}
        for launch in self.launches:
            if f".nv.constant0.{launch.kernel}" not in sections:  # which holds its parameters
                raise DefinitionError(
                    f"{self._place_of(launch.kernel)}: the compiled file has no kernel called "
                    f'{launch.kernel}; define it as `extern "C" __global__`'
                )

    def _place_of(self, kernel: str) -> str:
        for path, text in ((self.sources.main, self.sources.text), *self.sources.headers):
            if found := re.search(rf"^(?![ \t]*//).*\b{kernel}\s*\(", text, re.MULTILINE):
                line = text.count("\n", 0, found.start()) + 1
                return f"{self._shown(path)}:{line}"
        return self._shown(self.sources.main)

    def _shown(self, path: str) -> str:
        return os.path.normpath(Path(self.sources.top, path))


def _as_c(value: Value) -> str:
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, str):
        return C_TYPES.get(value, value)
    return f"({value!r})" if value < 0 else repr(value)


def _quoted(path: str) -> str:
    escaped = path.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'
