"""Checks the CPU's matmul and its peers on layers of 4-bit weights, and times them in turn.

    python benchmarks/cpu/matmul.py --threads 1 -o results.csv

It needs torch, and takes ONNX Runtime (with onnx) and OpenVINO where they are installed.
"""

from __future__ import annotations

import argparse
import csv
import importlib.util
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336))
ROUNDS = {1: 15, 16: 9, 256: 5}  # for each M
ROTATED_BYTES = 100e6  # of codes for each contender, so that no call finds them in a cache
SETTLING_SECONDS = 0.05  # in which the last contender's threads stop spinning
ROUNDED, EXACT, FLOOR = "x rounded to int8", "x exact", "floor"


class Timing(NamedTuple):
    instructions: str
    threads: int
    m: int
    n: int
    k: int
    field: str
    contender: str
    microseconds: int


def entrants(arguments: argparse.Namespace) -> dict[tuple[str, str], Callable[..., Any]]:
    """By field and name. ONNX Runtime cannot be held to AVX2, and OpenVINO only with an exact x."""
    import contenders as c

    avx2 = arguments.avx2
    has_onnxruntime = not avx2 and importlib.util.find_spec("onnxruntime")
    has_openvino = importlib.util.find_spec("openvino")
    rows = [
        (FLOOR, "reading", c.floor, arguments.threads == 1),
        (ROUNDED, "Precast", partial(c.precast_matmul, "int8"), True),
        (ROUNDED, "ONNX Runtime", partial(c.onnxruntime, 4), has_onnxruntime),
        (ROUNDED, "OpenVINO", partial(c.openvino, "f32", c.GROUP), has_openvino and not avx2),
        (ROUNDED, "ggml", partial(c.ggml, arguments.ggml), arguments.ggml),
        (EXACT, "Precast", partial(c.precast_matmul, "bfloat16"), True),
        (EXACT, "torch", c.torch_int4, True),
        (EXACT, "ONNX Runtime", partial(c.onnxruntime, 1), has_onnxruntime),
        (
            EXACT,
            "OpenVINO",
            partial(c.openvino, "f32" if avx2 else "bf16", 0),
            has_openvino,
        ),
    ]
    return {(field, name): make for field, name, make, is_present in rows if is_present}


def measure(arguments: argparse.Namespace, n: int, k: int) -> Iterator[Timing]:
    import numpy as np
    import torch

    from contenders import GROUP, Layer
    from precast._packs.cpu import allowed_instruction_sets

    generator, threads = np.random.default_rng(0), arguments.threads
    scales = (generator.integers(64, 256, (n, k // GROUP)) / 2**14).astype(np.float16)
    layer = Layer(generator.integers(0, 16, (n, k), np.uint8), scales, threads)
    copies, values = round(ROTATED_BYTES / (n * k / 2)), layer.values()
    layers = {
        key: [make(layer) for _ in range(copies)] for key, make in entrants(arguments).items()
    }
    # One thread is timed by its own clock, which other programs on the machine disturb less.
    clock = time.process_time if threads == 1 else time.perf_counter
    for m, rounds in ROUNDS.items():
        x = torch.randn(m, k).bfloat16()
        expected = (x.float() @ values.T).numpy()
        used = 1 if m > 16 else copies  # Beyond that M, the time is not memory's.
        calls = {key: [bind(x) for bind in binds[:used]] for key, binds in layers.items()}
        for key, own in calls.items():
            y = [call() for call in own][-1]
            if key[0] != FLOOR:
                y = y.float().numpy() if isinstance(y, torch.Tensor) else y.astype(np.float32)
                if not np.linalg.norm(y - expected) < 0.01 * np.linalg.norm(expected):
                    raise SystemExit(f"{key[1]} is wrong with {key[0]} at M = {m}")
        seconds: dict[tuple[str, str], list[float]] = {key: [] for key in calls}
        for _ in range(rounds):
            for key in random.sample(list(calls), len(calls)):
                time.sleep(SETTLING_SECONDS if threads > 1 else 0)
                for call in calls[key]:
                    start = clock()
                    call()
                    seconds[key].append(clock() - start)
        for key, times in seconds.items():
            setting = allowed_instruction_sets()[0], threads, m, n, k
            yield Timing(*setting, *key, round(statistics.median(times) * 1e6))


def print_summary(timings: list[Timing]) -> None:
    """Geometric means over the shapes. A ratio takes the fastest peer for each shape."""

    def times(m: int, field: str, is_ours: bool) -> list[int]:
        rows = [
            t for t in timings if (t.m, t.field, t.contender == "Precast") == (m, field, is_ours)
        ]
        by_shape = ([t.microseconds for t in rows if (t.n, t.k) == shape] for shape in SHAPES)
        return [min(found) for found in by_shape if found]

    mean = statistics.geometric_mean
    print(f"| M | {' | '.join(map(str, ROUNDS))} |", "|---" * (len(ROUNDS) + 1) + "|", sep="\n")
    for field in (ROUNDED, EXACT):
        ours = [mean(times(m, field, True)) for m in ROUNDS]
        print(f"| {field}, in ms | {' | '.join(f'{own / 1e3:.2f}' for own in ours)} |")
        if times(1, field, False):
            ratios = (
                mean(times(m, field, False)) / own for m, own in zip(ROUNDS, ours, strict=True)
            )
            print(
                f"| The fastest peer's time over that | {' | '.join(f'{r:.2f}' for r in ratios)} |"
            )
    for field in (ROUNDED, EXACT) if (floors := times(1, FLOOR, False)) else ():
        print(f"With {field}, M = 1 takes {mean(times(1, field, True)) / mean(floors):.2f} floors.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    parser.add_argument("--ggml", help="a libggml-cpu.so that was built for these instructions")
    parser.add_argument("-o", "--output", type=Path, help="a CSV file to add the timings to")
    arguments = parser.parse_args()
    # The libraries read these as they are imported.
    os.environ |= {"OMP_NUM_THREADS": str(arguments.threads), "OPENBLAS_NUM_THREADS": "1"}
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "GGML_NO_BACKTRACE": "1"}
    if arguments.avx2:
        os.environ |= {"ATEN_CPU_CAPABILITY": "avx2", "PRECAST_CPU_KERNELS": "avx2"}
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # for OpenVINO
    timings = [timing for shape in SHAPES for timing in measure(arguments, *shape)]
    if arguments.output:
        header = [] if arguments.output.exists() else [Timing._fields]
        with arguments.output.open("a") as file:
            csv.writer(file, lineterminator="\n").writerows([*header, *timings])
    print_summary(timings)


if __name__ == "__main__":
    main()
