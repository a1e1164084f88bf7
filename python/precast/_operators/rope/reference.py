"""The plain NumPy rotation: the path for CPU arrays, and the oracle for kernels."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import row_chunks
from precast._operators.norm.reference import normalized
from precast._operators.operands import Views
from precast._operators.rope.cache import write_cache
from precast._operators.rope.rotary import Rotary


def reference_rope(views: Views, rotary: Rotary) -> None:
    """It rounds to q's type once. An FP8 cache then rounds those values again."""
    q, k = views["q"], views["k"]
    with np.errstate(all="ignore"):  # As in a kernel, NaN and infinity pass without a warning.
        for rows in row_chunks(len(q), max(q.shape[1], 1) * q.shape[2]):
            angles = _table_rows(views["table"], views["positions"][rows])
            q[rows] = _rotated(q[rows], views.get("q_norm"), angles, rotary)
            k[rows] = _rotated(k[rows], views.get("k_norm"), angles, rotary)
            if "slots" in views:
                slots = views["slots"][rows]
                write_cache(views["k_cache"], slots, k[rows], views.get("k_scale"))
                write_cache(views["v_cache"], slots, views["v"][rows], views.get("v_scale"))


def _table_rows(table: NDArray[Any], positions: NDArray[Any]) -> NDArray[np.float64]:
    """A kernel cannot raise, so a position outside the table shows as NaN."""
    rows: NDArray[np.float64] = table[np.clip(positions, 0, len(table) - 1)].astype(np.float64)
    rows[(positions < 0) | (positions >= len(table))] = np.nan
    return rows


def _rotated(
    x: NDArray[Any], norm: NDArray[Any] | None, angles: NDArray[np.float64], rotary: Rotary
) -> NDArray[Any]:
    if norm is None:
        values = x.astype(np.float64)
    else:
        values = normalized(x.reshape(-1, len(norm)), norm, rotary.eps).reshape(x.shape)
    width = angles.shape[1]
    if rotary.interleaved:
        firsts, seconds = slice(0, width, 2), slice(1, width, 2)
    else:
        firsts, seconds = slice(0, width // 2), slice(width // 2, width)
    cosines, sines = np.split(angles[:, None], 2, axis=-1)
    first, second = values[..., firsts].copy(), values[..., seconds].copy()
    values[..., firsts] = first * cosines - second * sines
    values[..., seconds] = second * cosines + first * sines
    return values.astype(x.dtype)
