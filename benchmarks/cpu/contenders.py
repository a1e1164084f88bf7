"""The contenders for one layer of 4-bit weights in groups of 128, on the CPU.

A contender takes a `Layer` and gives a function that binds an x. That gives the call to time.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import precast

GROUP, ZERO = 128, 8

Bind = Callable[[torch.Tensor], Callable[[], Any]]


class Layer(NamedTuple):
    """A weight is `(code - 8) * scale`."""

    codes: NDArray[np.uint8]
    scales: NDArray[np.float16]
    threads: int

    def values(self) -> torch.Tensor:
        levels = self.codes.astype(np.float32) - ZERO
        return torch.from_numpy(levels * self.scales.astype(np.float32).repeat(GROUP, axis=1))

    def packed(self) -> NDArray[np.uint8]:
        return self.codes[:, ::2] | self.codes[:, 1::2] << 4


def precast_matmul(activation: str, layer: Layer) -> Bind:
    codes = layer.codes.view(np.int8) - ZERO
    weight = precast.QuantizedWeight.from_codes(codes, layer.scales, dtype="int4", group_size=GROUP)
    x_group = GROUP if activation == "int8" else None
    ready = precast.prepare(weight, "cpu", activation, activation_group_size=x_group)
    return lambda x: partial(precast.matmul, x.float().numpy().astype("bfloat16"), ready)


@cache
def _reader() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read.cc"), Path(folder, "read.so")
        options = ["-O2", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *options, source, "-o", library], check=True)
        return ctypes.CDLL(str(library)).read_all


def floor(layer: Layer) -> Bind:
    """Only reads as many bytes as the codes and scales have, on one thread."""
    memory = np.ones(layer.codes.size // 2 + layer.scales.nbytes + 64, np.uint8)
    start, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory))

    def read(held: object = memory) -> None:
        _reader()(start, size)

    return lambda x: read


def torch_int4(layer: Layer) -> Bind:
    weight = torch._convert_weight_to_int4pack_for_cpu(torch.from_numpy(layer.codes).int(), 1)
    terms = np.stack([layer.scales.T, np.zeros_like(layer.scales.T)], axis=-1)
    scales = torch.from_numpy(terms).bfloat16().contiguous()
    return lambda x: partial(torch._weight_int4pack_mm_for_cpu, x, weight, GROUP, scales)


def onnxruntime(accuracy_level: int, layer: Layer) -> Bind:
    """Level 4 rounds x to int8, and level 1 keeps it in float32."""
    import onnxruntime as ort
    from onnx import TensorProto, helper, numpy_helper

    n, k = layer.codes.shape
    sizes = {"K": k, "N": n, "bits": 4, "block_size": GROUP, "accuracy_level": accuracy_level}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    arrays = {"w": layer.packed().reshape(n, -1, GROUP // 2), "s": layer.scales.astype(np.float32)}
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph([node], "layer", x, y, constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.intra_op_num_threads = layer.threads
    # Each copy of the layer has threads of its own, which would spin while the next one runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def bind(x: torch.Tensor) -> Callable[[], Any]:
        feed = {"x": x.float().numpy()}
        return lambda: session.run(None, feed)[0]

    return bind


def openvino(precision: str, x_group: int, layer: Layer) -> Bind:
    """With an `x_group` other than 0, it rounds x to int8."""
    import openvino as ov
    import openvino.opset13 as op

    n, k = layer.codes.shape
    packed = ov.Tensor(ov.Type.u4, [n, k // GROUP, GROUP])
    packed.data[:] = layer.packed().ravel()
    zero = op.constant(np.full((1, 1, 1), ZERO, np.uint8))  # A float one would rule out int8 x.
    levels = op.subtract(op.convert(op.constant(packed), "f16"), op.convert(zero, "f16"))
    weight = op.reshape(op.multiply(levels, layer.scales[..., None].copy()), [n, k], False)
    x = op.parameter([-1, k], np.float32)
    model = ov.Model([op.matmul(x, op.convert(weight, "f32"), False, True)], [x])
    options = {"INFERENCE_PRECISION_HINT": precision, "DYNAMIC_QUANTIZATION_GROUP_SIZE": x_group}
    options |= {"INFERENCE_NUM_THREADS": layer.threads, "ENABLE_CPU_PINNING": False}
    compiled = ov.Core().compile_model(model, "CPU", options)

    def bind(x: torch.Tensor) -> Callable[[], Any]:
        request = compiled.create_infer_request()
        request.set_input_tensor(ov.Tensor(x.float().numpy()))
        return lambda: request.infer(share_outputs=True)[0]

    return bind


class _GgmlOptions(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("bytes", "memory", "no_alloc")]


def ggml(path: str, layer: Layer) -> Bind:
    """Q4_0 with the same values, repacked as llama.cpp does. It has a scale for 32 columns."""
    library, (n, k), q4_0, float32 = ctypes.CDLL(path), layer.codes.shape, 2, 0

    def call(name: str, *arguments: Any) -> Any:
        function = getattr(library, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        return function(*(ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments))

    halves = layer.codes.reshape(-1, 2, 16)
    scales = layer.scales.repeat(GROUP // 32).view(np.uint8).reshape(-1, 2)
    blocks = np.concatenate([scales, halves[:, 0] | halves[:, 1] << 4], axis=1)
    backend, registry = call("backend_cpu_init"), call("backend_cpu_reg")
    call("backend_cpu_set_n_threads", backend, layer.threads)
    address = call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    extra_types = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)
    repacking = extra_types(call("backend_reg_dev_get", registry, 0))[0]
    weights = call("init", _GgmlOptions(1 << 20, 0, True))
    weight = call("new_tensor_2d", weights, q4_0, k, n)
    call("backend_alloc_ctx_tensors_from_buft", weights, repacking)
    call("backend_tensor_set", weight, blocks.ctypes.data, 0, blocks.nbytes)

    def bind(x: torch.Tensor) -> Callable[[], Any]:
        context, x = call("init", _GgmlOptions(1 << 20, 0, True)), x.float()
        source = call("new_tensor_2d", context, float32, k, len(x))
        result, graph = call("mul_mat", context, weight, source), call("new_graph", context)
        call("build_forward_expand", graph, result)
        call("backend_alloc_ctx_tensors", context, backend)
        call("backend_tensor_set", source, x.data_ptr(), 0, x.nbytes)
        floats = (ctypes.c_float * n * len(x)).from_address(call("get_data", result))
        y = np.ctypeslib.as_array(floats)
        return lambda: (call("backend_graph_compute", backend, graph), y)[1]

    return bind
