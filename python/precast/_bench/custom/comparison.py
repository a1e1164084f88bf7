"""Compares every element of a result with its right value."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import is_float
from precast._spec.checks import Tolerance


class Expectation:
    """What one output or updated operand must hold."""

    def __init__(self, right: NDArray[Any], dtype: str, tolerance: Tolerance) -> None:
        self._tolerance, self._shape = tolerance, right.shape
        self._right = right.ravel()
        with np.errstate(all="ignore"):
            self._rounded = self._right.astype(dtype) if is_float(np.dtype(dtype)) else None
        wide = self._right.astype(np.float64, copy=False)
        self._typical = _root_mean_square(wide[np.isfinite(wide)])

    def fault(self, got: NDArray[Any], poison: int) -> str | None:
        """How many are wrong, where and by how much. An unwritten element holds `poison`."""
        got = got.ravel()
        wrong = self._wrong_places(got)
        if not wrong.size:
            return None
        text = f"{wrong.size} of the {got.size} elements of {self._tolerance.operand} are wrong"
        if self._shape:
            axes = np.unravel_index(wrong, self._shape)
            text += f", in [{', '.join(f'{at.min()}:{at.max() + 1}' for at in axes)}]"
        is_unwritten = (got[wrong].view(np.uint8).reshape(wrong.size, -1) == poison).all(axis=1)
        if is_unwritten.any():
            text += f"; {is_unwritten.sum()} are unwritten, or come from memory that is not its own"
        if (written := wrong[~is_unwritten]).size:
            values, right = got[written].astype(float), self._right[written].astype(float)
            with np.errstate(all="ignore"):
                worst = np.abs(values - right).argmax()  # or the first NaN
            text += f"; the worst is {values[worst]:.7g}, not {right[worst]:.7g}"
        return text

    def _wrong_places(self, got: NDArray[Any]) -> NDArray[np.intp]:
        """Most elements are just the rounded right value, and need no arithmetic."""
        _, relative, absolute = self._tolerance
        if self._rounded is not None:
            places = np.flatnonzero(bits_of(got) != bits_of(self._rounded))
        else:
            places = np.flatnonzero(got != self._right)
            if relative == absolute == 0:  # float64 cannot tell large integers apart
                return places
        with np.errstate(all="ignore"):
            values, right = got[places].astype(float), self._right[places].astype(float)
            is_near = np.abs(values - right) <= relative * (abs(right) + self._typical) + absolute
        is_alike = (values == right) | (np.isnan(values) & np.isnan(right))
        return np.extract(~np.where(np.isfinite(right), is_near, is_alike), places)


def bits_of(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"uint{8 * array.itemsize}")


def _root_mean_square(values: NDArray[np.float64]) -> float:
    """The values are scaled first, so that no square overflows."""
    largest = float(max(values.max(initial=0), -values.min(initial=0)))
    if largest == 0:
        return 0
    scaled = values / largest
    return largest * math.sqrt(float(scaled @ scaled) / values.size)
