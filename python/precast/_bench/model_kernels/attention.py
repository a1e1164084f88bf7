"""The trials of attention without a cache."""

from __future__ import annotations

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from precast._bench.decoder.trial import Array, Right, Trial, poison
from precast._operators.matmul.bounds import UNIT_ROUNDOFF

_BATCH, _HEADS, _KV_HEADS, _QUERIES, _KEYS = 2, 4, 2, 70, 150  # No tile divides the last two.
_FLOAT32_ERROR = 2.0**-16  # of a weight, from its score and the exponential


def attention_trials(dtype: str, head_size: int) -> Iterator[Trial]:
    random, scale = np.random.default_rng(head_size), head_size**-0.5
    q = random.normal(0, 2, (_BATCH, _HEADS, _QUERIES, head_size)).astype(dtype)
    k, v = random.standard_normal((2, _BATCH, _KV_HEADS, _KEYS, head_size)).astype(dtype)
    mask = random.standard_normal((_BATCH, _HEADS, _QUERIES, _KEYS), np.float32)
    mask[mask < -1] = -np.inf
    future = np.triu(np.full((_QUERIES, _KEYS), -np.inf), 1)
    for text, given, addend in (("masked", {"mask": mask}, mask), ("causal", {}, future)):
        right = _right_result(q, k, v, scale, addend)
        arrays = {"q": q, "k": k, "v": v, **given, "out": poison(right.values.shape, dtype)}
        scalars = {"scale": scale, "is_causal": int(addend is future)}
        yield Trial("tiles", text, arrays, scalars, {"out": right})


def _right_result(q: Array, k: Array, v: Array, scale: float, addend: Array) -> Right:
    """A kernel rounds each weight to 16 bits, divides by their sum, and rounds the result."""
    keys, values = (np.repeat(x.astype(np.float64), _HEADS // _KV_HEADS, axis=1) for x in (k, v))
    scores = q.astype(np.float64) @ keys.swapaxes(2, 3) * scale + addend
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    exact, sizes = ((weights @ x).swapaxes(1, 2) for x in (values, np.abs(values)))
    slack = (UNIT_ROUNDOFF[q.dtype.name] + _FLOAT32_ERROR) * (sizes + 2 * np.abs(exact))
    return Right(exact, slack + float(ml_dtypes.finfo(q.dtype).smallest_subnormal))
