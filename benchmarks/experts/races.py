"""Precast against the peers: all the compiling on every core at once, and then one heat at a time.

The work is done in child processes, so that a kernel that crashes or hangs loses only its own rows.
"""

from __future__ import annotations

import functools
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing

from experts import heats
from experts.cases import percent_behind
from experts.heats import Heat
from pool import Ended, Pool
from precompile import MOST_WORKERS
from records import ExpertsCase, Outcome

NOISE_PERCENT = 3  # between two runs of a peer
LAST_KERNELS_SECONDS = 15  # for those that are being compiled when the time is up
LONGEST_HEAT_SECONDS = 60


def _compiling_jobs(cases: Sequence[ExpertsCase]) -> list[Heat]:
    """The likely winners come first. The longest lead, so that the cores finish together."""
    jobs = defaultdict(list)
    for case in cases:
        is_behind = percent_behind(case) > NOISE_PERCENT
        jobs[is_behind, case.peer, case.format, case.layer].append(case)
    return [jobs[key] for key in sorted(jobs, key=lambda key: (key[0], -len(jobs[key])))]


def _compile(pool: Pool, cases: Sequence[ExpertsCase], seconds: float) -> dict[ExpertsCase, str]:
    """Returns the cases that are not ready to be timed, each with the reason."""
    missing = dict.fromkeys(cases, f"not compiled within {seconds:.0f} s")
    jobs, retried = deque(_compiling_jobs(cases)), set()
    task = functools.partial(heats.fill_caches, time.time() + seconds)
    width = min(os.cpu_count() or 1, MOST_WORKERS)
    for message in pool.run(task, jobs, width, seconds + LAST_KERNELS_SECONDS):
        if isinstance(message, Ended):
            left = [case for case in message.job if case in missing]
            if message.trouble:
                missing.update(dict.fromkeys(left, f"while it compiled, {message.trouble}"))
            if left and retried.isdisjoint(left):  # The others may have taken all the memory.
                retried.update(left)
                jobs.append(left)
        elif message.failure:
            missing[message.case] = message.failure
        else:
            del missing[message.case]
    return missing


def measure(pending: Sequence[Heat], compiling_seconds: float) -> Iterator[Outcome]:
    """An outcome for every case, and for the floor of every cell."""
    with closing(Pool()) as pool:
        start = time.perf_counter()
        of_peers = [case for heat in pending for case in heat if case.peer != "precast"]
        missing = _compile(pool, of_peers, compiling_seconds)
        ready = f"{len(of_peers) - len(missing)} of the peers' {len(of_peers)} cases"
        print(f"compiled {ready}: {time.perf_counter() - start:.1f} s", flush=True)
        yield from (Outcome(case, None, reason) for case, reason in missing.items())
        for heat in pending:
            start = time.perf_counter()
            ready_cases = [case for case in heat if case not in missing]
            yield from pool.outcomes(heats.run, ready_cases, LONGEST_HEAT_SECONDS)
            seconds = time.perf_counter() - start
            print(f"{heat[0].format} {heat[0].layer}: {seconds:.1f} s", flush=True)
