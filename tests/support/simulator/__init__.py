"""Compiles CUTLASS variants for the CPU, and runs them there by their own launch expressions."""

import ctypes
import importlib.util
import os
import subprocess
from pathlib import Path

import numpy as np

from precast_build.operators.products import cutlass
from precast_build.spec.expression import evaluate
from precast_build.targets.cuda import toolchain

_HERE = Path(__file__).parent
_HEADERS = [
    Path(cutlass.__file__).with_name(f"{n}.cuh") for n in ("common", "iterators", "multiply", "add")
]


def compile_for_cpu(source, folder, *flags):
    return ctypes.CDLL(str(build_library(source, folder, *flags)))


def build_library(source, folder, *flags):
    (folder / "kernels.cc").write_text(source)
    cuda = Path(*importlib.util.find_spec("nvidia.cu13").submodule_search_locations, "include")
    includes = (_HERE, toolchain.tvm_file("3rdparty/cutlass/include"), cuda, cuda / "cccl")
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++17",
        "-w",
        "-fpermissive",
        "-shared",
        "-fPIC",
    ]
    command += [f"-I{path}" for path in includes]
    subprocess.run([*command, *flags, "kernels.cc", "-o", "kernels.so"], cwd=folder, check=True)
    return folder / "kernels.so"


class Simulator:
    def __init__(self, variants, folder):
        programs = {p.kernel_name: p for variant in variants for p in variant.programs}
        parts = ['#include "simulator.h"', *(f'#include "{path}"' for path in _HEADERS)]
        for name, program in programs.items():
            source = program.emit().source
            parts += [
                f"namespace in_{name} {{",
                source[source.index("\nusing Element = ") :],  # what follows the headers
                f'extern "C" int launch_{name}(int64_t* facts, uintptr_t* bounds, int count) {{',
                f"  return simulator::launch({name}, facts, bounds, count);\n}}}}",
            ]
        self._library = compile_for_cpu("\n".join(parts), folder)

    def run(self, variant, case, arrays):
        """`arrays` are the operands by name. Returns the number of faults."""
        variables = case.variables() | dict(variant.constants)
        modules = [program.emit() for program in variant.programs]
        scratch_bytes = max(evaluate(module.scratch, variables) for module in modules)
        scratch = np.full(scratch_bytes // 4 + 1, np.nan, np.float32)
        addresses = {"bias": 0, "operand": 0, "scratch": scratch.ctypes.data}
        addresses |= {name: array.ctypes.data for name, array in arrays.items()}
        bounds = np.array(
            [(addresses[n], addresses[n] + arrays[n].nbytes) for n in ("x", "weight")]
        )
        faults = 0
        for module in modules:
            (launch,) = module.launches
            facts = [launch.grid[0], launch.grid[2], launch.cluster[2], launch.threads]
            facts += [launch.shared_bytes, *(argument.value for argument in launch.arguments)]
            values = np.array(
                [addresses[f] if f in addresses else evaluate(str(f), variables) for f in facts]
            )
            function = getattr(self._library, f"launch_{launch.symbol}")
            faults += function(values.ctypes, bounds.ctypes, len(bounds))
        return faults + (not np.isnan(scratch[-1]))
