"""How soon a model file gives its first result, its memory, and how well its stages overlap.

    python benchmarks/model_files.py model.precast --device cuda:0 --size 8

The inputs are ones, on the host. It prints a line of JSON, and needs neither torch nor TVM.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

STARTS, ROUNDS = 3, 3


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def inputs_for(model: Any, size: int) -> tuple[Any, ...]:
    import numpy as np

    shapes = [[n if isinstance(n, int) else size for n in array.shape] for array in model.inputs]
    return tuple(np.ones(s, array.dtype) for s, array in zip(shapes, model.inputs, strict=True))


def first_result(arguments: argparse.Namespace) -> dict[str, float]:
    """In a new process, whose parent gives the moment at which it was started."""
    import precast
    from precast import _driver
    from precast._operators.matmul.preparation import parse_device

    used, starting_cuda = resident_bytes, 0.0
    if (ordinal := parse_device(arguments.device)) is not None:
        began = time.monotonic()
        gpu = _driver.device(ordinal).native
        starting_cuda = time.monotonic() - began

        def used() -> int:
            return -gpu.free_bytes()

    before = used()
    model = precast.load_model(arguments.model, arguments.device)
    model(*(inputs := inputs_for(model, arguments.size)))
    return {
        "first_result_s": time.monotonic() - arguments.started - starting_cuda,
        "starting_cuda_s": starting_cuda,
        "memory_mb": (used() - before) / 1e6,
        "weights_mb": model.weight_bytes / 1e6,
        "arena_mb": model.arena_bytes(*inputs) / 1e6,
    }


def rate(run: Callable[[], None], batches: int) -> float:
    began = time.perf_counter()
    run()
    return batches / (time.perf_counter() - began)


def throughput(arguments: argparse.Namespace) -> dict[str, Any]:
    """The batches a second of each stage alone, and of the pipeline. They take turns."""
    import precast

    model = precast.load_model(arguments.model, arguments.device)
    inputs, count = inputs_for(model, arguments.size), arguments.batches
    model(*inputs)
    batch = model._host.begin(inputs)

    def alone(stage: int) -> None:
        for _ in range(count):
            model._host.run(stage, batch)

    def together() -> None:
        for _ in model.map([inputs] * count):
            pass

    runs = [*(partial(alone, stage) for stage in range(len(model._loaded.stages))), together]
    rounds = [[rate(run, count) for run in runs] for _ in range(ROUNDS)]
    *stages, pipeline = map(statistics.median, zip(*rounds, strict=True))
    return {"stages_per_s": stages, "map_per_s": pipeline, "of_slowest": pipeline / min(stages)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--size", type=int, default=1, help="of every dynamic axis")
    parser.add_argument("--batches", type=int, default=100, help="for each rate; 0 for no rates")
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.started is not None:
        print(json.dumps(first_result(arguments)))
        return
    command = [sys.executable, *sys.argv, "--started"]
    starts = [
        json.loads(subprocess.check_output([*command, str(time.monotonic())]))
        for _ in range(STARTS)
    ]
    found = {key: statistics.median(start[key] for start in starts) for key in starts[0]}
    if arguments.batches:
        found |= throughput(arguments)
    print(json.dumps({"model": Path(arguments.model).name, "device": arguments.device} | found))


if __name__ == "__main__":
    main()
