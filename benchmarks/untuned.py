"""How close the hardware model's choice comes to tuning, on shapes that it was not fitted to."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

from operands import WrongResultError
from precast import _driver
from precast._bench.matmul.trial import Trial
from precast._packs.pack import built_in_pack
from records import Case, Outcome

FORMAT = "int4_g128_bfloat16"
SHAPES = [
    *[(9216, 3072), (3072, 3072), (16384, 3072), (3072, 8192)],  # Phi-3 mini
    *[(1152, 3072), (3072, 384), (2048, 3072), (3072, 1024)],  # the same, a shard of eight
    *[(8192, 6144), (6144, 6144), (32768, 6144), (6144, 16384)],  # Mixtral 8x22B
]
BATCHES = (1, 16, 64, 256, 1024)
MOST_BLOCKS_WITH_SPLIT = 600  # several waves: beyond that a split only adds work


def _rivals(schedules: dict[str, Any], m: int, n: int) -> Iterator[tuple[str, int]]:
    """Every schedule and split, but for tiles that are far too small or large for M."""
    for name, schedule in schedules.items():
        tokens, rows = schedule["tokens"], schedule["rows"]
        if min(m, 256) // 4 <= tokens <= max(32, 2 * m):
            tiles = -(-m // tokens) * -(-n // rows)
            most = min(schedule["max_split"], max(1, MOST_BLOCKS_WITH_SPLIT // tiles))
            yield from ((name, split) for split in range(1, most + 1))


def measure() -> Iterator[Outcome]:
    pack, device = built_in_pack(), _driver.device(0)
    for n, k in SHAPES:
        kind = pack.kind(FORMAT, n, k)
        if pack.lists(kind, 0):
            raise ValueError(f"the wheel's catalog has {n} x {k}: choose another shape here")
        schedules = pack.family(kind, 0)["schedules"]
        trial = Trial(pack, kind, device, max(BATCHES), cold=True)
        for m in BATCHES:
            rivals = [pack.plan(kind, 0, *rival) for rival in _rivals(schedules, m, n)]
            plans = {"precast": pack.plan(kind, 0)}
            plans["precast_tuned"] = min(rivals, key=lambda plan, m=m: trial.timer(plan, m)())
            if faults := [fault for plan in plans.values() if (fault := trial.fault(plan, m))]:
                raise WrongResultError(f"at {m} x {n} x {k}: {faults}")
            timers = {name: trial.timer(plan, m) for name, plan in plans.items()}
            rounds = [{name: timer() for name, timer in timers.items()} for _ in range(5)]
            for name in plans:
                time = statistics.median(times[name] for times in rounds)
                yield Outcome(Case(name, "w4a16", m, n, k), time)
