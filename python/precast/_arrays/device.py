"""Arrays in GPU memory of Precast's own, for programs that have no array library."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import ml_dtypes  # noqa: F401, which gives NumPy the names of bfloat16 and FP8
import numpy as np
from numpy.typing import DTypeLike, NDArray

from precast import _driver, _native
from precast._arrays.capsules import CUDA, Described

Sizes = tuple[int, ...]


class Captured(NamedTuple):
    """A graph, and the memory that was allocated for it."""

    graph: _native.Graph
    buffers: list[_driver.Buffer]


class Lane:
    """A GPU's stream, on which every call with its arrays runs. It serves one thread at a time.

    The calls run in order, so they all share one scratch buffer.
    """

    def __init__(self, device: _driver.Device, stream: _driver.Stream) -> None:
        self.device, self.stream = device, stream
        self._scratch: list[_driver.Buffer] = []  # Graphs may still use those that were outgrown.
        self._captured: list[_driver.Buffer] | None = None

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> DeviceArray:
        sizes, dtype = (shape,) if isinstance(shape, int) else tuple(shape), np.dtype(dtype)
        buffer = _driver.Buffer(self.device, max(math.prod(sizes) * dtype.itemsize, 1))
        if self._captured is not None:
            self._captured.append(buffer)
        return self.over(buffer, sizes, dtype)

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike) -> DeviceArray:
        array = self.empty(shape, dtype)
        self.stream.fill(array.address, 0, array.nbytes)
        return array

    def upload(self, values: NDArray[Any]) -> DeviceArray:
        array = self.empty(values.shape, values.dtype)
        self.stream.upload(array.address, values)
        return array

    def over(self, buffer: _driver.Buffer, shape: Sizes, dtype: DTypeLike) -> DeviceArray:
        """A contiguous array at the start of `buffer`."""
        dtype = np.dtype(dtype)
        return DeviceArray(self, buffer, buffer.address, shape, _dense(shape, dtype), dtype)

    def scratch(self, size: int) -> DeviceArray:
        """Bytes that the next call on this lane may overwrite."""
        if size > (held := self._scratch[-1].size if self._scratch else 0):
            self._scratch.append(_driver.Buffer(self.device, max(size, 2 * held)))
        return self.over(self._scratch[-1], (size,), np.uint8)

    def capture(self, launch: Callable[[], None]) -> Captured:
        """The caller keeps the lane, and the arrays that `launch` is given, while it replays."""
        buffers: list[_driver.Buffer] = []
        self._captured = buffers
        try:
            return Captured(self.stream.capture(launch), buffers)
        finally:
            self._captured = None


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """It has NumPy's attributes and views, and no arithmetic. A view keeps the memory alive."""

    lane: Lane
    buffer: _driver.Buffer
    address: int
    shape: Sizes
    strides: Sizes  # in bytes
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, _dense(self.shape, self.dtype), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    @functools.cached_property
    def described(self) -> Described:
        strides = tuple(stride // self.itemsize for stride in self.strides)
        ordinal = self.lane.device.ordinal
        return Described(self.address, ordinal, self.dtype.name, self.shape, strides)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> DeviceArray:
        """`key` has integers, slices, None and `...`."""
        parts = list(key) if isinstance(key, tuple) else [key]
        if ... not in parts:
            parts.append(...)
        place, given = parts.index(...), len(parts) - parts.count(None) - 1
        if given > self.ndim:
            raise IndexError(f"{given} indices are too many for {self!r}")
        parts[place : place + 1] = [slice(None)] * (self.ndim - given)
        address, shape, strides = self.address, [], []
        axes = zip(self.shape, self.strides, strict=True)
        for part in parts:
            size, stride = (1, self.itemsize) if part is None else next(axes)
            if part is None or isinstance(part, slice):
                chosen = range(size)[part or slice(None)]
                address += chosen.start * stride
                shape.append(len(chosen))
                strides.append(chosen.step * stride)
            else:
                address += range(size)[operator.index(part)] * stride
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    def reshape(self, *shape: Any) -> DeviceArray:
        """Always a view. One size may be -1."""
        sizes = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        if -1 in sizes:
            rest = self.size // max(-math.prod(sizes), 1)
            sizes = tuple(rest if size == -1 else size for size in sizes)
        if math.prod(sizes) != self.size:
            raise ValueError(f"{self!r} cannot have the shape {list(sizes)}")
        if self.size == 0 or self.is_contiguous:
            return replace(self, shape=sizes, strides=_dense(sizes, self.dtype))
        return replace(self, shape=sizes, strides=self._strides_for(sizes))

    def _strides_for(self, sizes: Sizes) -> Sizes:
        """From the last axis on, each new axis takes its elements from a run of even strides."""
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]
        strides, left, stride = [], 1, self.itemsize
        for size in reversed(sizes):
            while left % size:
                next_size, next_stride = axes.pop()
                if left == 1:
                    stride = next_stride
                elif next_stride != left * stride:
                    raise ValueError(f"{self!r} has no view of shape {list(sizes)}")
                left *= next_size
            strides.append(stride)
            left, stride = left // size, stride * size
        return tuple(reversed(strides))

    def swapaxes(self, one: int, other: int) -> DeviceArray:
        shape, strides = list(self.shape), list(self.strides)
        for axes in (shape, strides):
            axes[one], axes[other] = axes[other], axes[one]
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def view(self, dtype: DTypeLike) -> DeviceArray:
        """For a type of another size, the last axis must be contiguous."""
        dtype = np.dtype(dtype)
        if dtype.itemsize == self.itemsize:
            return replace(self, dtype=dtype)
        count, rest = divmod(self.shape[-1] * self.itemsize, dtype.itemsize)
        if rest or self.strides[-1] != self.itemsize:
            raise ValueError(f"{self!r} has no view as {dtype}")
        shape, strides = (*self.shape[:-1], count), (*self.strides[:-1], dtype.itemsize)
        return replace(self, shape=shape, strides=strides, dtype=dtype)

    def get(self) -> NDArray[Any]:
        """A copy on the host, once the lane's earlier work is done."""
        if self.size == 0:
            return np.empty(self.shape, self.dtype)
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + self.itemsize, np.uint8)
        self.lane.stream.download(self.address - before, span)
        return np.ndarray(self.shape, self.dtype, span, before, self.strides)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.lane.device.ordinal

    def __array__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError("it is on a GPU")

    def __repr__(self) -> str:
        return f"<{self.dtype} array {list(self.shape)} on cuda:{self.lane.device.ordinal}>"


def _dense(shape: Sizes, dtype: np.dtype[Any]) -> Sizes:
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
