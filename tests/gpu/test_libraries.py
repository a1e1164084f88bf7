"""CuPy, JAX and older torch give the bits that torch gives."""

import os

import ml_dtypes
import numpy as np
import pytest

import precast
from precast._host import to_numpy
from precast._libraries import _torch_without_exchange_api
from support.gpu import random_weight, random_x, torch

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(params=[(d, k) for d in (torch.float16, torch.bfloat16) for k in (512, 500)])
def case(request):
    dtype, k = request.param
    ready = precast.prepare(random_weight(96, k), activation=dtype)
    x, bias = random_x(2, 5, k, dtype=dtype), random_x(96, dtype=dtype)
    return ready, x, bias, precast.matmul(x, ready, bias)


def same_bits(y, expected):
    y, expected = to_numpy(y, "y"), to_numpy(expected, "expected")
    return y.dtype == expected.dtype and np.array_equal(y.view(np.int16), expected.view(np.int16))


def test_cupy(case):
    cupy = pytest.importorskip("cupy")
    ready, x, bias, expected = case
    with cupy.cuda.Stream(non_blocking=True):
        x, bias = (cupy.asarray(to_numpy(array, "array")) for array in (x, bias))
        y = precast.matmul(x, ready, bias)
        assert isinstance(y, cupy.ndarray)
        assert same_bits(y, expected)
        out = cupy.zeros_like(y)
        assert precast.matmul(x, ready, bias, out) is out
        assert same_bits(out, expected)


def test_jax(case):
    jax = pytest.importorskip("jax")
    ready, x, bias, expected = case
    x, bias = (jax.numpy.asarray(to_numpy(array, "array")) for array in (x, bias))
    y, other = precast.matmul(x * 1, ready, bias), precast.matmul(x * 0, ready)
    assert isinstance(y, jax.Array)
    assert same_bits(y * 1, expected)
    assert not other.any()
    assert precast.matmul(x[:0], ready).shape == (0, 5, 96)
    with pytest.raises(precast.InputError, match="immutable"):
        precast.matmul(x, ready, out=y)
    with pytest.raises(precast.InputError, match=r"outside jax\.jit"):
        jax.jit(lambda traced: precast.matmul(traced, ready))(x)


def test_torch_without_the_exchange_api(case):
    ready, x, bias, expected = case
    assert same_bits(
        _torch_without_exchange_api(x, ready, torch.nn.Parameter(bias), None), expected
    )


def test_numpy_is_not_sent_to_the_gpu():
    with pytest.raises(precast.InputError, match="device='cpu'"):
        precast.matmul(np.zeros((1, 64), ml_dtypes.bfloat16), precast.prepare(random_weight(8, 64)))
