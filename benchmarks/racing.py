"""Races between calls that have been checked, for the benchmarks of experts and of attention."""

from __future__ import annotations

import gc
from collections.abc import Iterator

import torch

import timing
from heats import failed
from records import AnyCase, Outcome
from timing import Call

ROUNDS = 3


def race(calls: dict[AnyCase, list[Call]], rough_microseconds: float) -> Iterator[Outcome]:
    """An outcome for each case, which are the keys."""
    try:
        times = timing.race(calls, rough_microseconds, ROUNDS)
    except Exception as error:
        if len(calls) == 1:
            yield from failed(list(calls), error)
            return
        for case, way in calls.items():  # Alone, only the one at fault loses its time.
            yield from race({case: way}, rough_microseconds)
    else:
        yield from (Outcome(case, microseconds) for case, microseconds in times.items())


def fastest(ways: list[list[Call]], rough_microseconds: float) -> list[Call]:
    """Chosen in a race of its own, so that noise cannot flatter its final time."""
    if len(ways) == 1:
        return ways[0]
    times = timing.race(dict(enumerate(ways)), rough_microseconds, rounds=1)
    return ways[min(times, key=times.__getitem__)]


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
