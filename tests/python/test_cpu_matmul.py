"""`matmul` on the CPU, with NumPy and torch. Small integers make every product exact."""

import pickle

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import precast
from precast import InputError, QuantizedWeight

M, N, K, GROUP = 6, 5, 100, 32
TYPES = {"float16": np.float16, "bfloat16": bfloat16}
RANDOM = np.random.default_rng(0)
CODES, ZEROS = RANDOM.integers(0, 16, (N, K)), RANDOM.integers(0, 16, (N, 4))
SCALES = RANDOM.choice([0.25, -0.5, 1.0], (N, 4))
X, BIAS = RANDOM.integers(-4, 5, (M, K)), RANDOM.integers(-9, 10, N)
WEIGHT = QuantizedWeight.from_codes(CODES, SCALES, ZEROS, dtype="uint4", group_size=GROUP)
DENSE = (CODES - ZEROS.repeat(GROUP, 1)[:, :K]) * SCALES.repeat(GROUP, 1)[:, :K]


class Library:
    """Makes one library's arrays, and reads them back."""

    def __init__(self, name, activation):
        self.name, self.activation = name, activation
        self.weight = precast.prepare(WEIGHT, "cpu", activation)

    def array(self, values, dtype=None):
        dtype = dtype or self.activation
        if self.name == "torch":
            return torch.tensor(values, dtype=getattr(torch, dtype))
        return np.array(values, TYPES.get(dtype, dtype))

    def assert_equal(self, actual, exact):
        expected = self.array(exact)
        assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
        assert (tuple(actual.shape), actual.tolist()) == (exact.shape, expected.tolist())


@pytest.fixture(params=["numpy float16", "numpy bfloat16", "torch float16", "torch bfloat16"])
def library(request):
    return Library(*request.param.split())


@pytest.mark.parametrize("rows", [(M,), (2, 3), (1, 2, 1, 3), (), (0,), (2, 0)], ids=str)
def test_the_product_is_rounded_once(library, rows):
    x = np.resize(X, (*rows, K))
    library.assert_equal(precast.matmul(library.array(x), library.weight), x @ DENSE.T)
    y = precast.matmul(library.array(x), library.weight, library.array(BIAS))
    library.assert_equal(y, x @ DENSE.T + BIAS)


def test_strided_inputs(library):
    for x in (library.array(X.T.copy()).T, library.array(X.repeat(2, 1))[:, 1::2]):
        y = precast.matmul(x, library.weight, library.array(BIAS.repeat(3))[::3])
        library.assert_equal(y, X @ DENSE.T + BIAS)


def test_out_is_filled_and_returned_and_nothing_beside_it_changes(library):
    wide = library.array(np.full((M, N + 2), 7))
    out = wide[:, 1:-1]
    assert precast.matmul(library.array(X), library.weight, out=out) is out
    library.assert_equal(wide, np.pad(X @ DENSE.T, ((0, 0), (1, 1)), constant_values=7))


def test_wrong_arguments(library):
    array, x, bias = library.array, library.array(X), library.array(BIAS)
    for arguments, message in [
        ({"x": array(X, "float32")}, f"x is float32, .* for {library.activation}: convert x"),
        ({"x": x[:, 1:]}, r"x has shape \[6, 99\].*pass x of shape \[..., 100\]"),
        ({"x": array(1.0)}, r"x has shape \[\]"),
        ({"x": X.tolist()}, "x is a list: pass a NumPy array"),
        ({"bias": array(BIAS, "float32")}, "bias is float32, .*: convert bias"),
        ({"bias": bias[1:]}, r"pass a bias of shape \[5\]"),
        ({"bias": 1.0}, "bias is a float: pass a"),
        ({"out": array(np.zeros((M, N)), "float64")}, "out is float64: pass an array of one of"),
        ({"out": array(np.zeros((2, M, N)))}, r"pass one of shape \[6, 5\]"),
        ({"out": x[:, :N]}, "out overlaps x: give out memory of its own"),
        ({"x": x[0], "bias": bias, "out": bias}, "out overlaps bias"),
        ({"weight": WEIGHT}, "weight is a QuantizedWeight: pass the result of precast.prepare"),
    ]:
        with pytest.raises(InputError, match=message):
            precast.matmul(**{"x": x, "weight": library.weight} | arguments)


def test_an_out_that_cannot_hold_the_result():
    weight, frozen = precast.prepare(WEIGHT, "cpu", "float16"), np.zeros((M, N), np.float16)
    frozen.flags.writeable = False
    with pytest.raises(InputError, match="out is immutable"):
        precast.matmul(X.astype(np.float16), weight, out=frozen)
    storage = torch.zeros(M * N, dtype=torch.float16)
    for strides in ((0, 1), (N - 1, 1), (N, 0), (1, 1)):
        with pytest.raises(InputError, match=r"out overlaps itself.*: pass a contiguous out"):
            precast.matmul(torch.tensor(X).half(), weight, out=storage.as_strided((M, N), strides))


def test_libraries_and_devices_do_not_mix():
    weight, x = precast.prepare(WEIGHT, torch.device("cpu"), torch.float16), torch.tensor(X).half()
    with pytest.raises(InputError, match="bias is a ndarray: pass a torch array"):
        precast.matmul(x, weight, BIAS.astype(np.float16))
    with pytest.raises(InputError, match="x is not on the CPU, but the weight is"):
        precast.matmul(x.to("meta"), weight)


@pytest.mark.filterwarnings("error")
def test_overflow_and_nan_stay_in_their_rows():
    weight = QuantizedWeight.from_codes([[7, 7]], [[1.0]], dtype="int4", group_size=None)
    x = np.array([[6e4, 0], [np.nan, 0], [6e4, -6e4], [1, 2]], np.float16)
    y = precast.matmul(x, precast.prepare(weight, "cpu", "float16"))
    assert_array_equal(y, [[np.inf], [np.nan], [0], [21]])


def test_a_prepared_weight_describes_itself_and_cannot_be_stored():
    weight = precast.prepare(WEIGHT, "CPU", "bf16")
    assert (weight.shape, weight.activation, weight.device) == ((N, K), "bfloat16", "cpu")
    assert precast.explain(weight, np.int64(3)).origin == "modelled"
    for m in (0, 2**31, 1.0):
        with pytest.raises(InputError, match="pass the number of rows of x"):
            precast.explain(weight, m)
    with pytest.raises(InputError, match="store the QuantizedWeight"):
        pickle.dumps(weight)
    with pytest.raises(InputError, match="weight is a ndarray: pass a QuantizedWeight"):
        precast.prepare(DENSE, "cpu")


def test_an_out_that_could_only_be_written_as_a_copy_is_refused():
    weight = precast.prepare(WEIGHT, "cpu", "float16")
    with pytest.raises(InputError, match="foreign byte order"):
        precast.matmul(X.astype(np.float16), weight, out=np.zeros((M, N), ">f2"))
    with pytest.raises(InputError, match="lazily negated"):
        precast.matmul(
            torch.tensor(X).half(), weight, out=torch._neg_view(torch.zeros(M, N).half())
        )


def test_autograd_notices_a_write_to_out():
    out = torch.ones(M, N).half()
    loss = (torch.nn.Parameter(out.clone()) * out).sum()
    precast.matmul(torch.tensor(X).half(), precast.prepare(WEIGHT, "cpu", "float16"), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
