"""Runs the CPU's kernels on NumPy arrays, and repeats a call without its checks."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._packs.cpu import CpuOperator

Step = Callable[[], object]

_recorded: ContextVar[list[Step] | None] = ContextVar("recorded", default=None)


def perform(*steps: Step) -> None:
    """All that an operator on the CPU does to the contents of arrays must be in such steps."""
    if (recorded := _recorded.get()) is not None:
        recorded += steps
        return
    for step in steps:
        step()


def is_recording() -> bool:
    return _recorded.get() is not None


def steps_of(call: Step) -> list[Step]:
    """Checks a call of an operator on NumPy arrays, and gives its steps in place of running them.

    They may run any number of times, on whatever the arrays hold by then.
    """
    token = _recorded.set(steps := list[Step]())
    try:
        call()
    finally:
        _recorded.reset(token)
    return steps


class Steps:
    """The launches of one call, with copies around them for arrays that kernels cannot address."""

    def __init__(self, library: str | None) -> None:
        """`library` made the call's arrays."""
        self._team = team_of(library)
        self._steps: list[Step] = []
        self._copies_back: list[Step] = []

    def read(self, array: NDArray[Any], *shape: int) -> NDArray[Any]:
        """The array as kernels take it, and in another shape if one is given."""
        if (view := _view(array, shape or array.shape)) is not None:
            return view
        copy = np.empty(array.shape, array.dtype)
        self.add(np.copyto, copy, array)
        return copy.reshape(shape or array.shape)

    def write(self, array: NDArray[Any], *shape: int) -> NDArray[Any]:
        """The same for one that they write or update."""
        if (view := _view(array, shape or array.shape)) is not None:
            return view
        copy = self.read(array, *shape)
        self._copies_back.append(functools.partial(np.copyto, array, copy.reshape(array.shape)))
        return copy

    def add(self, function: Callable[..., object], *arguments: Any) -> None:
        self._steps.append(functools.partial(function, *arguments))

    def launch(self, operator: CpuOperator, values: dict[str, Any]) -> None:
        self.add(operator.run, operator.arranged(values), self._team)

    def perform(self) -> None:
        perform(*self._steps, *self._copies_back)


def _view(array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any] | None:
    flags = array.flags
    if not flags.aligned or (not flags.c_contiguous and min(array.strides) < 0):
        return None
    if array.shape == shape:
        return array
    reshaped = array.reshape(shape)
    return reshaped if flags.c_contiguous or np.may_share_memory(reshaped, array) else None


@functools.cache
def team_of(library: str | None) -> int:
    """torch's own threads work on its tensors. This is the address of its GOMP_parallel, or 0."""
    if library != "torch":
        return 0
    try:
        start = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD | os.RTLD_NOW).GOMP_parallel
    except (OSError, AttributeError):  # It was built without OpenMP.
        return 0
    return ctypes.cast(start, ctypes.c_void_p).value or 0
