"""The bytes that `precast.llm` has a GPU lay out are those of the CPU's weights."""

import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from precast._arrays.safetensors import SafetensorsFile
from support.language_models import HIDDEN, INNER, edit_json, edit_tensors, write_llama
from support.machine import Machine
from support.quantized_models import KINDS, Model

# The fake driver's memory is the process's own, so NumPy can stand in for the kernels.
PROGRAM = """
import ctypes, sys
import numpy as np
import precast
from precast._operators.matmul.preparation import PreparedWeight
from precast.llm import _gpu, _uploading

def at(address, shape, dtype, strides=None):
    return np.ndarray(shape, dtype, (ctypes.c_char * 2**30).from_address(address), 0, strides)

def on_host(call):
    return lambda *arrays, **_: call(*(at(a.address, a.shape, a.dtype, a.strides) for a in arrays))

def place_on_gpu(weight, kind, ordinal):
    ready = object.__new__(PreparedWeight)
    ready._site = type("Site", (), {"plan": {}})
    ready._address, parts = 0, weight._parts
    return ready, {"codes": parts.packed, **parts.group_arrays()}

def lay_out(plan, arrays, addresses, target, stream):
    plan |= {name: at(addresses[name], a.shape, a.dtype).copy() for name, a in arrays.items()}

vars(_uploading).update(gather=on_host(_uploading.gather), transpose=on_host(_uploading.transpose))
vars(_uploading).update(place_on_gpu=place_on_gpu, lay_out=lay_out, _PIECE_BYTES=1)
_gpu.Gpu.check = lambda *arguments: None
with precast.cpu_kernels("reference"):
    ours, right = (precast.llm.load(sys.argv[1], device)._weights for device in ("cuda:0", "cpu"))

def linears(weights):
    (layer,) = weights.layers
    joined = layer.attention.qkv.parts + layer.mlp.gate_up.parts
    return [*joined, layer.attention.output, layer.mlp.down, weights.head]

assert np.array_equal(ours.embedding.get(), right.embedding)
assert len(linears(ours)) == 5
for one, other in zip(linears(ours), linears(right), strict=True):
    parts = other.weight._on_cpu._parts
    for name, array in {"codes": parts.packed, **parts.group_arrays()}.items():
        assert one.weight._site.plan[name].tobytes() == array.tobytes(), (parts.shape, name)
"""
SHAPES = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"}
SHAPES |= {f"self_attn.{name}_proj": (HIDDEN // 2, HIDDEN) for name in "kv"}
SHAPES |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN)}


def run(folder, fake_driver):
    """The file is saved again without checksums, for which it would be read whole."""
    file = SafetensorsFile(folder / "model.safetensors")
    save_file({name: file.read(name) for name in file.entries}, file.path)
    with Machine(sys.executable, fake_driver, folder) as machine:
        return machine.run(sys.executable, "-c", PROGRAM, folder, log="")


@pytest.mark.parametrize("kind", [None, "gptq act-order", "modelopt nvfp4", "fp8 static"])
def test_codes_arrive_joined_and_in_order(kind, fake_driver, tmp_path):
    write_llama(tmp_path)
    if kind is not None:
        shapes = {f"model.layers.0.{name}": shape for name, shape in SHAPES.items()}
        floats = dict.fromkeys(f"{name}.weight" for name in shapes)
        edit_tensors(tmp_path, floats | Model(kind, shapes).tensors)
        edit_json(tmp_path / "config.json", quantization_config=KINDS[kind].config)
    result = run(tmp_path, fake_driver)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_float_that_is_not_finite_is_named(value, fake_driver, tmp_path):
    write_llama(tmp_path)
    weight = np.ones((INNER, HIDDEN), bfloat16)
    weight[40, 3] = value
    edit_tensors(tmp_path, {"model.layers.0.mlp.up_proj.weight": weight})
    last_line = run(tmp_path, fake_driver).stderr.splitlines()[-1]
    assert "InputError" in last_line and "up_proj" in last_line and "[40, 3]" in last_line
