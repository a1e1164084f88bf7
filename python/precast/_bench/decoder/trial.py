"""One call of an operator on random operands, with what it must write."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from precast._arrays.device import Lane
from precast._arrays.host import is_float
from precast._operators.kernels import Kernels
from precast._packs.operators import PackedOperator

Array = NDArray[Any]

REPEATS = 2
_NAN_BYTE = 0xFF
_NEAR_ZERO = 2.0**-18  # what float32 may leave of a difference between values of a few units


class Right(NamedTuple):
    """What an array must hold. A NaN must be matched by a NaN."""

    values: Array
    slack: Array | float = 0


def poison(shape: tuple[int, ...], dtype: Any) -> Array:
    """All its bits are set, which is NaN in every float type."""
    size = (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize)
    array: Array = np.full(size, _NAN_BYTE, np.uint8).view(dtype)
    return array


def within_a_step(values: Array, error: float = 0) -> Right:
    """For a reference's rounded result. A kernel's may have the relative `error` before that."""
    sizes = np.abs(values.astype(np.float64))
    if not is_float(values.dtype):
        return Right(values, 1 + error * sizes)
    facts = ml_dtypes.finfo(values.dtype)
    least = max(float(facts.smallest_subnormal), _NEAR_ZERO)
    return Right(values, (float(facts.eps) + error) * sizes + least)


@dataclass(frozen=True)
class Trial:
    """Its arrays and scalars have the names that `Kernels.run` takes."""

    kernel: str  # the variant that it is made for
    text: str
    arrays: Mapping[str, Array]  # outputs too
    scalars: Mapping[str, Any]
    right: Mapping[str, Right]  # Every other array must stay as it is.
    sizes: dict[str, int] = field(default_factory=dict)  # those that no shape shows

    def fault(self, row: PackedOperator, lane: Lane) -> str | None:
        """What is wrong with the results, or None if they are right and repeat bit for bit."""
        kernels = Kernels(row, self.sizes)
        first, *later = (self._results(kernels, lane) for _ in range(REPEATS))
        for name, before in self.arrays.items():
            if name not in self.right:
                if first[name].tobytes() != before.tobytes():
                    return f"it changes {name}"
            elif wrong := _count_wrong(first[name], self.right[name]):
                return f"{wrong} of the {before.size} elements of {name} are wrong"
            elif any(results[name].tobytes() != first[name].tobytes() for results in later):
                return "its results differ between repeats"
        return None

    def _results(self, kernels: Kernels, lane: Lane) -> dict[str, Array]:
        arrays = {name: lane.upload(array) for name, array in self.arrays.items()}
        scratch = lane.scratch(1).buffer  # which has grown to its full size by the second repeat
        lane.stream.fill(scratch.address, _NAN_BYTE, scratch.size)
        kernels.run(arrays, self.scalars)
        return {name: array.get() for name, array in arrays.items()}


def _count_wrong(result: Array, right: Right) -> int:
    with np.errstate(invalid="ignore"):
        got, values = result.astype(np.float64), right.values.astype(np.float64)
        is_near = np.abs(got - values) <= right.slack
    return int(np.count_nonzero(~is_near & ~(np.isnan(got) & np.isnan(values))))
