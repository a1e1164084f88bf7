"""The tables of attention's results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import geometric_mean

import records
from attention.cases import DECODING, FLOOR, PAGED_PEERS, PROMPTS, ROPES, entrants
from printing import MISSING, print_failures, print_table
from records import AttentionCase

Times = dict[tuple[str, str], dict[str, float]]  # by format and workload, and then by contender

LABELS = {
    FLOOR: "Floor",
    "precast": "Precast",
    "precast_dependent": "Precast, dependent launches",
    "precast_unpacked": "Precast, `q` with four axes",
    "fa3": "FlashAttention-3",
    "xqa": "XQA",
    "flashinfer": "FlashInfer",
    "triton": "vLLM's Triton",
    "cudnn": "cuDNN, not paged",
}


def _lead(times: Times, format: str, workload: str) -> float | None:
    """None unless every paged peer has a time, since a lead over the others would mislead."""
    peers = [peer for peer in entrants(format, workload) if peer in PAGED_PEERS]
    found = times[format, workload]
    if not peers or not found.keys() >= {"precast", *peers}:
        return None
    return min(found[peer] for peer in peers) / found["precast"]


def _table(times: Times, title: str, format: str, workloads: Collection[str]) -> None:
    columns = [times[format, workload] for workload in workloads]
    rows: dict[str, Sequence[object]] = {
        label: [f"{column[name]:.1f}" if name in column else MISSING for column in columns]
        for name, label in LABELS.items()
        if any(name in column for column in columns)
    }
    if not rows:
        return
    rows["Precast / floor"] = [
        column["precast"] / column[FLOOR] if "precast" in column else MISSING for column in columns
    ]
    leads = [_lead(times, format, workload) for workload in workloads]
    if any(leads):
        rows["**Best paged peer / Precast**"] = [lead or MISSING for lead in leads]
    print_table(title, workloads, rows)
    if all(leads):
        least, where = min(zip(leads, workloads, strict=True))
        print(f"\nThe geometric mean is {geometric_mean(leads):.2f}.", end=" ")
        print(f"The least is {least:.2f}, at {where}.")


def report(stem: Path) -> None:
    outcomes, times = records.read(Path(f"{stem}-attention.csv"), AttentionCase), defaultdict(dict)
    for case, microseconds, _ in outcomes:
        if microseconds is not None:
            times[case.format, case.workload][case.peer] = microseconds
    _table(times, "Decoding, µs at", "bf16", DECODING)
    _table(times, "Decoding with an FP8 cache, µs at", "fp8", DECODING)
    _table(times, "Chunks and prompts, µs at", "bf16", PROMPTS)
    _table(times, "RoPE with the cache write, µs at", "bf16", ROPES)
    print_failures(outcomes)
