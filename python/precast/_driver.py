"""GPU memory, streams and graphs of Precast's own. The driver is opened on first use."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast import _native
from precast._spec.errors import DriverError


def cuda_version() -> str:
    """The newest CUDA release that the driver supports."""
    version, _ = _native.open_driver()
    return f"{version // 1000}.{version % 1000 // 10}"


def device_count() -> int:
    return _native.open_driver()[1]


def current_ordinal() -> int:
    """The GPU of this thread's context. Without a context or a working driver it is 0."""
    with suppress(DriverError):
        return _native.current_ordinal()
    return 0


@dataclass(frozen=True)
class Device:
    ordinal: int
    name: str
    capability: int  # 10 * major + minor
    processors: int
    l2_bytes: int

    @property
    def uuid(self) -> str:
        """The same in every process, whatever CUDA_VISIBLE_DEVICES does to ordinals."""
        return _native.device_uuid(self.ordinal).hex()

    @functools.cached_property
    def native(self) -> _native.Device:
        """Opening it takes some of the GPU's memory."""
        return _native.Device(self.ordinal)


@functools.cache
def device(ordinal: int) -> Device:
    return Device(ordinal, *_native.describe_device(ordinal))


class Buffer:
    """GPU memory that is freed with this object."""

    def __init__(self, owner: Device, size: int) -> None:
        self.size = size
        self.address = owner.native.allocate(size)
        # At exit the driver frees everything itself, and may already be gone.
        weakref.finalize(self, _free, owner, self.address, os.getpid()).atexit = False


def _free(owner: Device, address: int, allocating_process: int) -> None:
    if os.getpid() == allocating_process:
        with suppress(DriverError):
            owner.native.free(address)


def pinned_bytes(owner: Device, size: int) -> NDArray[np.uint8]:
    """Host memory that the GPU copies from and to by itself. It is freed with its last view."""
    address = owner.native.allocate_pinned(size)
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _free_pinned, owner, address, os.getpid()).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)


def _free_pinned(owner: Device, address: int, allocating_process: int) -> None:
    if os.getpid() == allocating_process:
        with suppress(DriverError):
            owner.native.free_pinned(address)


class Stream:
    """A stream of our own, which waits for nobody else's work."""

    def __init__(self, owner: Device) -> None:
        self._device = owner.native
        self.handle = self._device.create_stream()

    def synchronize(self) -> None:
        self._device.synchronize(self.handle)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Unless it is pinned, the array may be reused at once, since the driver stages it."""
        array = np.ascontiguousarray(array)
        self._device.upload(address, array.ctypes.data, array.nbytes, self.handle)

    def download(self, address: int, array: NDArray[Any]) -> None:
        self.start_download(address, array)
        self.synchronize()

    def start_download(self, address: int, array: NDArray[Any]) -> None:
        self._device.download(array.ctypes.data, address, array.nbytes, self.handle)

    def copy(self, address: int, source: int, size: int) -> None:
        self._device.copy(address, source, size, self.handle)

    def repeat(self, address: int, filled: int, size: int) -> None:
        """Fills `size` bytes with copies of the first `filled`."""
        while filled < size:
            step = min(filled, size - filled)
            self.copy(address + filled, address, step)
            filled += step

    def fill(self, address: int, byte: int, size: int) -> None:
        self._device.fill(address, byte, size, self.handle)

    def capture(self, launch: Callable[[], None]) -> _native.Graph:
        """The graph of what `launch` puts on this stream, which can be replayed and timed."""
        return _native.Graph(self._device, self.handle, launch)


@functools.cache
def stream_of(owner: Device) -> Stream:
    return Stream(owner)
