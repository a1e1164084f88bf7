"""Random layers and an element-by-element check, for the tests that need a GPU."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

import precast
from precast import _driver
from precast._bench.health import runnable_families
from precast._plans import Pack, built_in_pack

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("there is no CUDA GPU", allow_module_level=True)

UNIT_ROUNDOFF = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}


@functools.cache
def pack_under_test():
    """PRECAST_TEST_PACK names a pack file whose kernels are tested instead of the wheel's."""
    path = os.environ.get("PRECAST_TEST_PACK")
    return Pack(Path(path)) if path else built_in_pack()


def families():
    return list(runnable_families(pack_under_test(), _driver.device(0)))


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
    return torch.from_numpy(weight.dequantize()).cuda().double()


def bounds(x, values, bias=None):
    """The exact product, and its slack: the result's rounding, and 7 sigma of the weights'."""
    exact = x.double() @ values.T + (0 if bias is None else bias.double())
    spread = (x.double() ** 2 @ (values**2).T).sqrt()
    return exact, UNIT_ROUNDOFF[x.dtype] * (exact.abs() + 3 * spread) + 2.0**-24


def assert_product(y, x, weight, bias=None):
    exact, slack = bounds(x, dense(weight), bias)
    assert (y.shape, y.dtype) == (exact.shape, x.dtype)
    assert int((~((y.double() - exact).abs() <= slack)).sum()) == 0
