"""Precast beside its peers, on the Llama-3 shapes."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import contenders
import timing
from floor import floor_microseconds
from operands import SHAPES, Layer

BATCHES = (1, 16, 64, 256, 1024, 4096)
PEER_TOLERANCE = 2e-2  # catches a wrong call
TINYGEMM_LARGEST_M = 16  # from there on it is several times slower than every other peer


def _names(format: str) -> list[str]:
    # Marlin's float16 kernels ship without Hopper machine code, and tinygemm has none.
    only_bfloat16 = [] if format.endswith("fp16") else ["marlin", "tinygemm"]
    return ["precast", "humming", "machete", "cublas", *only_bfloat16]


def _compile_humming(format: str, shape: tuple[int, int], batches: Sequence[int]) -> None:
    layer = Layer(format, *shape, max(batches))
    contender = contenders.humming(layer)
    for m in batches:
        contender(layer.x[:m])[0][0]()


def fill_compiler_caches(formats: Sequence[str], batches: Sequence[int]) -> None:
    """Humming compiles for each shape, which is quicker on every core at once."""
    workers = min(os.cpu_count() or 1, len(SHAPES))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(_compile_humming, *c, batches) for c in product(formats, SHAPES)]:
            job.result()


def fastest_way(
    name: str, contender: contenders.Contender, layer: Layer, m: int
) -> list[timing.Call]:
    """Checked, and chosen in a race of its own, so that noise cannot flatter its final time."""
    ways = contender(layer.x[:m])
    if len(ways) > 1:
        once = {index: timing.glance(way[:2]) for index, way in enumerate(ways)}
        finalists = {index: ways[index] for index in sorted(once, key=once.__getitem__)[:4]}
        times = timing.race(finalists, floor_microseconds(m, layer.n, layer.k) + 4, rounds=1)
        ways = [ways[min(times, key=times.__getitem__)]]
    layer.check(name, ways[0][0](), None if name.startswith("precast") else PEER_TOLERANCE)
    return ways[0]


def measure(formats: Sequence[str], batches: Sequence[int]) -> Iterator[dict[str, object]]:
    for format, (n, k) in product(formats, SHAPES):
        layer = Layer(format, n, k, max(batches))
        entrants = {
            name: getattr(contenders, "ours" if name == "precast" else name)(layer)
            for name in _names(format)
        }
        for m in batches:
            calls = {
                name: fastest_way(name, contender, layer, m)
                for name, contender in entrants.items()
                if name != "tinygemm" or m <= TINYGEMM_LARGEST_M
            }
            for name, time in timing.race(calls, floor_microseconds(m, n, k) + 4).items():
                yield {"peer": name, "format": format, "M": m, "N": n, "K": k, "microseconds": time}
