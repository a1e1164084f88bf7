"""Runs a heat: the cases of one format and layer, of which those with one load race together."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence

import torch

import timing
from experts import humming_layers, precast_layer, triton_kernels_layer, vllm_layers
from experts.cases import FLOOR, LAYERS, LOADS, load_of
from experts.problems import Contender, Problem
from heats import failed
from pool import Running
from racing import fastest, race, release_memory
from records import ExpertsCase, Outcome

CONTENDERS: dict[str, Callable[[Problem], Contender]] = {
    "precast": precast_layer.ours,
    "precast_batch_invariant": functools.partial(precast_layer.ours, batch_invariant=True),
    "humming": humming_layers.indexed,
    "humming_grouped": humming_layers.grouped,
    "triton": vllm_layers.triton,
    "triton_kernels": triton_kernels_layer.triton_kernels,
    "deepgemm": vllm_layers.deepgemm,
    "marlin": vllm_layers.marlin,
}
LAUNCHES_MICROSECONDS, USUAL_OVER_FLOOR = 10, 1.3

Heat = Sequence[ExpertsCase]


def _problem(heat: Heat) -> Problem:
    return Problem(heat[0].format, LAYERS[heat[0].layer], LOADS)


def _call_once(deadline: float, cases: Heat) -> Iterator[Outcome]:
    try:
        problem = _problem(cases)
        torch.cuda.empty_cache()  # since many processes share the GPU
        contender = CONTENDERS[cases[0].peer](problem)
    except Exception as error:
        yield from failed(cases, error)
        return
    for case in cases:
        torch.cuda.empty_cache()
        if time.time() > deadline:
            return
        try:
            problem.checked_ways(contender, load_of(case))
            yield Outcome(case, None)
        except Exception as error:
            yield from failed([case], error)


def fill_caches(deadline: float, cases: Heat) -> Iterator[Outcome]:
    """Makes one peer compile its kernels. An outcome has no time, and perhaps a failure."""
    if time.time() < deadline:
        yield from _call_once(deadline, cases)
        release_memory()


def _run(heat: Heat) -> Iterator[Outcome | Running]:
    problem, entrants = _problem(heat), {}
    for peer in dict.fromkeys(case.peer for case in heat):
        cases = [case for case in heat if case.peer == peer]
        yield Running(cases)
        try:
            contender = CONTENDERS[peer](problem)
            torch.cuda.synchronize()
            entrants[peer] = contender
        except Exception as error:
            yield from failed(cases, error)
    for load in dict.fromkeys(map(load_of, heat)):
        floor = problem.floor_microseconds(load)
        yield Outcome(ExpertsCase(FLOOR, problem.name, heat[0].layer, *load), floor)
        rough, calls = LAUNCHES_MICROSECONDS + USUAL_OVER_FLOOR * floor, {}
        for case in (c for c in heat if load_of(c) == load and c.peer in entrants):
            yield Running([case])
            try:
                calls[case] = fastest(problem.checked_ways(entrants[case.peer], load), rough)
            except Exception as error:
                yield from failed([case], error)
        if calls:
            yield Running(list(calls))
            yield from race(calls, rough)


def run(heat: Heat) -> Iterator[Outcome | Running]:
    timing.start()
    yield from _run(heat)
    release_memory()
