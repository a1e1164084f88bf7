"""Which sequences run in each step, and which pages of the cache they hold.

A step starts before the tokens of the one ahead of it are read. So a sequence that ends with a stop
token has a row in one more step, whose result is dropped.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._operators.sampling.arguments import INT64_END
from precast._spec.errors import InputError
from precast.llm._buffers import Capacity, Size, pages_for, rounded
from precast.llm._detokenizer import Detokenizer
from precast.llm._sampling import Sampling
from precast.llm._steps import Step, Steps


class Piece(NamedTuple):
    """One new token of one prompt's text."""

    prompt: int  # its place among the prompts
    token: int
    text: str  # which is empty while a character or a stop string may be incomplete
    finish: str | None  # "stop" or "length" in a prompt's last piece


class Request(NamedTuple):
    number: int
    prompt: NDArray[np.int32]
    max_tokens: int
    text: Detokenizer

    @property
    def length(self) -> int:
        """The last new token is never read, so the cache needs no room for it."""
        return len(self.prompt) + self.max_tokens - 1


def capacity_for(
    requests: Sequence[Request], max_batch: int, cache_tokens: int, step_tokens: int
) -> Capacity:
    """Room for the longest requests to run together, as far as `cache_tokens` allows."""
    lengths = sorted((request.length for request in requests), reverse=True)[:max_batch]
    prompt_tokens = sum(len(request.prompt) for request in requests)
    return Capacity(
        tokens=max(min(prompt_tokens, step_tokens), len(lengths)),
        sequences=len(lengths),
        width=pages_for(lengths[0]),
        pages=min(sum(map(pages_for, lengths)), pages_for(cache_tokens)),
    )


class _Running:
    """A request that holds all the pages that it can need, so it never has to give way."""

    def __init__(self, request: Request, pages: list[int], seed: int) -> None:
        self.request, self.pages, self.seed = request, np.array(pages, np.int32), seed
        self.prompt_tokens, self.length = len(request.prompt), request.length
        self.cached = 0  # tokens, once the steps that have started are done
        self.row = 0  # in its latest step
        self.made, self.last_token, self.has_ended = 0, int(request.prompt[-1]), False
        self.seen: NDArray[np.bool_] | None = None  # for a repetition penalty


class _Started(NamedTuple):
    step: Step
    batch: list[_Running]
    choosing: list[bool]  # for each row, whether its whole prompt is read


class Scheduler:
    def __init__(
        self, steps: Steps, requests: Sequence[Request], sampling: Sampling, capacity: Capacity
    ) -> None:
        """The buffers may have room for more than `capacity`, which changes no batch."""
        self._steps, self._sampling, self._capacity = steps, sampling, capacity
        self._choice = sampling.without_texts()
        self._waiting = deque(requests)
        self._running: list[_Running] = []
        self._free_pages = list(range(capacity.pages))
        self._seen_by: dict[int, _Running] = {}  # whose tokens each row of the buffers has

    def pieces(self) -> Iterator[Piece]:
        earlier: _Started | None = None
        while self._waiting or self._running:
            self._admit()
            later = self._start()
            pieces = self._read(earlier) if earlier else []
            if later:
                self._end(later)
            earlier = later
            yield from pieces

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._capacity.sequences:
            count = pages_for(self._waiting[0].length)
            if count > len(self._free_pages):
                return
            request, pages = self._waiting.popleft(), [self._free_pages.pop() for _ in range(count)]
            sequence = _Running(request, pages, (self._sampling.seed + request.number) % INT64_END)
            if self._sampling.penalizes:
                sequence.seen = np.full(self._steps.buffers.seen.shape[1], False)
                sequence.seen[request.prompt] = True
            self._running.append(sequence)

    def _start(self) -> _Started | None:
        """Older sequences come first, so one that decodes is in every step."""
        batch, counts, room = [], [], self._capacity.tokens
        for sequence in self._running:
            if room and sequence.cached < sequence.length:
                batch.append(sequence)
                counts.append(min(max(sequence.prompt_tokens - sequence.cached, 1), room))
                room -= counts[-1]
        if not batch:
            return None
        size = Size(*map(rounded, (sum(counts), len(batch), max(counts), self._capacity.width)))
        step = self._steps.open(size, self._choice)
        self._fill(step, batch, counts)
        self._steps.start(step)
        return _Started(step, batch, [item.cached >= item.prompt_tokens for item in batch])

    def _fill(self, step: Step, batch: list[_Running], counts: list[int]) -> None:
        inputs, rows, start = step.inputs, len(batch), 0
        first_fresh = self._steps.buffers.output_rows
        for row, (sequence, count) in enumerate(zip(batch, counts, strict=True)):
            stop = start + count
            if sequence.cached < sequence.prompt_tokens:
                inputs.fresh[start:stop] = sequence.request.prompt[sequence.cached :][:count]
                inputs.sources[start:stop] = np.arange(start, stop) + first_fresh
            else:
                inputs.sources[start] = sequence.row
            inputs.page_table[row, : len(sequence.pages)] = sequence.pages
            sequence.cached, sequence.row, start = sequence.cached + count, row, stop
        stops = np.cumsum(counts)
        inputs.query_starts[1 : rows + 1], inputs.query_starts[rows + 1 :] = stops, start
        inputs.last_tokens[:rows] = stops - 1
        inputs.lengths[:rows] = [item.cached for item in batch]
        inputs.seeds[:rows] = [item.seed for item in batch]
        inputs.counters[:rows] = [max(item.cached - item.prompt_tokens, 0) for item in batch]

    def _end(self, started: _Started) -> None:
        """A penalty needs the tokens of the step before, which have only now been read."""
        for row, sequence in enumerate(started.batch if self._sampling.penalizes else ()):
            assert sequence.seen is not None
            if self._seen_by.get(row) is sequence:
                self._steps.mark_seen(row, sequence.last_token)
            else:
                self._steps.set_seen(row, sequence.seen)
                self._seen_by[row] = sequence
        self._steps.end(started.step)

    def _read(self, started: _Started) -> list[Piece]:
        rows = zip(started.batch, started.choosing, *self._steps.read(started.step), strict=False)
        return [
            self._accept(sequence, token, is_finite)
            for sequence, chooses, token, is_finite in rows
            if chooses and not sequence.has_ended
        ]

    def _accept(self, sequence: _Running, token: int, is_finite: bool) -> Piece:
        request = sequence.request
        if not is_finite:
            raise InputError(
                f"the logits of prompt {request.number} are not finite: if the model runs in "
                "float16, whose range it may exceed, pass bfloat16 as dtype or --dtype"
            )
        sequence.made, sequence.last_token = sequence.made + 1, token
        if sequence.seen is not None:
            sequence.seen[token] = True
        is_end = token in self._sampling.stop_tokens
        text = "" if is_end else request.text.add(token)
        if not (is_end or request.text.has_stopped or sequence.made == request.max_tokens):
            return Piece(request.number, token, text, None)
        text += request.text.rest()
        sequence.has_ended = True
        self._running.remove(sequence)
        self._free_pages += sequence.pages.tolist()
        finish = "stop" if is_end or request.text.has_stopped else "length"
        return Piece(request.number, token, text, finish)
