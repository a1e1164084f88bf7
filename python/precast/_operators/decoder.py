"""The small operators that only a whole decoder needs. Like the others, they write in place."""

from __future__ import annotations

from typing import Any

import numpy as np

from precast._operators.kernels import find_kernels
from precast._operators.operands import Arrays, gpu_of, host_views, type_of


def gather(
    table: Any, rows: Any, out: Any, scale: float = 1, *, dependent_launch: bool = True
) -> None:
    """`table[rows] * scale`. As in transformers, the scale is first rounded to the table's type.

    A row that the table lacks becomes zeros. An int32 table takes no scale.
    """
    arrays = {"table": table, "rows": rows, "out": out}
    if (gpu := gpu_of(arrays)) is not None:
        _launch("gather", gpu, type_of(table), arrays, dependent_launch, scale=scale)
        return
    table, rows, out = host_views(arrays, written=("out",)).values()
    is_present = (rows >= 0) & (rows < len(table))
    out[~is_present] = 0
    with np.errstate(over="ignore"):
        out[is_present] = table[rows[is_present]] * table.dtype.type(scale)


def transpose(x: Any, out: Any, *, dependent_launch: bool = True) -> None:
    """Of a contiguous int32 matrix."""
    arrays = {"x": x, "out": out}
    if (gpu := gpu_of(arrays)) is not None:
        _launch("transpose", gpu, "int32", arrays, dependent_launch)
        return
    x, out = host_views(arrays, written=("out",)).values()
    out[...] = x.T


def route(
    logits: Any, ids: Any, weights: Any, normalizes: bool, *, dependent_launch: bool = True
) -> None:
    """Each token's likeliest experts, and their shares of a softmax over them or over all."""
    arrays = {"logits": logits, "ids": ids, "weights": weights}
    if (gpu := gpu_of(arrays)) is not None:
        _launch("route", gpu, "float32", arrays, dependent_launch, normalizes=int(normalizes))
        return
    logits, ids, weights = host_views(arrays, written=("ids", "weights")).values()
    with np.errstate(invalid="ignore"):
        ids[...] = np.argsort(-logits, axis=1, kind="stable")[:, : ids.shape[1]]
        powers = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
        chosen = np.take_along_axis(powers, ids, axis=1)
        weights[...] = chosen / (chosen if normalizes else powers).sum(axis=1, keepdims=True)


def soft_cap(logits: Any, cap: float, *, dependent_launch: bool = True) -> None:
    arrays = {"logits": logits}
    if (gpu := gpu_of(arrays)) is not None:
        _launch("soft_cap", gpu, "float32", arrays, dependent_launch, cap=cap)
        return
    (logits,) = host_views(arrays, written=("logits",)).values()
    logits[...] = np.tanh(logits / cap) * cap


def _launch(
    part: str, gpu: int, dtype: str, arrays: Arrays, dependent_launch: bool, **scalars: float
) -> None:
    kernels = find_kernels("llm", gpu, dtype=dtype, part=part)
    kernels.run(arrays, scalars | {"dependent_launch": int(dependent_launch)})
