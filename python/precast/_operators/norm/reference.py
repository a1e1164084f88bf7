"""The plain NumPy norm: the path for CPU arrays, and the oracle for kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import row_chunks
from precast._operators.matmul.activations import quantize_activations
from precast._operators.norm.arguments import Settings
from precast._operators.operands import Views


def reference_norm(views: Views, settings: Settings) -> None:
    """It rounds to x's type twice: the residual, and the result, even one that it then quantises.

    So the codes are those that `matmul` would make of the 16-bit result.
    """
    dtype = views["x"].dtype
    with np.errstate(all="ignore"):  # As in a kernel, NaN and infinity pass without a warning.
        for rows in _pieces(views["x"].shape):
            x = views["x"][rows]
            if "residual" in views:
                x = (x.astype(np.float32) + views["residual"][rows].astype(np.float32)).astype(
                    dtype
                )
                views["residual"][rows] = x
            y = normalized(x, views["weight"], settings.eps).astype(dtype)
            if settings.is_quantized:
                y, scales = quantize_activations(
                    y, settings.result, settings.group_size, 0, views.get("static_scale")
                )
                if "out_scale" in views:
                    views["out_scale"][rows] = scales
            views["out"][rows] = y


def normalized(x: NDArray[Any], weight: NDArray[Any], eps: float) -> NDArray[np.float64]:
    values = x.astype(np.float64, order="C")  # so the order of a row's sum is always the same
    root = np.sqrt(np.square(values).mean(axis=-1, keepdims=True) + eps)
    result: NDArray[np.float64] = values / root * weight.astype(np.float64)
    return result


def _pieces(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices of a few rows each. Reshaping could copy an array with odd strides."""
    if len(shape) == 1:
        yield (np.newaxis,)
        return
    for outer in np.ndindex(shape[:-2]):
        for rows in row_chunks(shape[-2], shape[-1]):
            yield *outer, rows
