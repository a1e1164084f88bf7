"""Runs heats in a child process, so that a kernel that crashes or hangs loses only its own rows."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Generator, Iterator, Sequence
from multiprocessing.connection import Connection

import heats
import timing
from heats import Heat
from records import Case, Outcome

LONGEST_SILENCE_SECONDS = 60
MOST_CHILDREN = 5  # after so many crashes, the cause is probably one that they all share


def _work(pending: Sequence[Heat], parent: Connection) -> None:
    timing.start()
    for heat in pending:
        start = time.perf_counter()
        for outcome in heats.run(heat, parent.send):
            parent.send(outcome)
        names = " ".join(dict.fromkeys(case.format for case in heat))
        print(f"{names} {heat[0].n}x{heat[0].k}: {time.perf_counter() - start:.1f} s", flush=True)


def _run_child(
    pending: Sequence[Heat], done: set[Case]
) -> Generator[Outcome, None, tuple[Sequence[Case], str]]:
    """Returns the cases that ran last, and how the child ended."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(pending, sender))
    child.start()
    sender.close()
    running: Sequence[Case] = [case for heat in pending for case in heat]
    try:
        while receiver.poll(LONGEST_SILENCE_SECONDS):
            message = receiver.recv()
            if isinstance(message, Outcome):
                done.add(message.case)
                yield message
            else:
                running = message
        return running, f"hung for {LONGEST_SILENCE_SECONDS} s"
    except EOFError:
        child.join(LONGEST_SILENCE_SECONDS)
        return running, f"ended the process with status {child.exitcode}"
    finally:
        child.kill()
        child.join()


def _outcomes(pending: Sequence[Heat]) -> Iterator[Outcome]:
    done: set[Case] = set()

    def unfinished() -> list[Heat]:
        return [rest for heat in pending if (rest := [case for case in heat if case not in done])]

    for _ in range(MOST_CHILDREN):
        if not unfinished():
            return
        running, ending = yield from _run_child(unfinished(), done)
        suspects = {(case.peer, case.format) for case in running}
        for case in (case for heat in unfinished() for case in heat):
            if (case.peer, case.format) in suspects:
                done.add(case)
                place = f"{running[0].n} x {running[0].k}"
                yield Outcome(case, None, f"given up, since a kernel at {place} {ending}")
    reason = f"not run, after {MOST_CHILDREN} crashes"
    yield from (Outcome(case, None, reason) for heat in unfinished() for case in heat)


def measure(pending: Sequence[Heat]) -> Iterator[Outcome]:
    """An outcome for every case. A contender's first failure in each format is printed at once."""
    reported = set()
    for outcome in _outcomes(pending):
        case = outcome.case
        if outcome.failure and (case.peer, case.format) not in reported:
            reported.add((case.peer, case.format))
            print(
                f"FAILED: {case.peer}, {case.format}, {case.place}: {outcome.failure}", flush=True
            )
        yield outcome
