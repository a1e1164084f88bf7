"""Runs a routine worker on the fake driver, whose GPU memory is the CPU's."""

from contextlib import contextmanager

import torch

from precast._bench.routines import trial


@contextmanager
def _bench_on(device):
    yield trial.Bench(device, torch.device("cpu"))


trial.bench_on = _bench_on
