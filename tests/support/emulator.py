"""Runs emitted CUDA on the CPU, by its launch facts, in a child process.

Each array ends at a page that may not be touched, so an access beyond it ends that process.
"""

import ctypes
import importlib.util
import mmap
import os
import re
import subprocess
from pathlib import Path

import numpy as np

from precast_build.emit import toolchain
from precast_build.expression import evaluate

_PTX_FUNCTIONS = Path(toolchain.__file__).with_name("functions.cuh")


class Emulator:
    def __init__(self, modules, folder):
        """Compiles them together, since CUDA's headers take longer than the kernels."""
        self._modules = modules
        source = "".join(_for_the_host(module, n) for n, module in enumerate(modules))
        (folder / "kernels.cc").write_text(f'#include "emulator.h"\n{source}')
        cuda = Path(*importlib.util.find_spec("nvidia.cu13").submodule_search_locations)
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-w", "-shared", "-fPIC"]
        command += [
            "-fno-gnu-unique",
            "-fsanitize=alignment,bounds",
            "-fsanitize-undefined-trap-on-error",
        ]
        command += ["-I", cuda / "include", "-I", Path(__file__).parent]
        subprocess.run([*command, "kernels.cc", "-o", "kernels.so"], cwd=folder, check=True)
        self._library = ctypes.CDLL(folder / "kernels.so")

    def run(self, module, variables, operands, shape, dtype):
        """Returns y. An operand that is None has the address 0."""
        scratch = -(-evaluate(module.scratch, variables) // 16) * 16
        arrays = {name: _guarded(array) for name, array in operands.items() if array is not None}
        arrays["y"] = _guarded(np.full(shape, np.nan, dtype))
        arrays["scratch"] = _guarded(np.full(scratch, 0xFF, np.uint8))
        variables = variables | dict.fromkeys(operands, 0)
        variables |= {name: array.ctypes.data for name, array in arrays.items()}
        if (child := os.fork()) == 0:
            try:
                for launch in module.launches:
                    self._launch(self._modules.index(module), launch, variables)
                os._exit(0)
            finally:
                os._exit(2)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0, f"{module.launches[0].symbol} ended with status {status}"
        return arrays["y"].copy()

    def _launch(self, number, launch, variables):
        postfix = [*launch.grid, *(argument.value for argument in launch.arguments)]
        values = (ctypes.c_int64 * len(postfix))(*(evaluate(p, variables) for p in postfix))
        getattr(self._library, f"launch_{number}_{launch.symbol}")(values)


def _for_the_host(module, number):
    source = module.source.replace(_PTX_FUNCTIONS.read_text(), "").replace('extern "C" ', "")
    source = re.sub(r"#include <.*>", "", source)
    source = re.sub(
        r"extern __shared__ .* (\w+)\[\];", r"unsigned char* \1 = emulator::dynamic_shared;", source
    )
    source = re.sub(r"__shared__ (alignas\(\d+\))?", r"\1 static", source)
    for launch in module.launches:
        signature = re.search(rf"{launch.symbol}\((.*)\) {{", source)[1].split(", ")
        types = ["int32" if part.startswith("int ") else "int64" for part in signature]
        assert types == [argument.type for argument in launch.arguments]
        values = ", ".join(f"emulator::Argument{{v[{3 + n}]}}" for n in range(len(types)))
        source += f"""extern "C" void launch_{number}_{launch.symbol}(const long long* v) {{
            emulator::launch([=] {{ {launch.symbol}({values}); }}, dim3(v[0], v[1], v[2]),
                             {launch.threads}, {launch.shared_bytes}); }}\n"""
    return f"namespace module{number} {{\nusing std::max, std::min;\n{source}}}\n"


def _guarded(array):
    """A copy that a child process shares, aligned to 16 bytes and no more."""
    size = -(-array.nbytes // 16) * 16
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF  # a NaN in every type
    guard = ctypes.c_void_p(memory.ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[end - size :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
