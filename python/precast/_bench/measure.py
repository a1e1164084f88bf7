"""`precast measure`: supervises a worker, so that a bad candidate loses only itself."""

from __future__ import annotations

import json
import time
from pathlib import Path

from precast import _driver
from precast._bench.results import Candidate, pending_problems, read_finished, refuse_older_kernels
from precast._bench.supervisor import supervise
from precast._plans import Pack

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
        while done < total and not supervise(
            "precast._bench.measure_worker", arguments, timeout, record
        ):
            pass
