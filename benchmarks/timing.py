"""Times calls in CUDA graphs, with a cold L2, taking turns, from a rested clock."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

L2_MULTIPLE = 2.5
GRAPH_MICROSECONDS = 1000
BURST_MICROSECONDS = 4000
LONGEST_REST_SECONDS = 0.4
HIDES_HOST_MICROSECONDS = 200  # a call this long is still running when the next is issued

Key = TypeVar("Key")
Call = Callable[[], object]


def copies_for_cold_l2(weight_bytes: float) -> int:
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    return max(2, math.ceil(L2_MULTIPLE * l2_bytes / weight_bytes))


def _elapsed(*actions: Call) -> float:
    """Microseconds for all but the first action, which hides the host's latency."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    actions[0]()
    start.record()
    for action in actions[1:]:
        action()
    stop.record()
    stop.synchronize()
    return 1e3 * start.elapsed_time(stop)


def _clock_mhz() -> float:
    cycles = 300_000
    return cycles / _elapsed(*[lambda: torch.cuda._sleep(cycles)] * 2)


@functools.cache
def _rested_mhz() -> float:
    torch.cuda.synchronize()
    time.sleep(LONGEST_REST_SECONDS)
    return statistics.median(_clock_mhz() for _ in range(9))


def _rest() -> None:
    """A large product hits the power limit, and the lowered clock would slow whoever is next."""
    deadline = time.perf_counter() + LONGEST_REST_SECONDS
    while _clock_mhz() < 0.985 * _rested_mhz() and time.perf_counter() < deadline:
        time.sleep(0.004)


@functools.cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """It stays alive, so that all the other graphs can share its memory."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()
    return graph


def _capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph, pool = torch.cuda.CUDAGraph(), _pool_owner().pool()
    graph.capture_begin(pool)
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return graph


@functools.cache
def start() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    _rested_mhz()


class _Runner:
    """A contender's calls, in order and without end, as graphs of about a millisecond."""

    def __init__(self, calls: Sequence[Call], rough_microseconds: float) -> None:
        wanted = math.ceil(GRAPH_MICROSECONDS / rough_microseconds)
        sequence = list(calls) * math.ceil(wanted / len(calls))
        count = len(sequence) // wanted
        cuts = [index * len(sequence) // count for index in range(count + 1)]
        graphs = [(_capture(sequence[a:b]), b - a) for a, b in itertools.pairwise(cuts)]
        for graph, _ in graphs[1:]:
            graph.replay()  # a graph's first replay uploads it; the first graph's is never timed
        self._graphs = itertools.cycle(graphs)
        self._launches_in_graph = len(sequence) / count
        self._microseconds = rough_microseconds

    def burst(self) -> float:
        """The microseconds of a call. The last result sets the length, so all run equally long."""
        replays = math.ceil(BURST_MICROSECONDS / (self._microseconds * self._launches_in_graph))
        graphs, launches = zip(*itertools.islice(self._graphs, 1 + replays), strict=True)
        self._microseconds = _elapsed(*(graph.replay for graph in graphs)) / sum(launches[1:])
        return self._microseconds


def race(
    contenders: Mapping[Key, Sequence[Call]], rough_microseconds: float, rounds: int = 5
) -> dict[Key, float]:
    """The median microseconds of a call. Each contender has a call for each copy of its weight."""
    runners = {key: _Runner(calls, rough_microseconds) for key, calls in contenders.items()}
    times: dict[Key, list[float]] = {key: [] for key in runners}
    order = list(runners)
    for turn in range(rounds):
        for key in order[turn % len(order) :] + order[: turn % len(order)]:
            _rest()
            times[key].append(runners[key].burst())
    return {key: statistics.median(values) for key, values in times.items()}


def replay_time(graph: torch.cuda.CUDAGraph) -> float:
    """The microseconds of one replay, in a burst as long as those of a race."""
    replays = math.ceil(BURST_MICROSECONDS / _elapsed(graph.replay, graph.replay))
    _rest()
    return _elapsed(*[graph.replay] * (1 + replays)) / replays


def glance(calls: Sequence[Call], rough_microseconds: float) -> float:
    """A quick time, good enough to drop the hopeless among ways of computing one product."""
    if rough_microseconds > HIDES_HOST_MICROSECONDS:
        return _elapsed(*calls)
    calls[0]()
    return _elapsed(*[_capture(calls).replay] * 2)
