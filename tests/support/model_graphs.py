"""Small models, written by hand as the lists of calls that `precast-build compile` takes."""

import numpy as np

from precast_build.commands.compiling.assembly import assemble
from precast_build.spec import model_graph
from precast_build.spec.model_graph import Buffer, Call, Dimension, Graph, Port, View
from support.small_classifier import HIDDEN, IMAGE, WEIGHTS

BATCH = Dimension("batch", 1, 200, 8)

_FUNCTIONS = """
from tvm import te

def dense(x, weight, bias, scale, m, n, k):
    r = te.reduce_axis((0, k))
    sums = te.compute((m, n), lambda i, j: te.sum(x[i, r] * weight[r, j], axis=r))
    return te.compute((m, n), lambda i, j: sums[i, j] * scale + bias[j])

def turned(x, n, k):
    return te.compute((k, n), lambda i, j: x[j, i])

def added(x, other, n):
    return te.compute((n,), lambda i: x[i] + other[i])
"""
# The fake driver imitates this kernel.
_TWICE = """
extern "C" __global__ void twice(int n, const float* x, float* y) {
  const int i = blockIdx.x * 128 + threadIdx.x;
  if (i < n) y[i] = 2 * x[i];
}
"""
_CATALOG = """
[[operator]]
kind = "custom"
name = "dense"
dtype = "float32"
function = "functions.py:dense"
dynamic = ["m", "n", "k"]
cases = [{ m = 8, n = 16, k = 24 }]
scalars = { scale = { dtype = "float32", default = 1.0 } }
[operator.operands]
x = { shape = ["m", "k"] }
weight = { shape = ["k", "n"] }
bias = { shape = ["n"] }
y = { shape = ["m", "n"], role = "output" }

[[operator]]
kind = "custom"
name = "turned"
dtype = "float32"
function = "functions.py:turned"
dynamic = ["n", "k"]
cases = [{ n = 16, k = 24 }]
operands = { x = { shape = ["n", "k"] }, y = { shape = ["k", "n"], role = "output" } }

[[operator]]
kind = "custom"
name = "added"
dtype = "float32"
function = "functions.py:added"
dynamic = ["n"]
cases = [{ n = 128 }]
[operator.operands]
x = { shape = ["n"] }
other = { shape = ["n"] }
y = { shape = ["n"], role = "output" }

[[operator]]
kind = "custom"
name = "twice"
dtype = "float32"
cuda = "twice.cu"
reference = "references.py:twice"
dynamic = ["n"]
cases = [{ n = 128 }]
operands = { x = { shape = ["n"] }, y = { shape = ["n"], role = "output" } }
launches = [{ kernel = "twice", grid = "ceil_div(n, 128)", block = 128, arguments = ["n", "x", "y"] }]
"""  # noqa: E501
CHECK_CATALOG = """
version = 1
architectures = ["sm_90a"]

[[operator]]
kind = "formula"
name = "copy"
dtype = "bool"
sizes = ["s0"]
inputs = [["bool", "s0"]]
axes = ["s0"]
windows = []
steps = [["index", "0", "i0", "1"], ["load", "0", "v0"]]
check = true
"""


def write_catalog(folder, architectures):
    (folder / "functions.py").write_text(_FUNCTIONS)
    (folder / "twice.cu").write_text(_TWICE)
    (folder / "references.py").write_text("def twice(x):\n    return 2 * x\n")
    path = folder / model_graph.CATALOG_FILE
    path.write_text(f"version = 1\narchitectures = {architectures!r}\n{_CATALOG}")
    return path


class Sketch:
    """Collects a graph. A method that makes a buffer gives its name."""

    def __init__(self, *dimensions):
        self.dimensions, self.inputs, self.outputs = dimensions, [], []
        self.buffers, self.calls, self.content = {}, [], b""
        self.returns = model_graph.ARRAY

    def buffer(self, name, *shape, dtype="float32", start=None):
        count = " ".join(["1", *(f"{axis} *" for axis in shape)])
        self.buffers[name] = Buffer(dtype, count, start)
        return name

    def input(self, name, *shape, dtype="float32"):
        self.inputs.append(Port(name, name, tuple(map(str, shape))))
        return self.buffer(name, *shape, dtype=dtype)

    def output(self, name, *shape):
        self.outputs.append(Port(name, name, tuple(map(str, shape))))

    def constant(self, name, values):
        self.buffer(name, values.size, dtype=values.dtype.name, start=len(self.content))
        self.content += values.tobytes()
        return name

    def call(self, operator, sizes, scalars=None, targets=("cpu", "cuda"), **operands):
        """It is named after the buffer of `y`."""
        views = {key: View(v) if isinstance(v, str) else v for key, v in operands.items()}
        sizes = {key: str(value) for key, value in sizes.items()}
        name = views["y"].buffer
        self.calls.append(Call((name,), operator, {}, sizes, views, scalars or {}, targets))
        return name

    def twice(self, name, x):
        """The two targets have different operators for it."""
        sizes = {"n": self.buffers[x].count}
        self.buffer(name, sizes["n"])
        self.call("added", sizes, targets=("cpu",), x=x, other=x, y=name)
        return self.call("twice", sizes, targets=("cuda",), x=x, y=name)

    def add(self, name, x, other):
        count = self.buffers[x].count
        return self.call("added", {"n": count}, x=x, other=other, y=self.buffer(name, count))

    def dense(self, name, x, weight, bias, **scalars):
        """The weight is turned first, which needs only a constant."""
        n, k = weight.shape
        stored, turned = (
            self.constant(f"{name}.weight", weight),
            self.buffer(f"{name}.turned", k, n),
        )
        self.call("turned", {"n": n, "k": k}, x=stored, y=turned)
        operands = {"x": x, "weight": turned, "bias": self.constant(f"{name}.bias", bias)}
        sizes = {"m": "batch", "n": n, "k": k}
        return self.call("dense", sizes, scalars, **operands, y=self.buffer(name, "batch", n))

    def check(self, name, flags, failure):
        """It needs the operator of CHECK_CATALOG, and a vector of bools with `batch` elements."""
        operands = {"input0": View(flags), "y": View(self.buffer(name, "batch", dtype="bool"))}
        self.calls.append(Call((name,), "_copy", {}, {"s0": "batch"}, operands, failure=failure))

    def write_folder(self, folder):
        ports = tuple(self.inputs), tuple(self.outputs)
        graph = Graph(self.dimensions, *ports, self.buffers, tuple(self.calls), self.returns)
        (folder / model_graph.GRAPH_FILE).write_text(model_graph.graph_text(graph))
        (folder / model_graph.CONSTANTS_FILE).write_bytes(self.content)

    def write(self, path, pack, targets=("cpu", "cuda"), **stages):
        """`stages` has `cuts` and `devices`, if there are several. It gives the file's index."""
        self.write_folder(path.parent)
        each = [[device] for device in stages.get("devices", ())] or [targets]
        return assemble(path.parent, pack, stages.get("cuts", ()), each, path)


def classifier():
    """The model of small_classifier.py."""
    sketch = Sketch(BATCH)
    hidden = sketch.dense("hidden", sketch.input("image", "batch", *IMAGE), *WEIGHTS["hidden"])
    features = sketch.add("features", sketch.twice("doubled", hidden), hidden)
    sketch.dense("logits", features, *WEIGHTS["logits"], scale=0.25)
    sketch.output("logits", "batch", len(WEIGHTS["logits"][1]))
    sketch.output("features", "batch", HIDDEN)
    sketch.returns = model_graph.DICT
    return sketch


def doubling(times, width=4):
    """It doubles x so many times, and the fake driver computes all of it."""
    sketch = Sketch(BATCH)
    value = sketch.input("x", "batch", width)
    for step in range(times):
        value = sketch.twice(f"step{step}", value)
    sketch.output(value, "batch", width)
    return sketch


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
