"""Runs a routine worker on the fake driver, whose GPU memory is the CPU's."""

from contextlib import contextmanager

import torch

from precast._bench import routine_trial


@contextmanager
def _bench_on(pack, device):
    with device.current():
        yield routine_trial.Bench(pack, device, torch.device("cpu"))


routine_trial.bench_on = _bench_on
