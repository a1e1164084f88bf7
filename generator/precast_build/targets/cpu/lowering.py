"""Runs TVM's LLVM backend: from a function to LLVM's text, and from that text to object code."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build

from precast_build.targets.cpu.architectures import InstructionSet

_ADDRESS = re.compile(r'(?<=!")0x[0-9a-f]+')
# Hand-written kernels are vectorised and unrolled already. LLVM would only make them larger.
_AS_WRITTEN = (
    "-vectorize-loops:bool=false",
    "-unroll-runtime:bool=false",
    "-unroll-threshold:uint=0",
    "-unswitch-threshold:int=0",
)


def target_of(instructions: InstructionSet, is_as_written: bool) -> Any:
    options = {
        "kind": "llvm",
        "mtriple": f"{instructions.machine}-linux-gnu",
        "mcpu": instructions.model,
        "mattr": list(instructions.features),
    }
    return tvm.target.Target(options | ({"cl-opt": list(_AS_WRITTEN)} if is_as_written else {}))


def llvm_text(function: Any, target: Any) -> str:
    """`function` takes only pointers and numbers, and has only flat buffers."""
    module = tvm.IRModule({function.attrs["global_symbol"]: function.with_attr("target", target)})
    module = tirx.transform.LowerIntrin()(module)
    text = str(codegen_build(module, target).inspect_source("ll"))
    # TVM names each buffer's memory after an address in this process, which never repeats.
    numbers: dict[str, int] = {}
    return _ADDRESS.sub(lambda found: f"buffer{numbers.setdefault(found[0], len(numbers))}", text)


def object_code(text: str) -> bytes:
    """The text names its own target. TVM reads and writes only files."""
    with tempfile.TemporaryDirectory(prefix="precast-") as folder:
        source, code = Path(folder, "kernel.ll"), Path(folder, "kernel.o")
        source.write_text(text, encoding="utf-8")
        tvm.runtime.load_module(str(source)).write_to_file(str(code))
        return code.read_bytes()
