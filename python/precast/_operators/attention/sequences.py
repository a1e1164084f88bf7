"""Where each sequence's queries and keys lie, whatever the arrays that say so hold."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._operators.operands import Views

_LONGEST = 2**31 - 1


@dataclass(frozen=True)
class Sequence:
    """A key's *place* is its number in the sequence, with any padding on the left counted."""

    rows: int | slice  # its part of q and out
    queries: int
    start: int  # the place of its first key
    length: int
    pages: NDArray[np.int64]  # -1 for one that is outside the cache
    page_size: int

    @property
    def query_places(self) -> NDArray[np.int64]:
        return np.arange(self.length - self.queries, self.length, dtype=np.int64)

    @property
    def stop(self) -> int:
        """The place after its last key that the page table has room for."""
        return min(self.length, len(self.pages) * self.page_size)

    def slots(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """-1 for a place that holds no key."""
        slots = np.full(len(places), -1, np.int64)
        is_held = (places >= self.start) & (places < self.stop)
        columns, offsets = np.divmod(places[is_held], self.page_size)
        pages = self.pages[columns]
        slots[is_held] = np.where(pages >= 0, pages * self.page_size + offsets, -1)
        return slots


def sequences_of(views: Views) -> list[Sequence]:
    """Those that have queries."""
    page_count, page_size = views["k"].shape[:2]
    table = views.get("page_table", np.arange(page_count)[:, None]).astype(np.int64)
    table[(table < 0) | (table >= page_count)] = -1
    lengths = _places(views.get("lengths", np.full(len(table), page_size)))
    starts = _places(views.get("key_starts", np.zeros(len(table), np.int64)))
    return [
        Sequence(rows, queries, starts[b], lengths[b], table[b], page_size)
        for b, (rows, queries) in enumerate(_query_rows(views))
        if queries
    ]


def _places(array: NDArray[Any]) -> list[int]:
    return [min(max(place, 0), _LONGEST) for place in array.tolist()]


def _query_rows(views: Views) -> list[tuple[int | slice, int]]:
    q = views["q"]
    if "query_starts" not in views:
        return [(b, q.shape[1]) for b in range(len(q))]
    # Where the starts fall back, as after padding with zeros, a sequence has no queries.
    edges = np.maximum.accumulate(np.clip(views["query_starts"], 0, len(q))).tolist()
    return [(slice(start, stop), stop - start) for start, stop in pairwise(edges)]
