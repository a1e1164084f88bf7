"""A matrix's codes as rows of bytes, in host memory or still in their file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.checkpoints._arrangements import Arrangement
from precast.checkpoints._tensors import Tensors, WithoutCodes

WORD_BYTES = 4
Bytes = NDArray[np.uint8]


class Codes(ABC):
    shape: tuple[int, ...]  # that of `Parts.packed`
    is_transposed = False  # If so, a stored row has one 32-bit word of each row.

    @property
    def stored_shape(self) -> tuple[int, int]:
        rows, size = self.shape
        return (size // WORD_BYTES, rows * WORD_BYTES) if self.is_transposed else (rows, size)

    @abstractmethod
    def read(self, first: int, into: Bytes) -> None:
        """Fills `into` with the stored rows from `first` on."""


class HostCodes(Codes):
    def __init__(self, packed: Bytes) -> None:
        self.packed, self.shape = packed, packed.shape

    def read(self, first: int, into: Bytes) -> None:
        np.copyto(into, self.packed[first : first + len(into)])


class FileCodes(Codes):
    def __init__(
        self,
        tensors: Tensors,
        name: str,
        shape: tuple[int, ...],
        is_transposed: bool = False,
        check: Callable[[Bytes], None] | None = None,
    ) -> None:
        """`check` sees all rows that are read, and may raise."""
        self.shape, self.is_transposed = shape, is_transposed
        self._tensors, self._name, self._check = tensors, name, check

    def read(self, first: int, into: Bytes) -> None:
        self._tensors.read_part(self._name, first * self.stored_shape[1], into.reshape(-1))
        if self._check is not None:
            self._check(into)


class LeavingCodes(WithoutCodes):
    """Gives a reader zeros for codes that are whole words, and whose every value is valid."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self._tensors = tensors
        self.left: tuple[Bytes, FileCodes] | None = None  # the zeros, and what they stand for

    def starting_with(self, prefix: str) -> list[str]:
        return self._tensors.starting_with(prefix)

    def codes(self, name: str, arrangement: Arrangement, k: int, bits: int) -> NDArray[Any]:
        is_transposed = arrangement is Arrangement.WORD_COLUMNS
        is_integer = is_transposed or arrangement is Arrangement.WORD_ROWS
        is_fp4 = arrangement is Arrangement.BYTE_ROWS and bits == 4
        has_words = k * bits % (8 * WORD_BYTES) == 0 and len(self.entry(name).shape) == 2
        if not ((is_integer or is_fp4) and has_words and self._tensors.can_read_parts(name)):
            return self._tensors.codes(name, arrangement, k, bits)
        zeros = super().codes(name, arrangement, k, bits)
        self.left = zeros, FileCodes(self._tensors, name, zeros.shape, is_transposed)
        return zeros
