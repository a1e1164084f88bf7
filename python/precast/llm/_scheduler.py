"""Which sequences run in each step, and which pages of the cache they hold."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._operators.sampling.arguments import INT64_END
from precast._spec.errors import InputError
from precast.llm._buffers import Capacity, pages_for
from precast.llm._detokenizer import Detokenizer
from precast.llm._sampling import Sampling
from precast.llm._step import Steps

STEP_TOKENS = 256  # A longer prompt is read in chunks, beside the sequences that decode.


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


def capacity_for(requests: Sequence[Request], max_batch: int, cache_tokens: int) -> Capacity:
    """Room for the longest requests to run together, as far as `cache_tokens` allows."""
    lengths = sorted((request.length for request in requests), reverse=True)[:max_batch]
    prompt_tokens = sum(len(request.prompt) for request in requests)
    return Capacity(
        tokens=max(min(prompt_tokens, STEP_TOKENS), len(lengths)),
        sequences=len(lengths),
        length=lengths[0],
        pages=min(sum(map(pages_for, lengths)), pages_for(cache_tokens)),
    )


class _Running:
    """A request that holds all the pages that it can need, so it never has to give way."""

    def __init__(self, request: Request, pages: list[int], vocabulary: int) -> None:
        self.request, self.pages = request, np.array(pages, np.int32)
        self.unread = request.prompt
        self.cached = self.made = 0
        self.seen = np.full(vocabulary, False)
        self.seen[request.prompt] = True


class Scheduler:
    def __init__(self, steps: Steps, requests: Sequence[Request], sampling: Sampling) -> None:
        self._steps, self._buffers, self._sampling = steps, steps.buffers, sampling
        self._waiting = deque(requests)
        self._running: list[_Running] = []
        self._free_pages = list(range(steps.buffers.capacity.pages))

    def pieces(self) -> Iterator[Piece]:
        while self._waiting or self._running:
            self._admit()
            for row, sequence in enumerate(self._step()):
                if len(sequence.unread) == 0:
                    yield self._accept(sequence, row)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._buffers.capacity.sequences:
            count = pages_for(self._waiting[0].length)
            if count > len(self._free_pages):
                return
            pages = [self._free_pages.pop() for _ in range(count)]
            vocabulary = self._buffers.logits.shape[1]
            self._running.append(_Running(self._waiting.popleft(), pages, vocabulary))

    def _step(self) -> list[_Running]:
        """Gives the sequences that ran. Older ones come first, so decoding never waits."""
        buffers, used = self._buffers, 0
        for array in (buffers.tokens, buffers.query_starts, buffers.lengths, buffers.last_tokens):
            array[:] = 0
        batch: list[_Running] = []
        for sequence in self._running:
            count = min(len(sequence.unread), buffers.capacity.tokens - used)
            if count == 0:
                break
            self._enter(sequence, len(batch), slice(used, used + count))
            batch.append(sequence)
            used += count
        buffers.query_starts[len(batch) :] = used
        self._steps.run(used, len(batch))
        return batch

    def _enter(self, sequence: _Running, row: int, tokens: slice) -> None:
        buffers, count = self._buffers, tokens.stop - tokens.start
        buffers.tokens[tokens], sequence.unread = sequence.unread[:count], sequence.unread[count:]
        sequence.cached += count
        buffers.query_starts[row], buffers.last_tokens[row] = tokens.start, tokens.stop - 1
        buffers.lengths[row] = sequence.cached
        buffers.page_table[row, : len(sequence.pages)] = sequence.pages
        buffers.seeds[row] = (self._sampling.seed + sequence.request.number) % INT64_END
        buffers.counters[row] = sequence.made
        if self._sampling.repetition_penalty != 1:
            buffers.seen[row] = sequence.seen

    def _accept(self, sequence: _Running, row: int) -> Piece:
        request, token = sequence.request, int(self._buffers.chosen[row])
        if not np.isfinite(self._buffers.logits[row, token]):
            raise InputError(
                f"the logits of prompt {request.number} are not finite: if the model runs in "
                "float16, whose range it may exceed, pass bfloat16 as dtype or --dtype"
            )
        sequence.made += 1
        sequence.unread, sequence.seen[token] = np.array([token], np.int32), True
        is_end = token in self._sampling.stop_tokens
        text = "" if is_end else request.text.add(token)
        if not (is_end or request.text.has_stopped or sequence.made == request.max_tokens):
            return Piece(request.number, token, text, None)
        text += request.text.rest()
        self._running.remove(sequence)
        self._free_pages += sequence.pages.tolist()
        finish = "stop" if is_end or request.text.has_stopped else "length"
        return Piece(request.number, token, text, finish)
