"""Supervises the workers of `precast tune`, and keeps their results."""

from __future__ import annotations

import fcntl
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from precast._bench.matmul.examiner import MatmulExaminer
from precast._bench.moe.examiner import ExpertsExaminer
from precast._bench.operators import arguments_of
from precast._bench.supervisor import Work, supervise
from precast._bench.tuning.progress import Progress, printable
from precast._bench.tuning.wanted import Layer, problems_of
from precast._driver import Device
from precast._packs import tuned
from precast._packs.pack import Pack
from precast._packs.tuned import Kernel, Line, Problem, Results
from precast._spec.errors import DriverError, InputError, UnsupportedError

_WORKER = "precast._bench.tuning.worker"
_NO_LAYERS = "the model quantises no weights: give --format"
_MOST_FOR_A_WORKER = 256  # problems, which must fit one word of its command
# A lack of memory, or SIGKILL or SIGTERM from outside, must not put a kernel out of use for good.
_NO_FAULT_OF_A_KERNEL = re.compile(r"OUT_OF_MEMORY|out of memory|with status -(9|15)$")


class _Job:
    """One pack's problems."""

    def __init__(self, pack: Pack, device: Device, lines: list[Line], again: bool) -> None:
        self.results = results = Results(pack, device)
        if results.path.exists() and (fault := results.read()):
            print(printable(f"{fault}, so it is written anew"))
        results.adopt_failures()
        self._problems = {Problem.of(line): results.setting | line for line in lines}
        self.pending = {key for key in self._problems if again or key not in results.winners}
        self.gains: dict[Problem, float] = {}
        self.has_failed = False

    def run(self, timeout: float, progress: Progress) -> None:
        results = self.results
        while due := [problem for problem in self._problems if problem in self.pending]:
            is_matmul = due[0].subject.dtype is None
            examiner_type = MatmulExaminer if is_matmul else ExpertsExaminer
            alike = (key for key in due if (key.subject.dtype is None) == is_matmul)
            lines = [self._problems[key] for key in itertools.islice(alike, _MOST_FOR_A_WORKER)]
            arguments = arguments_of(examiner_type(results.pack, results.device))
            arguments += [json.dumps(lines)]
            try:
                supervise(_WORKER, arguments, timeout, lambda work: self._record(work, progress))
            finally:
                results.save()

    def _record(self, work: Work, progress: Progress) -> None:
        if "error" in work:
            self._reject(work, progress)
            return
        problem = Problem.of(work["problem"])
        if "refusal" in work:
            self.has_failed = True
        else:
            self.results.add(work["winner"])
            self.gains[problem] = work["gain"]
        self.pending.remove(problem)
        progress.advance()
        if not any(other[:2] == problem[:2] for other in self.pending):
            self.results.save()
            progress.say(f"{_title(problem)}: {work.get('refusal') or self._outcome(problem)}")

    def _reject(self, failure: Line, progress: Progress) -> None:
        """The problems that the kernel had won are open again."""
        if _NO_FAULT_OF_A_KERNEL.search(failure["error"]):
            raise DriverError(
                f"the worker ran out of memory or was killed ({failure['error']}): "
                "stop other programs, and run again to resume"
            )
        if Kernel.of(failure) in self.results.failures:  # with another split
            return
        self.has_failed, problem = True, Problem.of(failure)
        had_winners = self._problems.keys() & self.results.winners.keys()
        self.results.add(failure)
        self.results.save()
        reopened = had_winners - self.results.winners.keys() - self.pending
        self.pending |= reopened
        progress.add_work(len(reopened))
        where = f"{_title(problem)}, M = {problem.batch}"
        progress.say(f"{Kernel.of(failure).name} FAILED on {where}: {failure['error']}")

    def _outcome(self, last: Problem) -> str:
        """Of all the problems of that one's layer."""
        gains = {key.batch: gain for key, gain in self.gains.items() if key[:2] == last[:2]}
        faster = [f"{gain - 1:.0%} at M = {m}" for m, gain in sorted(gains.items()) if gain > 1]
        return f"faster by {', '.join(faster)}" if faster else "the kernels in use stay"


def tune(
    layers: Sequence[Layer],
    batches: Sequence[int] | None,
    device: Device,
    timeout: float,
    again: bool,
) -> bool:
    """Whether every kernel that ran gave right results."""
    by_pack = _problems_by_pack(layers, batches and sorted(set(batches)), device)
    with _alone_in(tuned.tuning_folder()):
        jobs = [_Job(pack, device, lines, again) for pack, lines in by_pack.items()]
        for job in jobs:
            job.results.save()  # If that fails, it does so before anything is timed.
        if total := sum(len(job.pending) for job in jobs):
            print(f"{total} problems to tune on {device.name}", flush=True)
            _run(jobs, Progress(total), timeout)
        else:
            print(f"All of it is tuned already on {device.name}. To time it again, add --again.")
    for job in jobs:
        print(printable(f"Processes that start from now on use {job.results.path}"))
    if failures := sum(len(job.results.failures) for job in jobs):
        print(
            f"They leave out the kernels that have FAILED on {device.name} ({failures}), which "
            "`precast info` lists: run `precast check`, and report this."
        )
    return not any(job.has_failed for job in jobs)


def clear() -> None:
    """It removes only Precast's own files, whatever else the folder holds."""
    folder = tuned.tuning_folder()
    if not tuned.stored_files(folder):
        print(f"Nothing is tuned in {folder}")
        return
    with _alone_in(folder):
        for path in tuned.stored_files(folder):
            failures = len(tuned.failures_in(path))
            path.unlink()
            print(f"Removed {path}")
            if failures:
                print(
                    f"Its kernels that had FAILED ({failures}) may run again: run `precast check`."
                )


def _run(jobs: list[_Job], progress: Progress, timeout: float) -> None:
    try:
        for job in jobs:
            job.run(timeout, progress)
    except KeyboardInterrupt:
        progress.say("interrupted: the same command carries on from here")
        raise
    finally:
        progress.erase()
    gains = [gain for job in jobs for gain in job.gains.values() if gain > 1]
    print(f"In {progress.seconds:.0f} s, {len(gains)} of them got a faster kernel.")


def _problems_by_pack(
    layers: Sequence[Layer], batches: Sequence[int] | None, device: Device
) -> dict[Pack, list[Line]]:
    by_pack: dict[Pack, list[Line]] = {}
    refusals: list[str] = []
    for layer in dict.fromkeys(layers):
        try:
            pack, lines = problems_of(layer, batches, device)
        except UnsupportedError as refusal:
            refusals.append(str(refusal))
        else:
            by_pack.setdefault(pack, []).extend(lines)
    if not by_pack:
        raise UnsupportedError(refusals[0] if refusals else _NO_LAYERS)
    for reason in dict.fromkeys(refusals):
        print(printable(f"Some layers are left out, since {reason}"))
    return by_pack


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Runs take turns, so that none loses another's results or disturbs its timing."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise InputError(
            f"cannot write to {folder} ({error.strerror}): set {tuned.FOLDER_VARIABLE} to another "
            "folder, for this command and for the processes that are to use its results"
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another `precast tune` that uses {folder}", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _title(problem: Problem) -> str:
    if problem.subject.dtype is None:
        return "{} {} x {}".format(problem.subject.format, *problem.shape)
    hidden, inner, experts, top_k, _ = problem.shape
    return f"{problem.subject.format} {top_k} of {experts} experts of {inner} x {hidden}"
