"""The process that checks and times one operator's candidates for `precast measure`."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from precast._bench.examiner import Attempt, Candidate, Examiner, Problem, Timer
from precast._bench.operators import examiner_from
from precast._bench.results import pending_problems, read_finished
from precast._bench.supervisor import Channel, serve

ROUNDS = 3


class _Timing(NamedTuple):
    candidate: Candidate
    timer: Timer
    times: list[float]


def race(
    problem: Problem, attempt: Attempt, contender_ratio: float | None, channel: Channel
) -> list[Candidate]:
    """Reports the candidates that fail their check, and gives the others with their times."""
    timings = []
    for candidate in problem:
        channel.announce(candidate)
        outcome = attempt(candidate)
        if isinstance(outcome, str):
            channel.report(candidate, fault=outcome)
        else:
            times = [] if contender_ratio is None else [outcome()]
            timings.append(_Timing(candidate, outcome, times))

    contenders, first_turn = timings, 0
    if contender_ratio is not None:
        limit = contender_ratio * min((timing.times[0] for timing in timings), default=0)
        contenders, first_turn = [timing for timing in timings if timing.times[0] <= limit], 1
    # Turns in both directions share out any drift of the GPU's clock.
    for turn in range(first_turn, ROUNDS):
        for timing in reversed(contenders) if turn % 2 else contenders:
            channel.announce(timing.candidate)
            timing.times.append(timing.timer())

    return [
        timing.candidate | {"microseconds": round(statistics.median(timing.times), 2)}
        for timing in timings
    ]


def _measure_group(examiner: Examiner[Any], problems: list[Problem], channel: Channel) -> None:
    """The group's operands are freed on return, before the next group takes their memory."""
    channel.announce(None)
    attempt = examiner.attempt_for(problems)
    for problem in problems:
        for result in race(problem, attempt, examiner.contender_ratio, channel):
            channel.report(result)


def _safest_first(
    examiner: Examiner[Any], problems: list[Problem], stops: dict[str, int]
) -> Iterator[Problem]:
    """Origins that have stopped workers go last, so that a run which is cut short has the rest."""
    for count in sorted({0, *stops.values()}):
        for problem in problems:
            if due := [item for item in problem if stops.get(examiner.origin(item), 0) == count]:
                yield due


def main(
    channel: Channel, operator: str, pack_path: str, ordinal: str, results_path: str, stops: str
) -> None:
    """`stops` is JSON that says how many workers each origin has stopped."""
    examiner = examiner_from(operator, pack_path, ordinal)
    problems = pending_problems(examiner, read_finished(Path(results_path)))
    in_order = _safest_first(examiner, problems, json.loads(stops))
    with examiner.on_gpu():
        for group in examiner.sharing_operands(in_order):
            _measure_group(examiner, group, channel)


if __name__ == "__main__":
    serve(main)
