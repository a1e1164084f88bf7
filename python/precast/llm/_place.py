"""What a model needs of the device that it runs on. `_cpu.py` and `_gpu.py` each provide it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._operators.matmul.preparation import PreparedWeight
from precast._weights.parts import Parts
from precast.llm._codes import Codes
from precast.llm._description import Decoder

Array = Any  # a NumPy array on the CPU, and a `DeviceArray` on a GPU
Call = Callable[[], object]


class Joined(NamedTuple):
    """A matrix whose rows are those of several others."""

    terms: Parts  # whose own codes are only a shape
    codes: Sequence[Codes]
    alternates: bool  # Otherwise they follow each other.

    def rows_of(self, number: int) -> slice:
        if self.alternates:
            return slice(number, None, len(self.codes))
        first = sum(codes.shape[0] for codes in self.codes[:number])
        return slice(first, first + self.codes[number].shape[0])


class Loader(ABC):
    """Brings weights to the device. Several threads may use it at once."""

    @abstractmethod
    def prepared(self, matrix: Joined, activation: str, group_size: int | None) -> PreparedWeight:
        """For x of this type, with a scale for each `group_size` columns."""

    @abstractmethod
    def rows(self, codes: Codes) -> Array:
        """The bytes as they are."""


class Queue(ABC):
    """Work that runs in order, and perhaps only after the call that asks for it has returned.

    Host arrays must be left alone until a later mark has been waited for.
    """

    @abstractmethod
    def staging(self, words: int) -> NDArray[np.int32]:
        """Host memory for transfers."""

    @abstractmethod
    def upload(self, target: Array, values: NDArray[Any]) -> None: ...

    @abstractmethod
    def download(self, target: NDArray[Any], array: Array) -> None: ...

    @abstractmethod
    def set_flag(self, flags: Array, index: int) -> None: ...

    @abstractmethod
    def compiled(self, calls: Sequence[Call]) -> Call:
        """A function that queues these calls."""

    @abstractmethod
    def mark(self, slot: int) -> None: ...

    @abstractmethod
    def wait(self, slot: int) -> None:
        """For the work ahead of the slot's latest mark."""

    @abstractmethod
    def settle(self) -> None:
        """Afterwards no work is left. Any that nobody waits for may be dropped."""


class Place(ABC):
    name: str  # "cpu" or "cuda:N"
    step_tokens: int  # A longer prompt is read in chunks, beside the sequences that decode.
    reads_files: bool  # whether its loader is better off with codes that are still in their file
    lock: AbstractContextManager[Any]  # for all that puts work on the device

    @abstractmethod
    def check(self, decoder: Decoder, dtype: str, cache_dtype: str) -> None:
        """Raises if it lacks any operator that such a model needs, other than the products."""

    @abstractmethod
    def loading(self) -> AbstractContextManager[Loader]:
        """The weights are ready when the block ends."""

    @abstractmethod
    def constant(self, values: NDArray[Any]) -> Array: ...

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: str) -> Array: ...

    @abstractmethod
    def room(self) -> int:
        """The bytes that more weights, or a call's buffers, may take."""

    @abstractmethod
    def queue(self) -> Queue: ...
