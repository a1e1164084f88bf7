"""Memory that a model lends to one call at a time, and keeps for the next."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from precast import _driver
from precast._arrays.host import untouched_zeros
from precast._spec.expression import round_up
from precast._spec.model_file import ALIGNMENT


class Block(NamedTuple):
    address: int
    size: int
    owner: Any  # On the host it is an array of bytes.


class Pool:
    """It has as many blocks as were ever in use at once. Threads can share it."""

    def __init__(self, allocate: Callable[[int], Block]) -> None:
        self._allocate = allocate
        self._idle: list[Block] = []

    def take(self, size: int) -> Block:
        try:
            block = self._idle.pop()
        except IndexError:
            return self._allocate(size)
        if block.size >= size:
            return block
        del block  # which frees it before its successor is made
        return self._allocate(size)

    def give_back(self, block: Block) -> None:
        self._idle.append(block)

    @contextmanager
    def lending(self, size: int) -> Iterator[Block]:
        block = self.take(size)
        try:
            yield block
        finally:
            self.give_back(block)


def host_block(size: int) -> Block:
    memory = untouched_zeros([size])
    return Block(memory.ctypes.data, size, memory)


def pinned_block(device: _driver.Device, size: int) -> Block:
    memory: np.ndarray[Any, Any] = _driver.pinned_bytes(device, max(size, 1))
    return Block(memory.ctypes.data, size, memory)


def gpu_block(device: _driver.Device, size: int) -> Block:
    buffer = _driver.Buffer(device, size)
    return Block(buffer.address, size, buffer)


def starts_of(sizes: Iterable[int]) -> list[int]:
    """Where arrays of so many bytes start if they follow each other, and last where they end."""
    return [0, *itertools.accumulate(round_up(size, ALIGNMENT) for size in sizes)]
