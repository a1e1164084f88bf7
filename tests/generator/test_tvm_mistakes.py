"""A mistake in a user's TVM function gets one line, which starts with its file and line."""

import sys
import textwrap

import pytest

from precast_build.core.errors import BuildError
from precast_build.operators.custom.tvm import Definition, DefinitionError
from precast_build.operators.custom.tvm.program import FunctionProgram
from precast_build.targets.cuda import intrinsics
from support.tvm_cases import signature_of

SIGNATURE = signature_of("x float16[m, n]; out y float16[m, n]", ["m", "n"], [("eps", "float32")])
IMPORTS = "import math\nfrom tvm import te\nfrom tvm.script import tirx as T\n"
BUFFERS = 'x: T.Buffer((m, n), "float16"), y: T.Buffer((m, n), "float16")'
LOOPS = "for i, j in T.grid(m, n):\n    "
THREADS = "T.device_entry()\ni = T.cta_id([m])\nj = T.thread_id([32])\n"
COPY = "y[i, j] = x[i, j]"


def script(body, parameters=BUFFERS):
    """Its body starts on line 7."""
    decorator = "T.prim_func" if "device_entry" in body else "T.prim_func(s_tir=True)"
    lines = ["def f(m, n):", f"    @{decorator}", f"    def main({parameters}):"]
    return "\n".join([*lines, textwrap.indent(body, " " * 8), "    return main"])


def emit(text, is_scheduled=False, **options):
    definition = Definition("k/a.py", text, "f", SIGNATURE, is_scheduled=is_scheduled, **options)
    return FunctionProgram(definition, "scheduled" if is_scheduled else "default").emit()


def message(text, **options):
    with pytest.raises(DefinitionError) as caught:
        emit(text, **options)
    assert "\n" not in str(caught.value) and not isinstance(caught.value, BuildError)
    return str(caught.value)


HALF_SUM = """def f(x, n):
    k = te.reduce_axis((0, n))
    sums = te.compute(x.shape[:1], lambda i: te.sum(x[i, k], axis=k), name="sums")
    return te.compute(x.shape, lambda i, j: sums[i])"""
ROW_SUMS = """def f(x, m, n):
    k = te.reduce_axis((0, n))
    sums = te.compute((m,), lambda i: te.sum(x[i, k].astype("float32"), axis=k, {}))
    return te.compute(x.shape, lambda i, j: sums[i].astype(x.dtype))"""
UNSCHEDULED = [
    (ROW_SUMS.format("where=k <= i"), 4, "reduces with `where`, which TVM would ignore"),
    (ROW_SUMS.format("init=T.float32(5)"), 4, "reduces with `init`, which TVM would ignore"),
    ("from tvm import topi\ndef f(x): return topi.cumsum(x, 1)", 5, "with te.extern or te.scan"),
    ("def f(x:", 4, "never closed"),
    ("import nothing", 4, "No module named 'nothing'"),
    ("def g(x): pass", 1, "defines no f"),
    ("f = 3", 4, "must be a Python function or a PrimFunc"),
    ("def f(z): pass", 4, "takes z, which the catalog does not give it: choose among x, eps, m, n"),
    ("def f(x): pass", 4, "a tensor for each of y"),
    ("def f(x): return x, x", 4, "a tensor for each of y"),
    ("def f(x): return x.astype('float32')", 4, "float32[m, n], but the catalog says float16[m"),
    ("def f(x, m): return te.compute((m, 4), x.__call__)", 4, "returns y as float16[m, 4]"),
    ("def f(x):\n    return te.compute(x.shape, lambda i, j: x[i])", 5, "provide 2 index"),
    ("def f(n):\n    math.sqrt(n)", 5, "(m, n) are TVM variables"),
    ("def f(n):\n    range(n)", 5, "(m, n) are TVM variables"),
    ("def f(n):\n    assert n > 3", 5, "(m, n) are TVM variables"),
    ("def f(x): return te.placeholder(x.shape, 'float16')", 4, "placeholder that it made itself"),
    ("def f(x):\n    raise SystemExit(3)", 5, "SystemExit"),
    ("def f(x): return te.compute(x.shape, lambda i, j: x[i, j + 1])", 4, "index n on axis 1 of x"),
    ("def f(x): return te.compute(x.shape, lambda i, j: x[i - 1, j])", 4, "index -1 on axis 0"),
    (HALF_SUM, 4, "sums is accumulated in float16"),
    (script(LOOPS + "y[i, j] = nothing"), 8, "Undefined variable: nothing"),
    (script(LOOPS + "x[i, j] = y[i, j]"), 8, "writes to the input x"),
    (script(LOOPS + "T.evaluate(0)"), 4, "never writes to y"),
    (script(LOOPS + COPY, f"{BUFFERS}, eps: T.float64"), 4, "declare eps as T.float32"),
    (script(LOOPS + COPY, f"{BUFFERS}, z: T.int32"), 4, "the catalog declares no z"),
    (script(LOOPS + COPY, BUFFERS.replace("n)", "8)", 1)), 6, "declares x as float16[m, 8]"),
    (script(THREADS + COPY), 4, "binds threads itself"),
]
HOST_LOOP = f"for i in range(m):\n    for j in T.thread_binding(32, 'threadIdx.x'):\n        {COPY}"
TENSOR_MAP = """handle: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
T.tensormap_encode_tiled(handle, x.data, n, m, n * 2, 8, 8, 1, 2, descriptor_dtype="int32", rank=2)
"""
SCHEDULED = [
    (script(TENSOR_MAP + THREADS + COPY), 4, "element strides of 1"),
    ("def f(x): return x", 4, "must return a PrimFunc or a Schedule"),
    (script(LOOPS + COPY), 4, "binds no threads"),
    (script(THREADS + COPY, f"{BUFFERS}, scratch: T.handle"), 4, "give its bytes in the catalog"),
    (script(THREADS.replace("32", "2048") + COPY), 4, "2048 threads"),
    (script(HOST_LOOP), 4, "outside its kernels"),
]


@pytest.mark.parametrize(
    ("text", "line", "words", "is_scheduled"),
    [
        pytest.param(*row, rows is SCHEDULED, id=row[2])
        for rows in (UNSCHEDULED, SCHEDULED)
        for row in rows
    ],
)
def test_a_mistake_is_named_with_its_line(text, line, words, is_scheduled):
    found = message(IMPORTS + text, is_scheduled=is_scheduled)
    assert found.startswith(f"k/a.py:{line}: ") and words in found


def test_scratch_must_not_be_larger_than_the_catalog_says():
    text = IMPORTS + script(THREADS + COPY, f'{BUFFERS}, scratch: T.Buffer((m, 2), "float32")')
    assert "m * 2 * 4 bytes here, but m * 4" in message(text, is_scheduled=True, scratch="m 4 *")
    assert emit(text, is_scheduled=True, scratch="m 8 *").scratch == "m 8 *"


def test_a_mistake_in_an_imported_file_is_named_there():
    text = "from parts.inner import helper\ndef f(x): return helper(x)"
    modules = (("parts/inner.py", "def helper(x):\n    return 1 / 0\n"),)
    assert message(text, modules=modules).startswith("k/parts/inner.py:2: ZeroDivisionError")


def test_a_file_whose_edits_the_cache_would_miss_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text("FACTOR = 3")
    monkeypatch.syspath_prepend(tmp_path)
    refusal = "ImportError: a build would not notice edits to elsewhere"
    assert message("import math\nimport elsewhere").startswith(f"k/a.py:2: {refusal}")
    modules = (("inner.py", "def f(x):\n    from elsewhere import FACTOR"),)
    text = message("from inner import f", modules=modules)
    assert text.startswith(f"k/inner.py:2: {refusal}")


def test_definitions_do_not_share_their_imported_files():
    text = "import helper\nf = helper.f"
    for factor in (3, 5):
        module = emit(text, modules=(("helper.py", f"def f(x): return x * {factor}"),))
        assert f"{factor}.000000e+00" in module.source
    assert "helper" not in sys.modules


@pytest.mark.slow
def test_a_file_gets_all_tensor_intrinsics_after_dlight_has_loaded_a_few():
    intrinsics.load_tensor_core_intrinsics()
    text = """from tvm.s_tir import TensorIntrin
from tvm.s_tir.tensor_intrin.cuda import MMA_f16f16f32_INTRIN
TensorIntrin.get(MMA_f16f16f32_INTRIN)
def f(x): return x"""
    assert emit(text).launches


def test_a_byte_order_mark_and_windows_line_ends_change_nothing():
    text = IMPORTS + script(THREADS + COPY)
    saved = "\ufeff" + text.replace("\n", "\r\n")
    assert emit(saved, is_scheduled=True) == emit(text, is_scheduled=True)
