"""The table of the small kernels' results."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import records
from printing import MISSING, print_table
from records import StepCase

LABELS = {
    "floor": "Floor",
    "precast": "Precast",
    "precast_dependent": "Precast, dependent launches",
    "vllm": "vLLM",
    "compiled": "torch.compile",
    "torch": "torch",
}


def report(stem: Path) -> None:
    outcomes = records.read(Path(f"{stem}-small-kernels.csv"), StepCase)
    times: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    for (peer, work, tokens), microseconds, _ in outcomes:
        if microseconds is not None:
            times[work, tokens][peer] = microseconds
    peers = [peer for peer in LABELS if any(peer in row for row in times.values())]
    rows = {
        f"{work}, {tokens}": [times[work, tokens].get(peer, MISSING) for peer in peers]
        for work, tokens in sorted(times)
    }
    if rows:
        print_table("Work and tokens, µs", map(LABELS.get, peers), rows)
    for (peer, work, tokens), microseconds, failure in outcomes:
        if microseconds is None:
            print(f"FAILED: {peer}, {work} at {tokens} tokens: {failure}")
