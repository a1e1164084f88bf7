"""Runs the modules that TVM emits on the CPU, by their launch facts, in a child process.

Each array ends at a page that may not be touched, so an access beyond it ends that process.
"""

import ctypes
import mmap
import os
import re
import struct
from pathlib import Path

import numpy as np

from precast_build.spec.expression import evaluate
from precast_build.targets.cuda import toolchain
from support.simulator import compile_for_cpu

_PTX_FUNCTIONS = Path(toolchain.__file__).with_name("functions.cuh")
_ARGUMENT_TYPES = {"int": "int32", "float": "float32", "double": "float64"}
_CHECKS = ("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error")


class Simulator:
    def __init__(self, modules, folder):
        """Compiles them together, since CUDA's headers take longer than the kernels."""
        source = "".join(_for_the_cpu(module, n) for n, module in enumerate(modules))
        cutlass = (line for m in modules for line in re.findall("#include <cutlass/.*\n", m.source))
        source = f'#include "dlight.h"\n{"".join(dict.fromkeys(cutlass))}{source}'
        self._library = compile_for_cpu(source, folder, *_CHECKS)

    def run(self, module, variables, operands, shape, dtype):
        """Returns y. An operand that is None has the address 0."""
        operands = operands | {"y": np.full(shape, np.nan, dtype)}
        return self.run_on(module, variables, operands)["y"]

    def run_on(self, module, variables, operands):
        """Returns copies of the operands, as the kernels leave them."""
        arrays = {name: _guarded(array) for name, array in operands.items() if array is not None}
        arrays["scratch"] = _guarded(np.full(evaluate(module.scratch, variables), 0xFF, np.uint8))
        variables = variables | dict.fromkeys(operands, 0)
        variables |= {name: array.ctypes.data for name, array in arrays.items()}
        if (child := os.fork()) == 0:
            try:
                os._exit(any(self._launch(launch, variables) for launch in module.launches))
            finally:
                os._exit(2)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0, f"{module.launches[0].symbol} ended with status {status}"
        return {name: array.copy() for name, array in arrays.items()}

    def _launch(self, launch, variables):
        """Returns the number of faults."""
        x, y, z = launch.grid
        threads = "{} {} * {} *".format(*launch.block)
        facts = [*launch.block, y, x, z, 1, threads, launch.shared_bytes]
        values = [evaluate(str(fact), variables) for fact in facts]
        for argument in launch.arguments:
            if argument.type.startswith("float"):
                values += struct.unpack("q", struct.pack("d", variables[argument.value]))
            else:
                values.append(evaluate(argument.value, variables))
        return getattr(self._library, f"launch_{launch.symbol}")(np.array(values).ctypes)


def _for_the_cpu(module, number):
    source = module.source.replace(_PTX_FUNCTIONS.read_text(), "").replace('extern "C" ', "")
    source = re.sub(r"#include <.*>", "", source)
    source = re.sub(r"extern __shared__ .* (\w+)\[\];", r"char* \1 = shared_memory;", source)
    source = re.sub(r"__shared__ (alignas\(\d+\))?", r"\1 static ", source)
    for launch in module.launches:
        signature = re.search(rf"{launch.symbol}\((.*)\) {{", source)[1].split(", ")
        types = [_ARGUMENT_TYPES.get(part.split()[0], "int64") for part in signature]
        assert types == [argument.type for argument in launch.arguments]
        source += f"""extern "C" int launch_{launch.symbol}(const int64_t* facts) {{
            int faults = 0;
            const uintptr_t anywhere[] = {{0, UINTPTR_MAX}};
            block_shape = {{unsigned(facts[0]), unsigned(facts[1]), unsigned(facts[2])}};
            for (blockIdx.y = 0; blockIdx.y < facts[3]; ++blockIdx.y)
                faults += simulator::launch({launch.symbol}, facts + 4, anywhere, 1);
            return faults; }}\n"""
    return f"namespace module{number} {{\nusing std::max, std::min;\n{source}}}\n"


def _guarded(array):
    """A copy that a child process shares, at an address that is a multiple of 16."""
    size = -(-array.nbytes // 16) * 16
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF  # a NaN in every type
    guard = ctypes.c_void_p(memory.ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[end - size :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
