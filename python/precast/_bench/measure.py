"""`precast measure`: supervises a worker, so that a bad candidate loses only itself."""

from __future__ import annotations

import json
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from precast import _driver
from precast._bench.results import Candidate, pending_problems, read_finished, refuse_older_kernels
from precast._errors import DriverError
from precast._plans import Pack

SETUP_SECONDS = 300  # for anything but a candidate, such as making a large weight
PROGRESS_SECONDS = 10


def measure(pack_path: Path, results_path: Path, ordinal: int, timeout: float) -> None:
    pack, device = Pack(pack_path), _driver.device(ordinal)
    pack.native.verify()
    refuse_older_kernels(results_path, pack, device)
    total = sum(map(len, pending_problems(pack, device, read_finished(results_path))))
    print(f"{total} candidates to measure on {device.name}", flush=True)
    done, reported = 0, time.monotonic()
    with results_path.open("a") as results:

        def record(result: Candidate) -> None:
            nonlocal done, reported
            print(json.dumps(result), file=results, flush=True)
            done += 1
            if "error" in result:
                problem = "{format} N={n} K={k} M={m} {schedule} split={split}".format(**result)
                print(f"rejected {problem}: {result['error']}", flush=True)
            if done == total or time.monotonic() > reported + PROGRESS_SECONDS:
                reported = time.monotonic()
                print(f"[{done}/{total}] measured", flush=True)

        arguments = [str(pack_path), str(results_path), str(ordinal)]
        while done < total and not _run_worker(arguments, timeout, record):
            pass


def _run_worker(arguments: list[str], timeout: float, record: Callable[[Candidate], None]) -> bool:
    """Whether it got through. If not, the candidate that stopped it now has its result."""
    command = [sys.executable, "-m", "precast._bench.worker", *arguments]
    lines: queue.Queue[str] = queue.Queue()
    running, cause = None, None
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:

        def forward() -> None:
            for line in worker.stdout or ():
                lines.put(line)
            lines.put("")

        threading.Thread(target=forward, daemon=True).start()
        try:
            while line := lines.get(timeout=timeout if running else SETUP_SECONDS):
                ((event, value),) = json.loads(line).items()
                if event == "failed":
                    cause = value
                    continue
                running = value if event == "running" else None
                if event == "result":
                    record(value)
            if worker.wait(SETUP_SECONDS) == 0:
                return True
        except (queue.Empty, subprocess.TimeoutExpired):
            cause = "it hung"
        finally:
            worker.kill()
    cause = cause or f"it crashed with status {worker.returncode}"
    if running is None:
        raise DriverError(
            f"measuring stopped between candidates ({cause}): fix that, and run again to resume"
        )
    record(running | {"error": cause})
    return False
