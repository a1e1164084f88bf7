"""Whole models under torch.compile: Precast's backend against eager PyTorch and Inductor.

Each way of running a model has a process of its own, with empty caches. Whatever is timed runs
while all the others wait; only the work in between overlaps.
"""

from __future__ import annotations

import json
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import compiled_worker as worker
from compiled_models import BATCHES, MODELS
from model import compile_bytecode
from operands import WrongResultError

COMPILERS = ("inductor", "precast")
CONTENDERS = ("eager", *COMPILERS)
# Not raced: the exact result, and the first call of a backend that does nothing.
YARDSTICKS = ("float32", "dynamo")
ROUNDS = 7
TOLERANCE = 0.02  # rounding moves these results by about 0.2%, and one wrong layer by far more

Workers = dict[tuple[str, str], ProcessPoolExecutor]  # by model and contender


def _on_all(workers: Workers, action: Callable[..., Any], *arguments: Any) -> dict[Any, Any]:
    jobs = {key: pool.submit(action, *arguments) for key, pool in workers.items()}
    return {key: job.result() for key, job in jobs.items()}


def _start(stack: ExitStack, models: Collection[str], contenders: Collection[str]) -> Workers:
    workers, jobs = {}, []
    for key in ((model, contender) for model in models for contender in contenders):
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        workers[key] = stack.enter_context(pool)
        jobs.append(pool.submit(worker.load, *key, home))
    for job in jobs:
        job.result()
    return workers


def _error(result: np.ndarray, exact: np.ndarray, what: str) -> float:
    error = float(np.linalg.norm(result - exact) / np.linalg.norm(exact))
    if not error < TOLERANCE:
        raise WrongResultError(f"{what} has a relative error of {error:.1e}")
    return float(f"{error:.3g}")


def _measure(workers: Workers) -> dict[tuple[str, str], dict[str, Any]]:
    timed = {key: pool for key, pool in workers.items() if key[1] in CONTENDERS}
    checked = {key: pool for key, pool in workers.items() if key[1] != "dynamo"}
    figures: dict[tuple[str, str], dict[str, Any]] = {key: {} for key in workers}
    for key, pool in workers.items():
        if key[1] in (*COMPILERS, "dynamo"):
            figures[key]["first_call_seconds"] = round(pool.submit(worker.first_call).result(), 2)
            print(*key, figures[key], flush=True)
    for batch in BATCHES:
        results = _on_all(checked, worker.capture, batch)
        times: dict[tuple[str, str], list[float]] = {key: [] for key in timed}
        for key, pool in list(timed.items()) * ROUNDS:
            times[key].append(pool.submit(worker.microseconds, batch).result())
        for key in timed:
            error = _error(results[key], results[key[0], "float32"], f"{key} at batch {batch}")
            microseconds = round(statistics.median(times[key]), 1)
            figures[key][f"batch_{batch}"] = {"microseconds": microseconds, "error": error}
            print(*key, batch, microseconds, error, flush=True)
    for key, pool in timed.items():
        if key[1] == "precast":
            figures[key]["flops_share"] = round(pool.submit(worker.covered_share).result(), 4)
    return figures


def measure(path: Path, card: str) -> int:
    compile_bytecode("precast", "torch", "triton", "sympy", "transformers")
    with ExitStack() as stack:
        workers = _start(stack, MODELS, CONTENDERS + YARDSTICKS)
        figures = _measure(workers)
        for pool in workers.values():
            pool.shutdown(wait=False)  # together, since each takes seconds
    models = {
        model: {name: figures[model, name] for name in (*CONTENDERS, "dynamo")} for model in MODELS
    }
    path.write_text(json.dumps({"card": card, "models": models}, indent=2) + "\n")
    return 0
