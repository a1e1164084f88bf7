"""JAX's arrays on the CPU give the bits that NumPy's do."""

import numpy as np
import pytest

import precast

jax = pytest.importorskip("jax")

RANDOM = np.random.default_rng(0)
X, IDS = RANDOM.standard_normal((3, 128)).astype("bfloat16"), np.int32([[0, 1], [1, 0], [1, 1]])
STACK = precast.quantize(RANDOM.standard_normal((2, 128, 128)), "int4")


def on_cpu(array):
    return jax.device_put(array, jax.devices("cpu")[0])


CALLS = {
    "matmul": lambda a: precast.matmul(a(X), precast.prepare(STACK[0], "cpu"), a(X[0]), gate=a(X)),
    "moe": lambda a: precast.moe(
        a(X), precast.prepare_experts(STACK, STACK, "cpu"), a(IDS), a(X[:, :2])
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_a_jax_array(name):
    y, right = CALLS[name](on_cpu), CALLS[name](np.array)
    assert isinstance(y, jax.Array) and y.device.platform == "cpu"
    assert (y.dtype, y.shape) == (right.dtype, right.shape)
    assert np.asarray(y).tobytes() == right.tobytes()


def test_an_array_is_never_written():
    with pytest.raises(precast.InputError, match="out is immutable"):
        precast.matmul(on_cpu(X), precast.prepare(STACK[0], "cpu"), out=on_cpu(X))


def test_a_decoder_s_operators_name_the_arrays_that_they_take():
    with pytest.raises(precast.InputError, match="pass a NumPy or torch array on the CPU"):
        precast.rms_norm(on_cpu(X), on_cpu(X[0]))


@pytest.mark.parametrize("name", CALLS)
def test_a_traced_call_is_refused(name):
    with pytest.raises(precast.InputError, match=r"outside jax\.jit"):
        jax.jit(lambda zero: CALLS[name](lambda array: zero.astype(array.dtype) + array))(on_cpu(0))
