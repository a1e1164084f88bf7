"""A model on the CPU."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._operators.attention.call import attention
from precast._operators.cpu_steps import steps_of
from precast._operators.gated.activation import gated_activation
from precast._operators.matmul.call import matmul
from precast._operators.matmul.preparation import PreparedWeight, prepare
from precast._operators.moe.call import moe
from precast._operators.norm.call import rms_norm
from precast._weights import QuantizedWeight
from precast.llm._codes import Codes, HostCodes
from precast.llm._description import Decoder
from precast.llm._place import Array, Call, Joined, Loader, Place, Queue

_OPERATORS_WITH_STEPS = (attention, gated_activation, matmul, moe, rms_norm)


class Cpu(Place, Loader):
    name = "cpu"
    step_tokens = 256
    reads_files = False
    lock = nullcontext()

    def check(self, decoder: Decoder, dtype: str, cache_dtype: str) -> None:
        return

    def loading(self) -> AbstractContextManager[Loader]:
        return nullcontext(self)

    def prepared(self, matrix: Joined, activation: str, group_size: int | None) -> PreparedWeight:
        packed = self.rows(matrix.codes[0])
        if len(matrix.codes) > 1:
            packed = np.empty_like(matrix.terms.packed)
            for number, codes in enumerate(matrix.codes):
                packed[matrix.rows_of(number)] = self.rows(codes)
        weight = QuantizedWeight._of(replace(matrix.terms, packed=packed))
        return prepare(weight, "cpu", activation, activation_group_size=group_size)

    def rows(self, codes: Codes) -> Array:
        assert isinstance(codes, HostCodes)
        return codes.packed

    def constant(self, values: NDArray[Any]) -> Array:
        return values

    def zeros(self, shape: Sequence[int], dtype: str) -> Array:
        """Their memory is taken now. That of `np.zeros` is taken as the steps first use it."""
        return np.full(shape, 0, dtype)

    def room(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def queue(self) -> Queue:
        return _Deferred()


class _Deferred(Queue):
    """Work runs when it is waited for, so a step that is queued ahead delays no token."""

    def __init__(self) -> None:
        self._work: deque[Call | int] = deque()  # A number is a mark.

    def staging(self, words: int) -> NDArray[np.int32]:
        return np.zeros(words, np.int32)

    def upload(self, target: Array, values: NDArray[Any]) -> None:
        self._work.append(partial(np.copyto, target, values))

    def download(self, target: NDArray[Any], array: Array) -> None:
        self.upload(target, array)

    def set_flag(self, flags: Array, index: int) -> None:
        self._work.append(partial(flags.put, index, True))

    def compiled(self, calls: Sequence[Call]) -> Call:
        """The checks of a call take longer than a small model's kernels, so they run only now."""
        steps: list[Call] = []
        for call in calls:
            is_in_steps = isinstance(call, partial) and call.func in _OPERATORS_WITH_STEPS
            steps += steps_of(call) if is_in_steps else [call]
        return partial(self._work.extend, steps)

    def mark(self, slot: int) -> None:
        self._work.append(slot)

    def wait(self, slot: int) -> None:
        while (item := self._work.popleft()) != slot:
            if callable(item):
                item()

    def settle(self) -> None:
        self._work.clear()
