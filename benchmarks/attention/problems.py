"""Random operands of one layer's attention, and the check of a contender's result."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention.cases import HEAD_SIZE, HEADS, KV_HEADS, PAGE_SIZE, Workload
from operands import WrongResultError
from rounding import BF16, FP8
from timing import Call, copies_for_cold_l2

SCALE = HEAD_SIZE**-0.5
TOLERANCE = 0.01  # of a token's norm
_CHECKED_ROW_STEP = 37


class Contender(NamedTuple):
    """The fastest of its ways counts. Each takes keys and values, and gives the result."""

    ways: list[Callable[[Tensor, Tensor], Tensor]]
    copies: list[tuple[Tensor, ...]]  # of the keys and values, so that L2 stays cold
    tolerance: float = TOLERANCE


def cold_copies(tensor: Tensor) -> list[Tensor]:
    count = copies_for_cold_l2(tensor.nbytes) if tensor.is_cuda else 1
    return [tensor, *(tensor.clone() for _ in range(count - 1))]


class Problem:
    """The cache has vLLM's usual layout, [pages, page size, KV heads, 2 * D], in shuffled pages.

    q is [tokens, heads, D]. With an FP8 cache, whose scales are 1, q has only values of FP8.
    """

    def __init__(self, format: str, workload: Workload, device: str = "cuda") -> None:
        torch.manual_seed(0)
        self.device, self.dtype = device, FP8 if format == "fp8" else BF16
        self.queries, self.host_lengths = workload
        self.batch, self.longest = len(workload.lengths), max(workload.lengths)
        self.lengths = self.integers(workload.lengths)
        self.query_starts = self.starts([self.queries] * self.batch)
        self.page_counts = [math.ceil(length / PAGE_SIZE) for length in workload.lengths]
        self.pages = torch.randperm(sum(self.page_counts), dtype=torch.int32, device=device)
        self.table = torch.nn.utils.rnn.pad_sequence(self.pages.split(self.page_counts), True)
        random = functools.partial(torch.randn, dtype=BF16, device=device)
        self.q = random(self.batch * self.queries, HEADS, HEAD_SIZE).to(self.dtype).to(BF16)
        self.cache = random(len(self.pages), PAGE_SIZE, KV_HEADS, 2 * HEAD_SIZE).to(self.dtype)
        self._rows = self.integers({*range(0, self.queries, _CHECKED_ROW_STEP), self.queries - 1})

    def integers(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def starts(self, counts: Iterable[int]) -> Tensor:
        return self.integers(itertools.accumulate(counts, initial=0))

    def tokens_of(self, sequence: int) -> Tensor:
        """[length, KV heads, 2 * D]"""
        pages = self.table[sequence, : self.page_counts[sequence]]
        tokens = self.cache.view(torch.int32)[pages].view(self.dtype).flatten(0, 1)
        return tokens[: self.host_lengths[sequence]]

    @functools.cached_property
    def copies(self) -> list[tuple[Tensor, ...]]:
        return [cache.chunk(2, dim=3) for cache in cold_copies(self.cache)]

    def output(self) -> Tensor:
        return torch.full_like(self.q, math.nan)

    def checked_ways(self, contender: Contender) -> list[list[Call]]:
        """The second of two calls counts, so that a counter which was not reset shows."""
        for way in contender.ways:
            way(*contender.copies[0]).fill_(math.nan)
            y = way(*contender.copies[0]).reshape(self.batch, self.queries, -1)[:, self._rows]
            check(y, self._expected, contender.tolerance)
        return [[functools.partial(w, *copy) for copy in contender.copies] for w in contender.ways]

    @functools.cached_property
    def _expected(self) -> Tensor:
        return torch.stack([self._exact(sequence) for sequence in range(self.batch)])

    def _exact(self, sequence: int) -> Tensor:
        keys, values = self.tokens_of(sequence).float().chunk(2, dim=2)
        q = self.q[sequence * self.queries + self._rows].float().unflatten(1, (KV_HEADS, -1))
        scores = torch.einsum("qhgd,khd->hgqk", q, keys) * SCALE
        own = self._rows[:, None] + len(keys) - self.queries
        is_later = torch.arange(len(keys), device=self.device) > own
        weights = scores.masked_fill(is_later, -math.inf).softmax(-1)
        return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)


def check(result: Any, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    """A token is the last axis."""
    error = float(((result.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error < tolerance:
        raise WrongResultError(f"a token's relative error is {error:.3g}")
