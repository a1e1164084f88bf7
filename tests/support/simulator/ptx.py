"""Compiles templates for the CPU, where each PTX instruction becomes a function of ptx.h.

The fake driver then runs them. An access faults if it is unaligned, outside every allocation, or
ahead of the wait for the previous kernel.
"""

import re

from precast_build.targets.cuda.ir import AWAIT_PREVIOUS_KERNEL
from support.simulator import build_library

_STORED = {"b32": "uint32_t", "f32": "float", "s32": "int32_t", "s64": "int64_t"}
_STORED |= {f"u{bits}": f"uint{bits}_t" for bits in (8, 16, 32)}
_INSTRUCTION = re.compile(r'asm(?: volatile)?\("([\w.]+) [^"]*"(.*)\);')
_BALLOT = re.compile(r'asm volatile\("\{[^"]* vote\.sync\.ballot[^"]*"(.*)\);')


def compile_kernels(modules, folder, driver):
    """Gives the path of a library whose `simulate` is for the driver's `fake_imitate`."""
    parts = ['#include "ptx.h"']
    for number, module in enumerate(modules):
        parts += [f"namespace module{number} {{", _for_the_cpu(module.source)]
        for symbol in (launch.symbol for launch in module.launches):
            function = f"[](const int64_t* arguments) {{ ptx::call({symbol}, arguments); }}"
            parts.append(f'const auto has_{symbol} = ptx::kernels["{symbol}"] = {function};')
        parts.append("}")
    library = ["-Wl,--no-as-needed", driver / "libcuda.so.1", f"-Wl,-rpath,{driver}"]
    return build_library("\n".join(parts), folder, *library)


def _for_the_cpu(source):
    source = source.partition("#define ushort unsigned short\n#endif")[2]  # after TVM's headers
    source = source.replace(AWAIT_PREVIOUS_KERNEL, "\n").replace('extern "C" ', "")
    source = re.sub(r"extern __shared__ .* (\w+)\[\];", r"char* \1 = shared_memory;", source)
    source = _BALLOT.sub(r'asm("ballot %0, %1, %2;"\1);', source)
    return _INSTRUCTION.sub(
        _as_call, source.replace("alignas(64) ", "").replace("__forceinline__", "")
    )


def _as_call(found):
    name, *modifiers = found[1].split(".")
    operands = re.findall(r"\((\w+)\)", found[2])
    if name not in ("ld", "st"):
        return f"ptx::{'_'.join([name, *modifiers])}({', '.join(operands)});"
    operands.sort(key=lambda operand: operand != "__addr")
    return f"ptx::{name}<{_STORED[modifiers[-1]]}>({', '.join(operands)});"
