"""`precast measure`: supervises a worker, so that a bad candidate loses only itself."""

from __future__ import annotations

import functools
import json
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, TextIO

from precast import _driver
from precast._bench import results
from precast._bench.examiner import Candidate, Examiner
from precast._bench.operators import arguments_of, examiners_of
from precast._bench.supervisor import supervise
from precast._packs.cpu import processor_name
from precast._packs.pack import Pack
from precast._spec.errors import InputError

PROGRESS_SECONDS = 10


class _Log:
    """Appends results to the file, and tells the user how it is going."""

    def __init__(self, file: TextIO, total: int) -> None:
        self._file, self._total, self._reported = file, total, time.monotonic()
        self._failures: dict[str, list[str]] = defaultdict(list)  # by kernel
        self.done = 0
        self.last: Candidate = {}

    def record(self, examiner: Examiner[Any], result: Candidate) -> None:
        print(json.dumps(result), file=self._file, flush=True)
        self.done, self.last = self.done + 1, result
        if "error" in result:
            kernel, where = examiner.describe(result)
            self._reject(kernel, where, result["error"])
        if self.done == self._total or time.monotonic() > self._reported + PROGRESS_SECONDS:
            self._reported = time.monotonic()
            print(f"[{self.done}/{self._total}] measured", flush=True)

    def _reject(self, kernel: str, where: str, error: str) -> None:
        if kernel not in self._failures:
            print(f"rejected {kernel} at {where}: {error}", flush=True)
        self._failures[kernel].append(f"{where}: {error}")

    def summarize(self) -> None:
        if self._failures:
            print(f"{sum(map(len, self._failures.values()))} candidates failed, by kernel:")
        for kernel, failures in sorted(self._failures.items()):
            print(f"  {kernel}: {len(failures)}, the first at {failures[0]}", flush=True)


def measure(pack_path: Path, results_path: Path, ordinal: int | None, timeout: float) -> None:
    """Candidates for the CPU are measured there, even if `ordinal` is not None."""
    pack = Pack(pack_path)
    is_for_cpu = "instruction_sets" in pack.description
    if ordinal is None and not is_for_cpu:
        raise InputError(
            f"{pack_path} holds no candidates for the CPU: leave out --device cpu, "
            "or make them with `precast-build candidates --architecture cpu`"
        )
    device = None if ordinal is None or is_for_cpu else _driver.device(ordinal)
    pack.native.verify()
    examiners = examiners_of(pack, device)
    results.refuse_older_kernels(results_path, examiners)
    finished = results.read_finished(results_path)
    counts = {item: len(results.pending_candidates(item, finished)) for item in examiners}
    for examiner, count in counts.items():
        if count:
            examiner.refuse_unmeasurable()
    total = sum(counts.values())
    print(
        f"{total} candidates to measure on {device.name if device else processor_name()}",
        flush=True,
    )
    with results_path.open("a") as file:
        log = _Log(file, total)
        try:
            for examiner, count in counts.items():
                _measure_operator(examiner, count, results_path, timeout, log)
        finally:
            log.summarize()


def _measure_operator(
    examiner: Examiner[Any], count: int, results_path: Path, timeout: float, log: _Log
) -> None:
    """Starts a worker after each that stops, until all `count` candidates have a result."""
    goal, record = log.done + count, functools.partial(log.record, examiner)
    stops = Counter[str]()  # by origin
    while log.done < goal:
        arguments = [*arguments_of(examiner), str(results_path), json.dumps(stops)]
        if supervise("precast._bench.measure_worker", arguments, timeout, record):
            return
        stopped = log.last
        stops[examiner.origin(stopped)] += 1
        pending = results.pending_candidates(examiner, results.read_finished(results_path))
        for candidate, reason in examiner.doomed_by(stopped, pending):
            record(candidate | {"error": reason})
