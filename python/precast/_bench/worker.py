"""The process that runs candidates. It announces each one before the GPU does, so that the
supervisor knows whom to blame for a crash or a hang."""

from __future__ import annotations

import itertools
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from precast import _driver
from precast._bench.results import Candidate, pending_problems, read_finished
from precast._bench.trial import Trial
from precast._errors import PrecastError, UnsupportedError
from precast._plans import Pack, WeightKind

ROUNDS = 3
POWER_HUNGRY_M = 128
REST_RATIO = 1.5


def _send(event: str, value: Any) -> None:
    print(json.dumps({event: value}), flush=True)


def _kind(candidates: list[Candidate]) -> WeightKind:
    return WeightKind.of_format(*(candidates[0][key] for key in ("format", "n", "k")))


def _measure(pack: Pack, trial: Trial, ordinal: int, candidates: list[Candidate]) -> None:
    timers = []
    for candidate in candidates:
        _send("running", candidate)
        try:
            plan = pack.plan(_kind(candidates), ordinal, candidate["schedule"], candidate["split"])
            fault = trial.fault(plan, candidate["m"])
        except UnsupportedError as error:
            fault = str(error)
        if fault:
            _send("result", candidate | {"error": fault})
        else:
            timers.append((candidate, trial.timer(plan, candidate["m"]), list[float]()))
    # Large products hit the power limit. Rests keep it away, and turns share out what is left.
    for turn in range(ROUNDS):
        for candidate, timer, times in timers[:: -1 if turn % 2 else 1]:
            _send("running", candidate)
            start = time.perf_counter()
            times.append(timer())
            if candidate["m"] >= POWER_HUNGRY_M:
                time.sleep(REST_RATIO * (time.perf_counter() - start))
    for candidate, _, times in timers:
        _send("result", candidate | {"microseconds": round(statistics.median(times), 2)})


def main(pack_path: str, results_path: str, ordinal: str) -> None:
    pack, device = Pack(Path(pack_path)), _driver.device(int(ordinal))
    problems = pending_problems(pack, device, read_finished(Path(results_path)))
    with device.current():
        for kind, group in itertools.groupby(problems, _kind):
            same_weight = list(group)
            _send("running", None)
            largest_m = max(candidates[0]["m"] for candidates in same_weight)
            trial = Trial(pack, kind, device, largest_m, cold=True)
            for candidates in same_weight:
                _measure(pack, trial, device.ordinal, candidates)
            del trial  # before the next one takes its memory


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except PrecastError as error:
        _send("failed", str(error))
        sys.exit(1)
