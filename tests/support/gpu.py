"""The pack under test, plain 4-bit operands, and an element-by-element check on a GPU."""

import contextlib
import functools
import os
from pathlib import Path

import numpy as np
import pytest

import precast
from precast import _driver
from precast._operators.matmul.bounds import slack
from precast._operators.matmul.cases import runnable_formats
from precast._packs.pack import Pack, built_in_pack

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("there is no CUDA GPU", allow_module_level=True)


@functools.cache
def pack_under_test():
    """PRECAST_TEST_PACK names a pack file whose kernels are tested instead of the wheel's."""
    path = os.environ.get("PRECAST_TEST_PACK")
    return Pack(Path(path)) if path else built_in_pack()


def pack_preamble():
    """Code that gives a new process the pack under test."""
    path = pack_under_test().path
    patch = (
        f"pack = precast._packs.pack.Pack({str(path)!r}); "
        "precast._operators.matmul.preparation.built_in_pack = lambda: pack"
    )
    return "" if path is None else patch


@functools.cache
def _runnable():
    return {item.format: item for item in runnable_formats(pack_under_test(), _driver.device(0))}


def formats(**facts):
    """Those that this GPU can run, and whose description has these values."""
    described = pack_under_test().description["formats"]
    return [name for name in _runnable() if described[name].items() >= facts.items()]


def families():
    """By the format that stands for each."""
    return {name: item.family for name, item in _runnable().items() if item.leads}


def require(*names):
    if missing := [name for name in names if name not in _runnable()]:
        pytest.skip(f"the pack lacks {', '.join(missing)} for this GPU")


@contextlib.contextmanager
def skipping_unlisted(weight, activation="bfloat16", activation_group_size=None, **options):
    """A refusal is a fault if the pack lists the format, and otherwise skips the test."""
    try:
        yield
    except precast.UnsupportedError as error:
        parts = weight._parts
        has_float_zeros = parts.float_zeros is not None or parts.offsets is not None
        if formats(
            weight="dense" if parts.code_type.is_dense else parts.dtype + "f" * has_float_zeros,
            group_size=parts.group_size or 0,
            block_rows=parts.block_rows,
            activation=str(activation).removeprefix("torch."),
            activation_group_size=activation_group_size or 0,
        ):
            raise
        pytest.skip(str(error).partition(":")[0])


def on_gpu(array):
    """torch takes only NumPy's own types, so every array crosses as bytes."""
    raw = torch.from_numpy(np.array(array, order="C", ndmin=1).view(np.uint8)).to("cuda")
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def type_name(tensor):
    return str(tensor.dtype).removeprefix("torch.")


def bits_that_differ(y, expected):
    """Counts such 16-bit elements. Compared as floats, zeros of both signs would be equal."""
    return (y.view(torch.int16) != expected.view(torch.int16)).sum()


def outside(y, exact, slack):
    """How many outputs are wrong. The count stays on the GPU, since waiting for it is slow."""
    assert y.shape == exact.shape
    return (~((y.double() - exact).abs() <= slack)).sum()


def assert_same(y, expected):
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


def random_weight(n, k, dtype="int4", group_size=128, seed=0):
    """Scales of both signs and many sizes, which are exact in both activation types."""
    random = np.random.default_rng([seed, n, k])
    groups = (n, -(-k // (group_size or k)))
    low = 0 if dtype == "uint4" else -8
    codes = random.integers(low, low + 16, (n, k), np.int8)
    scales = random.integers(32, 256, groups) * random.choice([-1, 1], groups) * 2.0**-14
    zeros = random.integers(0, 16, groups) if dtype == "uint4" else None
    return precast.QuantizedWeight.from_codes(
        codes, scales.astype(np.float32), zeros, dtype=dtype, group_size=group_size
    )


def random_x(*shape, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randn(shape, device="cuda", generator=generator).to(dtype)


def dense(weight):
    return on_gpu(weight.dequantize()).double()


def bounds(x, values, bias=None):
    """The exact product and its slack, for a 16-bit x and weights that are rounded once."""
    exact = x.double() @ values.T + (0 if bias is None else bias.double())
    spread = (x.double() ** 2 @ (values**2).T).sqrt()
    return exact, slack(exact, spread, x.shape[-1], type_name(x), type_name(x), 1)


def assert_product(y, x, weight, bias=None):
    assert y.dtype == x.dtype
    assert int(outside(y, *bounds(x, dense(weight), bias))) == 0
