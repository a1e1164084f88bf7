"""A model on a GPU. It has a stream of its own, on which each step is a captured graph."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast import _driver, _native
from precast._arrays.device import Lane
from precast._operators.attention.call import attention
from precast._operators.attention.gpu import HEAD_SIZES
from precast._operators.decoder import gather
from precast._operators.gated.activation import gated_activation
from precast._operators.norm.call import rms_norm
from precast._operators.sampling.call import sample
from precast._spec.dtypes import ACTIVATION_TYPES
from precast._spec.errors import DriverError, UnsupportedError
from precast.llm._description import Decoder
from precast.llm._place import Array, Call, Loader, Place, Queue
from precast.llm._uploading import Uploader

CPU_ADVICE = 'To run on the CPU, pass device="cpu" or --device cpu'
_RESERVE = 2**28  # bytes, for the graphs and the operators' scratch


class Gpu(Place):
    step_tokens = 2048
    reads_files = True

    def __init__(self, ordinal: int) -> None:
        self.name, self.lock = f"cuda:{ordinal}", threading.Lock()
        try:
            self._device = _driver.device(ordinal)
        except DriverError as error:
            raise DriverError(f"{error}. {CPU_ADVICE}") from None
        # Making a context is slow, so it goes on while the caller reads the tokenizer.
        opener = ThreadPoolExecutor(1)
        self._stream = opener.submit(_driver.Stream, self._device)
        opener.shutdown(wait=False)

    @functools.cached_property
    def _lane(self) -> Lane:
        return Lane(self._device, self._stream.result())

    def check(self, decoder: Decoder, dtype: str, cache_dtype: str) -> None:
        """It captures a call of each, which loads the kernels and runs none."""
        if decoder.head_size not in HEAD_SIZES:
            raise UnsupportedError(
                f"the model's heads have the size {decoder.head_size}, and attention on a GPU "
                f"takes {', '.join(map(str, HEAD_SIZES))}. {CPU_ADVICE}"
            )
        new, key_shape = self._lane.empty, (1, 1, decoder.kv_heads, decoder.head_size)
        q, key = new((1, 1, decoder.heads, decoder.head_size), dtype), new(key_shape, dtype)
        cache = new((2, *key_shape), ACTIVATION_TYPES[cache_dtype].storage)
        x, tokens = new((1, decoder.hidden), dtype), new(1, "int32")

        def launch() -> None:
            attention(q, cache[0], cache[1], new_k=key, new_v=key)
            gather(x, tokens, rms_norm(x, x[0]))
            sample(gated_activation(x, x))

        self._lane.capture(launch)

    @contextmanager
    def loading(self) -> Iterator[Loader]:
        with closing(Uploader(self._lane)) as uploader:
            yield uploader

    def constant(self, values: NDArray[Any]) -> Array:
        return self._lane.upload(values)

    def zeros(self, shape: Sequence[int], dtype: str) -> Array:
        return self._lane.zeros(shape, dtype)

    def room(self) -> int:
        return max(self._device.native.free_bytes() - _RESERVE, 0)

    def queue(self) -> Queue:
        return _Streamed(self._lane)


class _Streamed(Queue):
    def __init__(self, lane: Lane) -> None:
        self._lane, self._stream = lane, lane.stream
        self._events = [_native.Event(lane.device.native) for _ in range(2)]

    def staging(self, words: int) -> NDArray[np.int32]:
        return _driver.pinned_bytes(self._lane.device, 4 * words).view(np.int32)

    def upload(self, target: Array, values: NDArray[Any]) -> None:
        self._stream.upload(target.address, values)

    def download(self, target: NDArray[Any], array: Array) -> None:
        self._stream.start_download(array.address, target)

    def set_flag(self, flags: Array, index: int) -> None:
        self._stream.fill(flags.address + index, 1, 1)

    def compiled(self, calls: Sequence[Call]) -> Call:
        def launch() -> None:
            for call in calls:
                call()

        captured = self._lane.capture(launch)
        return lambda: captured.graph.replay()  # which keeps the graph's memory too

    def mark(self, slot: int) -> None:
        self._events[slot].record(self._stream.handle)

    def wait(self, slot: int) -> None:
        self._events[slot].wait()

    def settle(self) -> None:
        for event in self._events:
            event.wait()
