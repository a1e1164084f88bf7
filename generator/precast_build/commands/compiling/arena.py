"""Plans the arena, in which buffers that are never in use together share their memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from precast_build.spec.expression import round_up
from precast_build.spec.model_file import ALIGNMENT


class Lifetime(NamedTuple):
    first: int  # of the calls that use the buffer
    last: int
    size: int  # in bytes, at the model's usual sizes


def plan_arena(lifetimes: Mapping[str, Lifetime]) -> dict[str, list[str]]:
    """For each buffer, from the bottom up, those that it must lie above.

    Of any two buffers that one call may see, one lies above the other. So the plan is right at
    every size, and the usual sizes only make it tight.
    """
    neighbours = _neighbours(lifetimes)
    spans: dict[str, tuple[int, int]] = {}
    for name in sorted(lifetimes, key=lambda name: -lifetimes[name].size):
        size = round_up(lifetimes[name].size, ALIGNMENT)
        start = _lowest_gap(size, [spans[other] for other in neighbours[name] if other in spans])
        spans[name] = start, start + size
    plan: dict[str, list[str]] = {}
    for name in sorted(spans, key=spans.__getitem__):
        plan[name] = [other for other in neighbours[name] if other in plan]
    return plan


def _neighbours(lifetimes: Mapping[str, Lifetime]) -> dict[str, list[str]]:
    """For each buffer, the others whose lifetimes meet its own."""
    found: dict[str, list[str]] = {}
    alive: list[str] = []
    for name in sorted(lifetimes, key=lambda name: lifetimes[name].first):
        alive = [other for other in alive if lifetimes[other].last >= lifetimes[name].first]
        found[name] = alive.copy()
        for other in alive:
            found[other].append(name)
        alive.append(name)
    return found


def _lowest_gap(size: int, taken: list[tuple[int, int]]) -> int:
    start = 0
    for begin, end in sorted(taken):
        if start + size <= begin:
            break
        start = max(start, end)
    return start
