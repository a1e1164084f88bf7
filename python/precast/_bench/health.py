"""`precast check` and `precast bench`: is the wheel right on this GPU, and how fast is it?"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

from precast import _driver
from precast._bench.trial import Trial
from precast._errors import PrecastError, UnsupportedError
from precast._plans import Pack, WeightKind

# No tile divides these. K also has a short last group, and more steps than any ring has slots.
CHECK_N, CHECK_K, CHECK_M = 601, 4672, (1, 267)
CHECK_SPLIT = 3


def runnable_families(pack: Pack, device: _driver.Device) -> Iterator[dict[str, Any]]:
    refusal, found = None, False
    for family in pack.description["families"]:
        try:
            plan = pack.plan(WeightKind.of_format(family["format"], 1, 1), device.ordinal)
        except UnsupportedError as error:
            refusal = error
            continue
        if plan.explain(1)["architecture"] == family["architecture"]:
            found = True
            yield family
    if refusal and not found:
        raise refusal


def pinned_schedules(family: dict[str, Any], split: int) -> list[tuple[str, int]]:
    """Every schedule by itself, and once more with `split` where it can split."""
    limits = family["schedules"].items()
    return [(name, size) for name, most in limits for size in sorted({1, min(split, most)})]


def check(pack: Pack, device: _driver.Device) -> Iterator[tuple[str, int, list[str]]]:
    """For each format: its name, how many kernels ran, and what was wrong with them."""
    pack.native.verify()
    for family in runnable_families(pack, device):
        kind, faults, ran = WeightKind.of_format(family["format"], CHECK_N, CHECK_K), [], set()
        with device.current():
            trial = Trial(pack, kind, device, max(CHECK_M), cold=False)
            for schedule, split in pinned_schedules(family, CHECK_SPLIT):
                try:
                    plan = pack.plan(kind, device.ordinal, schedule, split)
                except UnsupportedError:
                    continue  # too large for this card, so it is never chosen
                ran.add(schedule)
                for m in CHECK_M:
                    if fault := trial.fault(plan, m):
                        faults.append(f"{schedule}, split {split}, M = {m}: {fault}")
        yield family["format"], len(ran), faults


def bench(
    pack: Pack, device: _driver.Device, kind: WeightKind, batches: list[int]
) -> Iterator[tuple[int, float, dict[str, Any]]]:
    """For each M: the microseconds of a call, and the choice of kernel."""
    plan = pack.plan(kind, device.ordinal)
    with device.current():
        trial = Trial(pack, kind, device, max(batches), cold=True)
        for m in batches:
            if fault := trial.fault(plan, m):
                raise PrecastError(f"at M = {m}, {fault}: run `precast check`, and report this")
            timer = trial.timer(plan, m)
            yield m, statistics.median(timer() for _ in range(5)), plan.explain(m)
