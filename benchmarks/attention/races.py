"""Precast against the peers, in child processes: all the compiling, and then a heat at a time."""

from __future__ import annotations

import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import racing
import timing
from attention import peer_calls, precast_calls
from attention.cases import FLOOR, ROPES, WORKLOADS, floor_microseconds
from attention.problems import Contender, Problem
from heats import failed
from pool import Ended, Pool, Running
from records import AttentionCase, Outcome
from timing import Call

CONTENDERS: dict[str, Callable[[Problem], Contender]] = {
    "precast": precast_calls.attention,
    "precast_dependent": functools.partial(precast_calls.attention, dependent_launch=True),
    "precast_unpacked": functools.partial(precast_calls.attention, is_packed=False),
    "fa3": peer_calls.fa3,
    "xqa": peer_calls.xqa,
    "flashinfer": peer_calls.flashinfer,
    "triton": peer_calls.triton,
    "cudnn": peer_calls.cudnn,
}
COMPILING_PEERS = ("xqa", "flashinfer", "triton")
LAUNCH_MICROSECONDS, USUAL_OVER_FLOOR = 5, 1.2
LONGEST_HEAT_SECONDS = 60

Heat = Sequence[AttentionCase]


def _checked_ways(problem: Problem, case: AttentionCase) -> list[list[Call]]:
    if case.workload in ROPES:
        return [precast_calls.checked_rope(problem, case.peer == "precast_dependent")]
    return problem.checked_ways(CONTENDERS[case.peer](problem))


def _fill_caches(cases: Heat) -> Iterator[Outcome]:
    """Makes one peer compile its kernels. An outcome has no time, and perhaps a failure."""
    for case in cases:
        try:
            _checked_ways(Problem(case.format, WORKLOADS[case.workload]), case)
            yield Outcome(case, None)
        except Exception as error:
            yield from failed([case], error)
    racing.release_memory()


def _run(heat: Heat) -> Iterator[Outcome | Running]:
    timing.start()
    _, format, workload = heat[0]
    problem, floor = Problem(format, WORKLOADS[workload]), floor_microseconds(format, workload)
    yield Outcome(AttentionCase(FLOOR, format, workload), floor)
    rough, calls = LAUNCH_MICROSECONDS + USUAL_OVER_FLOOR * floor, {}
    for case in heat:
        yield Running([case])
        try:
            calls[case] = racing.fastest(_checked_ways(problem, case), rough)
        except Exception as error:
            yield from failed([case], error)
    if calls:
        yield Running(list(calls))
        yield from racing.race(calls, rough)


def _compile(pool: Pool, cases: Heat, seconds: float) -> dict[AttentionCase, str]:
    """Returns the cases that are not ready to be timed, each with the reason."""
    missing = dict.fromkeys(cases, f"not compiled within {seconds:.0f} s")
    groups = itertools.groupby(sorted(cases), lambda case: (case.peer, case.format))
    jobs = deque(list(group) for _, group in groups)
    for message in pool.run(_fill_caches, jobs, len(jobs), seconds):
        if isinstance(message, Ended):
            left = (case for case in message.job if case in missing and message.trouble)
            missing |= dict.fromkeys(left, f"while it compiled, {message.trouble}")
        elif message.failure:
            missing[message.case] = message.failure
        else:
            del missing[message.case]
    return missing


def measure(pending: Sequence[Heat], compiling_seconds: float) -> Iterator[Outcome]:
    """An outcome for every case, and for the floor of every heat."""
    with closing(Pool()) as pool:
        start = time.perf_counter()
        compiling = [case for heat in pending for case in heat if case.peer in COMPILING_PEERS]
        missing = _compile(pool, compiling, compiling_seconds)
        if compiling:
            print(f"compiled the peers: {time.perf_counter() - start:.1f} s", flush=True)
        yield from (Outcome(case, None, reason) for case, reason in missing.items())
        for heat in pending:
            ready = [case for case in heat if case not in missing]
            yield from pool.outcomes(_run, ready, LONGEST_HEAT_SECONDS)
