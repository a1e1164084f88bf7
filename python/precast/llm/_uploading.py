"""Brings weights to a GPU. Threads read pieces into pinned memory, and the GPU puts them in order.

All of it is queued on one stream, so GPU memory is free again once its last use is queued.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from queue import Empty, SimpleQueue

import numpy as np

from precast import _driver, _native
from precast._arrays.device import DeviceArray, Lane
from precast._arrays.host import row_chunks
from precast._operators.decoder import gather, transpose
from precast._operators.matmul.kernel_weight import lay_out
from precast._operators.matmul.preparation import PreparedWeight, place_on_gpu, requested_kind
from precast._spec.expression import round_up
from precast._weights import QuantizedWeight
from precast.llm._codes import Codes, HostCodes
from precast.llm._place import Joined, Loader

_PIECE_BYTES = 2**23
_MOST_GATHERED_ROWS = 2**16  # in a piece
_MOST_CHANNELS = 8
_ALIGNMENT = 256
_MOST_KEPT_BYTES = 2**28  # of a thread's staging. Only a head needs more.


class _Channel:
    """Carries one piece at a time."""

    def __init__(self, lane: Lane, size: int) -> None:
        self.pinned, self.landing = _driver.pinned_bytes(lane.device, size), lane.empty(size, "u1")
        self.sent = _native.Event(lane.device.native)


class Uploader(Loader):
    def __init__(self, lane: Lane) -> None:
        self._lane, self._stream = lane, lane.stream
        self._numbers = lane.upload(np.arange(_MOST_GATHERED_ROWS, dtype=np.int32))
        self._senders = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_CHANNELS))
        self._own = threading.local()  # a sender's channel
        self._stagings: SimpleQueue[DeviceArray] = SimpleQueue()
        self._choosing = threading.Lock()  # so that threads share plans, which are slow to make

    def close(self) -> None:
        try:
            self._stream.synchronize()
        finally:
            self._senders.shutdown()

    def rows(self, codes: Codes) -> DeviceArray:
        target = self._lane.empty(codes.shape, np.uint8)
        self._send([(codes, target)])
        return target

    def prepared(self, matrix: Joined, activation: str, group_size: int | None) -> PreparedWeight:
        weight = QuantizedWeight._of(matrix.terms)
        kind = requested_kind(weight, activation, group_size, False, dependent_launch=True)
        with self._choosing:
            ready, arrays = place_on_gpu(weight, kind, self._lane.device.ordinal)
        sizes = [round_up(array.nbytes, _ALIGNMENT) for array in arrays.values()]
        staging = self._staging(sum(sizes))
        addresses, transfers, start = {}, [], 0
        for (name, array), size in zip(arrays.items(), sizes, strict=True):
            target, start = staging[start : start + array.nbytes], start + size
            addresses[name] = target.address
            if name == "codes":
                rows = target.reshape(array.shape)
                transfers += [(c, rows[matrix.rows_of(i)]) for i, c in enumerate(matrix.codes)]
            else:
                values = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8)
                transfers.append((HostCodes(values), target.reshape(values.shape)))
        self._send(transfers)
        lay_out(ready._site.plan, arrays, addresses, ready._address, self._stream.handle)
        if staging.nbytes <= _MOST_KEPT_BYTES:
            self._stagings.put(staging)
        else:
            self._stream.synchronize()
        return ready

    def _staging(self, size: int) -> DeviceArray:
        with suppress(Empty):
            if (kept := self._stagings.get_nowait()).nbytes >= size:
                return kept
            self._stream.synchronize()
        return self._lane.empty(size, np.uint8)

    def _send(self, transfers: list[tuple[Codes, DeviceArray]]) -> None:
        """It returns when all is queued."""
        pieces = [
            self._senders.submit(self._send_piece, codes, rows, target)
            for codes, target in transfers
            for rows in _pieces(codes, target)
        ]
        wait(pieces)
        for piece in pieces:
            piece.result()

    def _channel(self, size: int) -> _Channel:
        channel: _Channel | None = getattr(self._own, "channel", None)
        if channel is None or channel.pinned.size < size:
            self._stream.synchronize()
            channel = self._own.channel = _Channel(self._lane, size)
        return channel

    def _send_piece(self, codes: Codes, rows: slice, target: DeviceArray) -> None:
        shape = rows.stop - rows.start, codes.stored_shape[1]
        channel = self._channel(max(_PIECE_BYTES, shape[1]))
        piece = channel.pinned[: shape[0] * shape[1]].reshape(shape)
        channel.sent.wait()
        codes.read(rows.start, piece)
        is_direct = target.is_contiguous and not codes.is_transposed
        self._stream.upload((target[rows] if is_direct else channel.landing).address, piece)
        channel.sent.record(self._stream.handle)
        if is_direct:
            return
        words, out = channel.landing[: piece.size].reshape(shape).view("i4"), target.view("i4")
        if codes.is_transposed:
            transpose(words, out[:, rows], dependent_launch=False)
        else:
            gather(words, self._numbers[: len(words)], out[rows], dependent_launch=False)


def _pieces(codes: Codes, target: DeviceArray) -> Iterator[slice]:
    rows, size = codes.stored_shape
    most = _PIECE_BYTES if target.is_contiguous else min(_PIECE_BYTES, _MOST_GATHERED_ROWS * size)
    return row_chunks(rows, size, most)
