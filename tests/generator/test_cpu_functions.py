"""Users' unscheduled functions on the CPU: from a catalog to `precast.operator`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import precast
from precast._packs.cpu import supported_instruction_sets
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog
from precast_build.spec.checks import USUAL_TOLERANCES
from precast_build.spec.expression import readable
from precast_build.spec.signature import OUTPUT
from support import tvm_cases

pytestmark = pytest.mark.skipif(not supported_instruction_sets(), reason="no kernels run here")

# One for each function and signature that a catalog can state.
EXAMPLES = {
    f"{example.function}_{number}": example
    for number, example in enumerate(
        {
            (item.function, item.operands): item
            for item in tvm_cases.UNSCHEDULED.values()
            if not item.options and "float8" not in item.operands
        }.values()
    )
}
NORM = next(name for name in EXAMPLES if name.startswith("rms_norm"))


def inline(value):
    """As TOML. None of these texts has a colon after a quotation mark."""
    return json.dumps(value).replace('": ', '" = ')


def table_of(name, example):
    signature = example.definition.signature
    table = {"kind": "custom", "name": name, "function": f"kernels.py:{example.function}"}
    table |= {"cases": [example.sizes], "dynamic": [s.name for s in signature.sizes if s.varies]}
    table["operands"] = {
        item.name: {
            "dtype": item.dtype,
            "shape": [readable(axis).replace("/", "//") for axis in item.shape],
            "role": item.role,
            **({"range": [0, 8]} if "int" in item.dtype and item.role != OUTPUT else {}),
        }
        for item in signature.operands
    }
    table["scalars"] = {
        item.name: {"dtype": item.dtype, "example": 1} for item in signature.scalars
    }
    lines = (f"{key} = {inline(value)}\n" for key, value in table.items() if value)
    return "[[operator]]\n" + "".join(lines)


def pack_of(folder, examples):
    head = f'version = 1\narchitectures = ["{supported_instruction_sets()[0]}"]\n'
    (folder / "all.toml").write_text(head + "".join(map(table_of, examples, examples.values())))
    (folder / "all.pack").write_bytes(build_pack(load_catalog(folder / "all.toml"), []))
    return folder / "all.pack"


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions")
    shutil.copy(Path(tvm_cases.__file__).with_name("tvm_functions.py"), folder / "kernels.py")
    return pack_of(folder, EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_function_gives_right_results(pack, name):
    """The second sizes are cut into several tasks."""
    example = EXAMPLES[name]
    operands = example.definition.signature.operands
    is_scatter = any(
        item.name in ("slots", "ids") and "table" not in example.operands for item in operands
    )
    more = {key: 1 if is_scatter else 301 for key in example.sizes.keys() & {"m"}}
    for sizes in (
        example.sizes,
        example.sizes | {k: example.sizes[k] * n for k, n in more.items()},
    ):
        arrays = example.random_operands(sizes)
        right = example.right_results(arrays)
        given = [arrays[item.name] for item in operands if item.role != OUTPUT]
        out = [arrays[item.name] for item in operands if item.role == OUTPUT]
        precast.operator(name, pack=pack, **sizes)(*given, *example.scalars.values(), out=out)
        for operand, values in right.items():
            tolerance = USUAL_TOLERANCES.get(str(arrays[operand].dtype), 0)
            typical, found = np.sqrt(np.mean(np.square(values))), arrays[operand].astype(float)
            np.testing.assert_allclose(found, values, tolerance, tolerance * typical)


def norm_operands(m=3):
    arrays = EXAMPLES[NORM].random_operands(EXAMPLES[NORM].sizes | {"m": m})
    return arrays["x"], arrays["weight"]


def test_outputs_are_of_the_operands_library_and_sizes_come_from_their_shapes(pack):
    norm, (x, weight) = precast.operator(NORM, pack=pack), norm_operands()
    y = norm(x, weight, 1e-5)
    assert (type(y), y.dtype, y.shape) == (np.ndarray, x.dtype, x.shape)
    tensors = [torch.tensor(a.astype("f")).to(getattr(torch, a.dtype.name)) for a in (x, weight)]
    assert norm(*tensors, eps=1e-5).tolist() == y.tolist()
    assert norm(x[:0], weight, 1e-5).shape == (0, x.shape[1])
    assert norm.explain(x, weight, 1e-5).architecture == supported_instruction_sets()[0]


def test_wrong_operands_are_refused(pack):
    norm, (x, weight) = precast.operator(NORM, pack=pack), norm_operands()
    frozen = np.broadcast_to(x, x.shape)
    for arguments, out, message in [
        ((x.astype("d"), weight), None, "x is float64, but .* convert it"),
        ((x, weight[1:]), None, "weight has shape"),
        ((x[::2], weight), None, "must be contiguous"),
        ((x, torch.zeros(len(weight))), None, "weight is no NumPy array on the CPU"),
        ((x, weight), x, "y overlaps x"),
        ((x.copy(), weight), frozen, "y is written, but cannot be"),
    ]:
        with pytest.raises(precast.InputError, match=message):
            norm(*arguments, 1e-5, out=out)


BFLOAT16_EVERYWHERE = """
from tvm.script import tirx as T

def magnitudes(n):
    @T.prim_func(s_tir=True)
    def main(x: T.Buffer((n,), "bfloat16"), y: T.Buffer((n,), "bfloat16")):
        for i in range(n):
            value: T.let = x[i]
            twice: T.let = value + value
            if twice < T.bfloat16(0):
                y[i] = T.max(-twice, T.bfloat16(1))
            else:
                y[i] = T.sqrt(twice * twice)

    return main
"""


def test_bfloat16_is_computed_as_numbers_wherever_it_stands(tmp_path):
    (tmp_path / "kernels.py").write_text(BFLOAT16_EVERYWHERE)
    example = tvm_cases.Example("magnitudes", "x bfloat16[n]; out y bfloat16[n]", {"n": 4}, None)
    x = np.array([-3, -0.25, 0, 1.5], "bfloat16")
    magnitudes = precast.operator("mine", pack=pack_of(tmp_path, {"mine": example}))
    assert magnitudes(x).tolist() == [6, 1, 0, 3]


def test_jax_s_arrays_give_the_same_results(pack):
    jax = pytest.importorskip("jax")
    norm, arrays = precast.operator(NORM, pack=pack), norm_operands()
    y = norm(*jax.device_put(arrays, jax.devices("cpu")[0]), 1e-5)
    assert isinstance(y, jax.Array) and y.tolist() == norm(*arrays, 1e-5).tolist()
