"""Random operands for attention and its neighbours, and plain formulas for their results."""

import numpy as np
from ml_dtypes import bfloat16, finfo


def floats(*shape, dtype=bfloat16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def indices(*values):
    return np.array(values, np.int32)


def bits(array):
    return np.ascontiguousarray(array).tobytes()


def assert_rounded(result, exact, slack=1e-9):
    """Each element is the exact value, rounded once to the result's type."""
    assert result.shape == exact.shape
    info = finfo(result.dtype)
    bound = np.abs(exact) * float(info.eps) * 0.5001 + float(info.smallest_subnormal) + slack
    assert (np.abs(result.astype(np.float64) - exact) <= bound).all()


def angle_table(positions, width, base=1e4):
    angles = np.arange(positions)[:, None] * base ** (-np.arange(0, width, 2) / width)
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def exact_norm(x, weight, eps=1e-6):
    x = x.astype(np.float64)
    squares = np.linalg.norm(x, axis=-1, keepdims=True) ** 2
    return x * weight.astype(np.float64) * (squares / x.shape[-1] + eps) ** -0.5
