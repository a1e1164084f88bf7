"""Costs on the host: an eager call, the first call of a process, and preparing a whole model."""

from __future__ import annotations

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import precast
import precast.torch
from formats import LLAMA_3_8B, SHAPES
from operands import Layer

LLAMA_3_8B_LAYERS = 32

# Quantising is not timed; `import precast` is, so this cannot be a function of this file.
_COLD_START = """
import time, torch
x = torch.randn(1, 4096, device="cuda").bfloat16()
torch.cuda.synchronize()
start = time.perf_counter()
import precast
imported = time.perf_counter() - start
weight = precast.quantize(torch.randn(4096, 4096), "int4")
start = time.perf_counter()
precast.matmul(x, precast.prepare(weight))
torch.cuda.synchronize()
print(imported + time.perf_counter() - start)
"""


def eager_microseconds(call: Callable[[], object]) -> float:
    """The time to issue a call, with too few in flight to fill the stream's queue."""
    start = time.perf_counter()
    for _ in range(100):
        call()
    elapsed = time.perf_counter() - start
    torch.cuda.synchronize()
    return elapsed * 1e6 / 100


@torch.no_grad()
def _host_time(m: int) -> dict[str, float]:
    layer = Layer("w4a16", 4096, 4096, [m])
    x, weight, dense = layer.wide_x, precast.prepare(layer.portable()), layer.dequantized()
    layer.check(precast.matmul(x, weight))
    dense_module = torch.nn.Linear(4096, 4096, bias=False, device="cuda", dtype=x.dtype)
    module = precast.torch.Linear.from_linear(dense_module)
    calls = {
        f"eager_precast_module_m{m}_microseconds": lambda: module(x),
        f"eager_linear_module_m{m}_microseconds": lambda: dense_module(x),
        f"eager_precast_m{m}_microseconds": lambda: precast.matmul(x, weight),
        f"eager_linear_m{m}_microseconds": lambda: torch.nn.functional.linear(x, dense),
    }
    samples = [{name: eager_microseconds(call) for name, call in calls.items()} for _ in range(21)]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}


def _cold_start_seconds() -> float:
    with tempfile.TemporaryDirectory() as home:
        empty_caches = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "CUDA_CACHE_PATH"), home)
        command = [sys.executable, "-c", _COLD_START]
        return float(subprocess.check_output(command, env=os.environ | empty_caches))


def _free_bytes() -> int:
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


def _prepare_model() -> dict[str, float]:
    """Each layer has host memory of its own, so that nothing is read from a CPU cache."""
    shapes = [Layer("w4a16", n, k, [1]).portable() for n, k in LLAMA_3_8B]
    weights = [copy_of(weight) for _ in range(LLAMA_3_8B_LAYERS) for weight in shapes]
    free, start = _free_bytes(), time.perf_counter()
    prepared = [precast.prepare(weight) for weight in weights]
    seconds, taken = time.perf_counter() - start, free - _free_bytes()
    del prepared
    portable_bytes = sum(weight.nbytes for weight in weights)
    return {"prepare_8b_seconds": seconds, "allocated_8b_over_portable": taken / portable_bytes}


def copy_of(weight: precast.QuantizedWeight) -> precast.QuantizedWeight:
    return pickle.loads(pickle.dumps(weight))


def _largest_growth(format: str) -> float:
    weights = (Layer(format, n, k, [1]).portable() for n, k in SHAPES)
    return max(precast.prepare(weight).nbytes / weight.nbytes for weight in weights)


def measure() -> dict[str, float]:
    figures = _host_time(1) | _host_time(64) | {"cold_start_seconds": _cold_start_seconds()}
    growth = max(map(_largest_growth, ("w4a16", "w4a16_zp")))
    return figures | _prepare_model() | {"prepared_over_portable": growth}
