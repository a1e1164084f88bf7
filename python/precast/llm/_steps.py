"""Runs steps over one set of buffers. Two can be under way, so a GPU never waits for the host."""

from __future__ import annotations

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast.llm._buffers import Buffers, Capacity, Inputs, Size
from precast.llm._description import Decoder
from precast.llm._layers import Weights
from precast.llm._place import Call, Place
from precast.llm._sampling import Sampling
from precast.llm._step import Plan

_MOST_PROGRAMS = 64  # since each call may have other sampling settings


class _Program(NamedTuple):
    """The work of one size of step. Each slot has host memory of its own."""

    blocks: list[NDArray[np.int32]]  # by slot
    inputs: list[Inputs]
    body: Call
    ending: Call | None  # the choice of tokens, if it has to wait for `Steps.mark_seen`


class Step(NamedTuple):
    slot: int
    program: _Program

    @property
    def inputs(self) -> Inputs:
        return self.program.inputs[self.slot]


class Steps:
    """A step is opened, filled, started and ended. It is read before the next but one is opened."""

    def __init__(self, decoder: Decoder, weights: Weights, place: Place, room: Capacity) -> None:
        self._decoder, self._weights, self._lock = decoder, weights, place.lock
        with self._lock:
            self.buffers = buffers = Buffers(decoder, weights, place, room)
        self._queue = queue = place.queue()
        self._host = [queue.staging(len(buffers.words)) for _ in range(2)]
        self._programs: OrderedDict[tuple[Size, Sampling | None], _Program] = OrderedDict()
        self._slot = 0

    def open(self, size: Size, sampling: Sampling | None) -> Step:
        """Its inputs are zeros. Without `sampling`, it ends with the logits."""
        if (program := self._programs.get(key := (size, sampling))) is None:
            program = self._programs[key] = self._program(size, sampling)
            if len(self._programs) > _MOST_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        self._slot = 1 - self._slot
        program.blocks[self._slot].fill(0)
        return Step(self._slot, program)

    def start(self, step: Step) -> None:
        with self._lock:
            block = step.program.blocks[step.slot]
            self._queue.upload(self.buffers.inputs[: len(block)], block)
            step.program.body()
            if step.program.ending is None:
                self._fetch(step)

    def set_seen(self, row: int, seen: NDArray[np.bool_]) -> None:
        with self._lock:
            self._queue.upload(self.buffers.seen[row], seen)

    def mark_seen(self, row: int, token: int) -> None:
        with self._lock:
            self._queue.set_flag(self.buffers.seen[row], token)

    def end(self, step: Step) -> None:
        if step.program.ending is not None:
            with self._lock:
                step.program.ending()
                self._fetch(step)

    def read(self, step: Step) -> tuple[list[int], list[bool]]:
        """Each row's new token, and whether its logits were finite."""
        self._queue.wait(step.slot)
        host, rows = self._host[step.slot], self.buffers.output_rows
        # A value that overflows inside the model spoils every logit, so one stands for all.
        return host[rows : 2 * rows].tolist(), np.isfinite(host[:rows].view(np.float32)).tolist()

    def read_logits(self, step: Step, out: NDArray[np.float32]) -> None:
        self._queue.wait(step.slot)
        with self._lock:
            self._queue.download(out, self.buffers.logits[: len(out)])
            self._queue.mark(step.slot)
        self._queue.wait(step.slot)

    def settle(self) -> None:
        """Afterwards another call may use the buffers."""
        self._queue.settle()

    def _fetch(self, step: Step) -> None:
        outputs = self.buffers.outputs
        self._queue.download(self._host[step.slot][: len(outputs)], outputs)
        self._queue.mark(step.slot)

    def _program(self, size: Size, sampling: Sampling | None) -> _Program:
        plan = Plan(self._decoder, self._weights, self.buffers, size)
        body, choice = list(plan.to_logits()), list(plan.to_tokens(sampling) if sampling else ())
        first, words = len(self.buffers.outputs), Inputs.block_words(size)
        blocks = [host[first : first + words] for host in self._host]
        inputs = [Inputs.within(block, size) for block in blocks]
        with self._lock:
            if sampling is not None and sampling.penalizes:
                return _Program(blocks, inputs, *map(self._queue.compiled, (body, choice)))
            return _Program(blocks, inputs, self._queue.compiled(body + choice), None)
