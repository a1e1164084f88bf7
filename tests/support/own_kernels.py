"""Small projects with users' kernels, for tests to write and edit."""

from pathlib import Path

import tomli

from precast_build.packing.catalog import load_catalog
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support import ROOT

EXAMPLES = ROOT / "examples" / "kernels"
EXAMPLE_TABLES = {
    table["name"]: table
    for table in tomli.loads((EXAMPLES / "catalog.toml").read_text())["operator"]
}
SM_90A = ARCHITECTURES["sm_90a"]

# y = factor * x, in CUDA. Tests name the lines of these files.
SCALE = {
    "catalog.toml": """\
version = 1
architectures = ["sm_90a"]

[[operator]]
kind = "custom"
name = "scale"
dtype = "float32"
cuda = "scale.cu"
reference = "reference.py:scale"
knobs = { threads = [128, 256] }
dynamic = ["n"]
cases = [{ n = [1000, 4096] }]

[operator.operands]
x = { shape = ["n"] }
y = { shape = ["n"], role = "output" }

[operator.scalars]
factor = { dtype = "float32", default = 2.0 }

[[operator.launches]]
kernel = "scale"
grid = "ceil_div(n, threads)"
block = "threads"
arguments = ["x", "y", "n", "factor"]
""",
    "scale.cu": """\
#include "parts/times.cuh"

extern "C" __global__ void scale(const DTYPE* x, DTYPE* y, int n, float factor) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < n) y[i] = times(x[i], factor);
}
""",
    "parts/times.cuh": """\
#pragma once
__device__ inline float times(float a, float b) { return a * b; }
""",
    "reference.py": """\
def scale(x, factor):
    return x * factor
""",
}


def write_project(folder, *edits, files=SCALE):
    """Each edit is a file's name, a text in it and that text's replacement. Returns the catalog."""
    files = dict(files)
    for name, old, new in edits:
        assert old in files.setdefault(name, ""), (name, old)
        files[name] = files[name].replace(old, new, 1)
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
    return Path(folder, "catalog.toml")


def only_request(catalog):
    (request,) = load_catalog(catalog).requests
    return request


def offered(request):
    return request.search(SM_90A, {}).offered(request.cases[0])


def compile_first(catalog):
    """The cubin of the first variant, made in this process and without the cache."""
    (program,) = offered(only_request(catalog))[0].programs
    return program.compile(program.emit(), SM_90A)
