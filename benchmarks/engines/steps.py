"""Says where a decoding step's time goes, and which kernels break its chain of launches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

_LONGEST_NAME = 70


def describe_step(kernels: Iterable[Sequence[Any]]) -> list[str]:
    """A line for each name, in the order of first use. `kernels` has names, starts and ends.

    Chained kernels overlap, so each is charged the time since the one before it ended, which
    includes any wait for the host. One that started before that moment is early.
    """
    charges: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    last_end = None
    for name, start, end in sorted(kernels, key=lambda kernel: kernel[2]):
        since = start if last_end is None else last_end
        charges[name[:_LONGEST_NAME]].append((end - since, start < since))
        last_end = end
    return [
        f"{sum(time for time, _ in runs):.0f} us, {len(runs)} launches, "
        f"{sum(is_early for _, is_early in runs)} early: {name}"
        for name, runs in charges.items()
    ]
