"""Child processes that take jobs, and that stay alive because importing the peers is slow."""

from __future__ import annotations

import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from records import Outcome

Task = Callable[[Any], Iterable[object]]  # from a job to messages, none of which is None


class Ended(NamedTuple):
    """The last message of every job that was started."""

    job: Any
    trouble: str = ""  # what stopped its process, if anything did


class Running(NamedTuple):
    """Says whose code runs next, since a crash or a hang leaves no other trace."""

    cases: Sequence[Any]


def _serve(parent: Connection) -> None:
    while True:
        task, job = parent.recv()
        for message in task(job):
            parent.send(message)
        parent.send(None)


class Pool:
    def __init__(self) -> None:
        self._processes: dict[Connection, Any] = {}
        self._idle: list[Connection] = []  # The last is used first.

    def close(self) -> None:
        for child in list(self._processes):
            self._end(child)

    def _start(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        child, parent = context.Pipe()
        self._processes[child] = context.Process(target=_serve, args=(parent,))
        self._processes[child].start()
        parent.close()
        return child

    def _end(self, child: Connection) -> None:
        process = self._processes.pop(child)
        process.kill()
        process.join()
        child.close()

    def run(self, task: Task, jobs: deque[Any], width: int, seconds: float) -> Iterator[object]:
        """The messages of the jobs, of which `width` run at once. The caller may add to `jobs`.

        After `seconds`, those that are running are ended, and the rest stay in `jobs`.
        """
        deadline = time.monotonic() + seconds
        busy: dict[Connection, Any] = {}
        while (jobs or busy) and time.monotonic() < deadline:
            while jobs and len(busy) < width:
                child = self._idle.pop() if self._idle else self._start()
                busy[child] = jobs.popleft()
                child.send((task, busy[child]))
            for child in wait(list(busy), deadline - time.monotonic()):
                try:
                    message = child.recv()
                except (EOFError, ConnectionError):
                    self._end(child)
                    message = Ended(busy.pop(child), "its process crashed")
                if message is None:
                    self._idle.append(child)
                    message = Ended(busy.pop(child))
                yield message
        for child, job in busy.items():
            self._end(child)
            yield Ended(job, f"its process was still running after {seconds:.0f} s")

    def outcomes(self, task: Task, cases: Sequence[Any], seconds: float) -> Iterator[Outcome]:
        """After a crash or a hang, another process takes the cases that were not running."""
        pending = list(cases)
        while pending:
            running: Sequence[Any] = pending
            for message in self.run(task, deque([pending]), 1, seconds):
                if isinstance(message, Running):
                    running = message.cases
                elif isinstance(message, Outcome):
                    pending = [case for case in pending if case != message.case]
                    yield message
                elif message.trouble:
                    yield from (Outcome(c, None, message.trouble) for c in running if c in pending)
                    pending = [case for case in pending if case not in running]
