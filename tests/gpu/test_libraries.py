"""CuPy, JAX and older torch give the bits that torch gives."""

import os

import ml_dtypes
import numpy as np
import pytest

import precast
from precast._arrays.exchange import TorchExchange
from precast._arrays.host import to_numpy
from precast._operators.matmul.gpu import GPU_CALLS, call_with_capsules
from support.gpu import random_weight, random_x, torch
from support.layers import Layer

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(
    params=[
        *((f"int4_g128_{dtype}", k, None) for dtype in ("float16", "bfloat16") for k in (512, 500)),
        ("int8_channel_int8", 512, None),
        ("int8_channel_int8", 500, "float32"),
        ("fp8_e4m3_channel_fp8_e4m3", 512, "float16"),
    ],
    ids=str,
)
def case(request):
    """The prepared weight, the arrays and the options of a call, and torch's result."""
    format, k, out_dtype = request.param
    layer = Layer.of_format(format, 96, k)
    x, result = layer.random_x(10), getattr(torch, out_dtype) if out_dtype else layer.float_type
    arrays = {"x": x.array.reshape(2, 5, k), "bias": random_x(96, dtype=result)}
    if x.scale is not None:
        arrays["x_scale"] = x.scale.reshape(2, 5)
    options = {"weight": layer.ready, "out_dtype": out_dtype}
    if k == 500:
        arrays["residual"], options["epilogue"] = random_x(2, 5, 96, dtype=result), "relu"
    return arrays, options, precast.matmul(**arrays, **options)


def same_bits(y, expected):
    y, expected = to_numpy(y, "y"), to_numpy(expected, "expected")
    return y.dtype == expected.dtype and np.array_equal(y.view(np.int16), expected.view(np.int16))


def converted(arrays, asarray):
    return {name: asarray(to_numpy(array, name)) for name, array in arrays.items()}


def test_cupy(case):
    cupy = pytest.importorskip("cupy")
    arrays, options, expected = case
    if arrays["x"].dtype == torch.float8_e4m3fn:
        pytest.skip("CuPy has no FP8 arrays")
    with cupy.cuda.Stream(non_blocking=True):
        arrays = converted(arrays, cupy.asarray)
        y = precast.matmul(**arrays, **options)
        assert isinstance(y, cupy.ndarray)
        assert same_bits(y, expected)
        out = cupy.zeros_like(y)
        assert precast.matmul(**arrays, **options, out=out) is out
        assert same_bits(out, expected)


def test_jax(case):
    jax = pytest.importorskip("jax")
    arrays, options, expected = case
    arrays = converted(arrays, jax.numpy.asarray)
    x = arrays["x"]
    y = precast.matmul(**arrays | {"x": x * 1}, **options)
    other = precast.matmul(x * 0, **options)
    assert isinstance(y, jax.Array)
    assert same_bits(y * 1, expected)
    assert not other.any()
    assert precast.matmul(x[:0], **options).shape == (0, 5, 96)
    with pytest.raises(precast.InputError, match="immutable"):
        precast.matmul(x, **options, out=y)
    with pytest.raises(precast.InputError, match=r"outside jax\.jit"):
        jax.jit(lambda traced: precast.matmul(traced, **options))(x)


def test_torch_without_the_exchange_api(case, monkeypatch):
    arrays, options, expected = case
    monkeypatch.setitem(GPU_CALLS, torch.Tensor, call_with_capsules(TorchExchange))
    arrays["bias"] = torch.nn.Parameter(arrays["bias"])
    assert same_bits(precast.matmul(**arrays, **options), expected)


@pytest.mark.usefixtures("plain_format")
def test_numpy_is_not_sent_to_the_gpu():
    with pytest.raises(precast.InputError, match="device='cpu'"):
        precast.matmul(np.zeros((1, 64), ml_dtypes.bfloat16), precast.prepare(random_weight(8, 64)))
