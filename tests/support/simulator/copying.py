"""Runs the kernels that copy weights on the CPU, behind the runtime's own `Copier`."""

import numpy as np

from precast._operators.routines import copying
from precast_build.operators.products.copying import Copying
from precast_build.spec import copies
from support.simulator import compile_for_cpu

_PRELUDE = """#include "dlight.h"
inline float __uint_as_float(unsigned bits) { return reinterpret_cast<float&>(bits); }
"""
_CHECKS = ("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error")


class _Binding:
    def __init__(self, library, launch, signature, log):
        self._function = getattr(library, f"launch_{launch.symbol}")
        self._launch, self._log = launch, log
        self._names = [scalar.name for scalar in signature.scalars]

    def run(self, values, workspace, workspace_bytes, stream):
        given, launch = dict(zip(self._names, values, strict=True)), self._launch
        facts = [given[launch.grid[0]], 1, 1, launch.threads, 0]
        facts += [given[argument.value] for argument in launch.arguments]
        assert self._function(np.array(facts, np.int64).ctypes) == 0
        self._log.append(launch.symbol)


def simulated_copier(folder):
    """Its `launches` lists the kernels that have run."""
    module = Copying().emit()
    source = _PRELUDE + module.source.replace("__shared__", "static")
    for launch in module.launches:
        source += f"""extern "C" int launch_{launch.symbol}(const int64_t* facts) {{
            block_shape = {{{launch.threads}, 1, 1}};
            return simulator::launch({launch.symbol}, facts, nullptr, 0); }}\n"""
    library, log = compile_for_cpu(source, folder, *_CHECKS), []
    one, many = module.launches
    copier = copying.Copier(
        _Binding(library, one, copies.ONE, log), _Binding(library, many, copies.MANY, log)
    )
    copier.launches = log
    return copier
