"""Costs of experts beside the GPU's time: their memory, an eager call, and preparing a model."""

from __future__ import annotations

import statistics
import time

import precast
from experts.cases import LAYERS, PEERS, Load
from experts.precast_layer import contender_of, ours, portable, settings
from experts.problems import Problem
from latency import copy_of, eager_microseconds
from racing import release_memory

QWEN3_LAYERS = 48
EAGER_LOADS = (Load(1), Load(64))
CHECKED_LOAD = Load(16)


def _growth(format: str, layer: str) -> float:
    """The prepared bytes over those of the codes and scales. Neither counts any biases."""
    problem = Problem(format, LAYERS[layer], [CHECKED_LOAD])
    up, down = portable(problem, problem.up), portable(problem, problem.down)
    options = settings(problem)
    problem.checked_ways(contender_of(precast.prepare_experts(up, down, **options)), CHECKED_LOAD)
    options |= {"gate_up_bias": None, "down_bias": None}
    return precast.prepare_experts(up, down, **options).nbytes / (up.nbytes + down.nbytes)


def _host_time() -> dict[str, float]:
    problem = Problem("w4a16", LAYERS["qwen3"], EAGER_LOADS)
    contender, figures = ours(problem), {}
    for load in EAGER_LOADS:
        call = problem.checked_ways(contender, load)[0][0]
        samples = [eager_microseconds(call) for _ in range(21)]
        figures[f"eager_t{load.tokens}_microseconds"] = statistics.median(samples)
    return figures


def _prepare_model_seconds() -> float:
    """Every layer comes from the same pageable host memory, which is larger than a CPU's cache."""
    problem = Problem("w4a16", LAYERS["qwen3"], [CHECKED_LOAD])
    up, down = (copy_of(portable(problem, stack)) for stack in (problem.up, problem.down))
    start = time.perf_counter()
    layers = [precast.prepare_experts(up, down, **settings(problem)) for _ in range(QWEN3_LAYERS)]
    seconds = time.perf_counter() - start
    problem.checked_ways(contender_of(layers[-1]), CHECKED_LOAD)
    return seconds


def measure() -> dict[str, float]:
    figures = _host_time() | {"prepare_qwen3_seconds": _prepare_model_seconds()}
    for format in PEERS:
        for layer in LAYERS:
            figures[f"prepared_over_portable_{format}_{layer}"] = _growth(format, layer)
        release_memory()
    return figures
