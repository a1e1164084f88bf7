"""Fills the disk caches of the peers that compile for each shape, on every core at once.

The caches are in HUMMING_CACHE_DIR and DG_JIT_CACHE_DIR. Humming's stays valid only while the
package keeps its path and its files' times.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from heats import CONTENDERS, Heat
from operands import Layer

COMPILING_PEERS = ("humming", "deepgemm")
MOST_WORKERS = 16  # each takes a few GB of GPU memory


def _call_once(cases: Heat) -> None:
    first, batches = cases[0], [case.m for case in cases]
    layer = Layer(first.format, first.n, first.k, batches)
    contender = CONTENDERS[first.peer](layer)
    torch.cuda.empty_cache()
    for m in batches:
        contender(*layer.inputs(m))[0][0]()
    torch.cuda.synchronize()


def fill_caches(heats: Sequence[Heat]) -> int:
    """Returns the number of failures."""
    by_peer = ([c for c in heat if c.peer == peer] for heat in heats for peer in COMPILING_PEERS)
    # The longest come first, so that the cores finish together.
    jobs = sorted(filter(None, by_peer), key=len, reverse=True)
    workers, failures = min(os.cpu_count() or 1, MOST_WORKERS), 0
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for (first, *_), future in [(job, pool.submit(_call_once, job)) for job in jobs]:
            if error := future.exception():
                failures += 1
                where = f"{first.peer}, {first.format}, {first.n} x {first.k}"
                print(f"FAILED to compile: {where}: {error!r:.300}", flush=True)
    return failures
