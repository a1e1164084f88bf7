"""An array with poison around it, which shows a stray write and spoils a stray read."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast import _driver
from precast._bench.custom.calls import ALIGNMENT, Layout
from precast._bench.custom.comparison import bits_of
from precast._spec.dtypes import OPERAND_BYTES

_GUARD_ROWS, _LEAST_GUARD_BYTES, _MOST_GUARD_BYTES = 256, 2**16, 2**22  # for an overhanging tile


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Poisoned:
    """In host memory."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        row_bytes = OPERAND_BYTES[layout.dtype] * (layout.shape[-1] if layout.shape else 1)
        guard = aligned(min(max(_GUARD_ROWS * row_bytes, _LEAST_GUARD_BYTES), _MOST_GUARD_BYTES))
        self._start = guard + layout.offset
        size = self._start + layout.bytes + guard
        memory = np.empty(size + ALIGNMENT, np.uint8)
        self._bytes = memory[-memory.ctypes.data % ALIGNMENT :][:size]

    def array(self) -> NDArray[Any]:
        return self._elements().view(self.layout.dtype)

    def write(self, values: NDArray[Any] | None, poison: int) -> None:
        """Without `values`, the elements are poison too."""
        self._bytes.fill(poison)
        if values is not None:
            self._elements()[...] = bits_of(values)

    def read(self, poison: int) -> tuple[NDArray[Any], str | None]:
        """Its elements, and where the poison outside them has been overwritten, if anywhere."""
        elements = self._elements()
        values = elements.copy().view(self.layout.dtype)
        elements[...] = np.full(elements.itemsize, poison, np.uint8).view(elements.dtype)[0]
        stray = np.flatnonzero(self._bytes != poison) - self._start
        if not stray.size:
            return values, None
        if stray[0] < 0:
            return values, "before the start"
        return values, "beyond the end" if stray[0] >= self.layout.bytes else "between the elements"

    def _elements(self) -> NDArray[Any]:
        """A view of them, as unsigned integers."""
        size = OPERAND_BYTES[self.layout.dtype]
        strides = [size * stride for stride in self.layout.strides]
        return np.ndarray(self.layout.shape, f"uint{8 * size}", self._bytes, self._start, strides)


class Guarded(Poisoned):
    """On a GPU. The host's bytes are a copy."""

    def __init__(self, device: _driver.Device, layout: Layout) -> None:
        super().__init__(layout)
        self._stream = _driver.stream_of(device)
        self._buffer = _driver.Buffer(device, self._bytes.size)
        self.address = self._buffer.address + self._start

    def write(self, values: NDArray[Any] | None, poison: int) -> None:
        super().write(values, poison)
        self._stream.upload(self._buffer.address, self._bytes)

    def read(self, poison: int) -> tuple[NDArray[Any], str | None]:
        self._stream.download(self._buffer.address, self._bytes)
        return super().read(poison)
