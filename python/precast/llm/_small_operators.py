"""The small operators that only a whole decoder needs. Like the others, they write in place."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def gather(table: NDArray[Any], rows: NDArray[Any], out: NDArray[Any], scale: float = 1) -> None:
    """`table[rows] * scale`. As in transformers, the scale is first rounded to the table's type."""
    with np.errstate(over="ignore"):
        out[...] = table[rows] * table.dtype.type(scale)


def route(logits: NDArray[Any], ids: NDArray[Any], weights: NDArray[Any], normalizes: bool) -> None:
    """Each token's likeliest experts, and their shares of a softmax over them or over all."""
    with np.errstate(invalid="ignore"):
        ids[...] = np.argsort(-logits, axis=1, kind="stable")[:, : ids.shape[1]]
        powers = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
        chosen = np.take_along_axis(powers, ids, axis=1)
        weights[...] = chosen / (chosen if normalizes else powers).sum(axis=1, keepdims=True)


def soft_cap(logits: NDArray[Any], cap: float) -> None:
    logits[...] = np.tanh(logits / cap) * cap
