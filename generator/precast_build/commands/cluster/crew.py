"""Hands out jobs, one to a worker and one to a seat, such as a card.

Each job is pinned to a worker that has been examined. Dask's own placement knows nothing of
versions or cards, and would wait for ever for a worker that never comes.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from precast_build.commands.cluster.versions import UnfitWorkerError, Versions, run_checked
from precast_build.core.errors import BuildError
from precast_build.core.workers import report
from precast_build.spec.errors import PrecastError

ATTEMPTS = 3
PATIENCE_SECONDS = 30  # for a worker to start or restart, when no job can run without one
_POLL_SECONDS = 0.5
_FETCH_SECONDS = 30


class Seat(NamedTuple):
    """What a job has to itself. Several workers may offer the same one."""

    identity: Hashable
    kind: str = ""
    detail: Any = None


@dataclass(eq=False)
class Job:
    name: str
    call: Callable[[Seat], tuple[Callable[..., Any], tuple[Any, ...]]]  # asked at each attempt
    kind: str = ""  # of seat
    shared: Sequence[Any] = ()  # futures, whose values follow the call's arguments
    errors: dict[Hashable, str] = field(default_factory=dict)  # by the identity of a seat
    losses: int = 0  # of the worker that was running it

    def error(self) -> BuildError:
        if not self.errors:
            return BuildError(
                f"{self.losses} workers were lost during {self.name}: see their logs, and run again"
            )
        return BuildError(list(self.errors.values())[-1])


class Crew:
    """The workers that are fit for one purpose. `examine` runs on each, and lists its seats."""

    def __init__(
        self, client: Any, purpose: str, wanted: Versions, examine: Callable[[], list[Seat]]
    ) -> None:
        self._client, self._purpose, self._wanted, self._examine = client, purpose, wanted, examine
        self._seats: dict[str, list[Seat]] = {}  # by worker
        self._unfit: dict[str, str] = {}

    def seats(self) -> list[Seat]:
        """Waits a while if the cluster has no workers yet."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        self._refresh()
        while not self._seats and not self._unfit and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._refresh()
        if not self._seats:
            raise self._nobody()
        return [seat for seats in self._seats.values() for seat in seats]

    def run(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Any]]:
        """Each job with its result as it finishes, or with a BuildError once it is given up."""
        import distributed

        waiting = list(jobs)
        running: dict[str, tuple[Job, Seat, Any]] = {}  # by worker
        self.seats()
        last_busy = time.monotonic()
        while waiting or running:
            self._start(waiting, running)
            if running:
                futures = [future for _, _, future in running.values()]
                with contextlib.suppress(distributed.TimeoutError, CancelledError):
                    distributed.wait(futures, _POLL_SECONDS, "FIRST_COMPLETED")
                last_busy = time.monotonic()
            elif time.monotonic() > last_busy + PATIENCE_SECONDS:
                raise self._nobody(waiting[0].kind)
            else:
                time.sleep(_POLL_SECONDS)
            self._refresh()
            yield from self._collect(waiting, running)
            for job in [job for job in waiting if self._is_hopeless(job)]:
                waiting.remove(job)
                yield job, job.error()

    def _refresh(self) -> None:
        try:
            present = set(self._client.nthreads())
        except (OSError, RuntimeError, AttributeError) as error:  # the last from a closed client
            raise BuildError(
                f"the scheduler was lost ({error}): restart it, and run again to resume"
            ) from None
        self._seats = {key: value for key, value in self._seats.items() if key in present}
        self._unfit = {key: value for key, value in self._unfit.items() if key in present}
        if new := sorted(present - self._seats.keys() - self._unfit.keys()):
            call = pickle.dumps((self._examine, ()))
            answers = self._client.run(
                run_checked, self._wanted, call, workers=new, on_error="return"
            )
            for worker, answer in sorted(answers.items()):
                if isinstance(answer, BaseException):
                    self._dismiss(worker, answer)
                else:
                    self._seats[worker] = answer

    def _dismiss(self, worker: str, error: BaseException) -> None:
        self._seats.pop(worker, None)
        self._unfit[worker] = _cause(error)
        report(f"{worker} will not {self._purpose}: {self._unfit[worker]}")

    def _nobody(self, kind: str = "") -> BuildError:
        return BuildError(
            f"no worker of the cluster can {self._purpose}{kind and f' on {kind}'}: start one "
            "with `dask worker` where it can, and run again; finished work is kept"
        )

    def _start(self, waiting: list[Job], running: dict[str, tuple[Job, Seat, Any]]) -> None:
        for worker in sorted(self._seats.keys() - running.keys()):
            taken = {seat.identity for _, seat, _ in running.values()}
            options = (
                (job, seat)
                for seat in self._seats[worker]
                if seat.identity not in taken
                for job in waiting
                if job.kind == seat.kind and seat.identity not in job.errors
            )
            if option := next(options, None):
                job, seat = option
                waiting.remove(job)
                arguments = self._wanted, pickle.dumps(job.call(seat)), *job.shared
                future = self._client.submit(run_checked, *arguments, workers=[worker], pure=False)
                running[worker] = job, seat, future

    def _collect(
        self, waiting: list[Job], running: dict[str, tuple[Job, Seat, Any]]
    ) -> Iterator[tuple[Job, Any]]:
        import distributed

        for worker, (job, seat, future) in list(running.items()):
            if worker in self._seats and not future.done():
                continue
            del running[worker]
            try:
                if worker not in self._seats:
                    future.cancel()
                    raise CancelledError
                result = future.result(_FETCH_SECONDS)
            except UnfitWorkerError as error:
                self._dismiss(worker, error)
            except (CancelledError, distributed.KilledWorker, distributed.TimeoutError):
                report(f"{worker} was lost during {job.name}")
                job.losses += 1
                self._seats.pop(worker, None)  # whatever answers there next is examined anew
            except Exception as error:  # whatever the job raised; the worker logs its traceback
                job.errors[seat.identity] = f"{job.name} failed on {worker}: {_cause(error)}"
            else:
                yield job, result
                continue
            waiting.insert(0, job)

    def _is_hopeless(self, job: Job) -> bool:
        """An error may be the seat's own, so others get their turn."""
        if len(job.errors) + job.losses >= ATTEMPTS:
            return True
        able = (seat for seats in self._seats.values() for seat in seats if seat.kind == job.kind)
        return bool(job.errors) and all(seat.identity in job.errors for seat in able)


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, PrecastError) else f"{type(error).__name__}: {error}"
