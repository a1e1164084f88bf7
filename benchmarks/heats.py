"""Runs a heat: the cases of one shape, of which those with the same M are raced together."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence

import torch

import contenders
import timing
import vllm_contenders
from floor import floor_microseconds
from operands import Layer
from records import AnyCase, Case, Outcome
from rotation import Contender

CONTENDERS: dict[str, Callable[[Layer], Contender]] = {
    "precast": contenders.ours,
    "precast_portable": contenders.ours_portable,
    "precast_quantizing": contenders.ours_quantizing,
    "humming": contenders.humming,
    "machete": vllm_contenders.machete,
    "marlin": vllm_contenders.marlin,
    "cutlass": vllm_contenders.cutlass,
    "cutlass_w4a8": vllm_contenders.cutlass_w4a8,
    "deepgemm": contenders.deepgemm,
    "bitsandbytes": contenders.bitsandbytes,
    "cublas": contenders.cublas,
    "scaled_mm": contenders.scaled_mm,
    "tinygemm": contenders.tinygemm,
}
PEER_TOLERANCE = 2e-2  # catches a wrong call
CUTLASS_W4A8_TOLERANCE = 3e-2  # it rounds each scaled weight to FP8, which costs 2.2e-2
LAUNCH_MICROSECONDS = 4

Heat = Sequence[Case]


def rough_microseconds(format: str, m: int, n: int, k: int) -> float:
    return floor_microseconds(format, m, n, k) + LAUNCH_MICROSECONDS


def _tolerance(name: str) -> float | None:
    if name.startswith("precast"):
        return None
    return CUTLASS_W4A8_TOLERANCE if name == "cutlass_w4a8" else PEER_TOLERANCE


def fastest_way(name: str, contender: Contender, layer: Layer, m: int) -> list[timing.Call]:
    """Checked, and chosen in a race of its own, so that noise cannot flatter its final time."""
    ways, rough = contender(*layer.inputs(m)), rough_microseconds(layer.name, m, layer.n, layer.k)
    if len(ways) > 1:
        once = {index: timing.glance(way[:2], rough) for index, way in enumerate(ways)}
        finalists = {index: ways[index] for index in sorted(once, key=once.__getitem__)[:4]}
        times = timing.race(finalists, rough, rounds=1)
        ways = [ways[min(times, key=times.__getitem__)]]
    layer.check(ways[0][0](), _tolerance(name))
    return ways[0]


def failed(cases: Sequence[AnyCase], error: Exception) -> Iterator[Outcome]:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:300]
    reason = f"{type(error).__name__} in {frame.name}: {message}"
    yield from (Outcome(case, None, reason) for case in cases)
    torch.cuda.synchronize()  # raises if the fault has ruined the context


def run(heat: Heat, announce: Callable[[Sequence[Case]], None]) -> Iterator[Outcome]:
    """`announce` hears whose code runs next, since a crash or a hang leaves no other trace."""
    layers: dict[str, Layer] = {}
    entrants: dict[tuple[str, str], Contender] = {}
    batches = sorted({case.m for case in heat})
    for peer, format in dict.fromkeys((case.peer, case.format) for case in heat):
        cases = [case for case in heat if (case.peer, case.format) == (peer, format)]
        announce(cases)
        try:
            if format not in layers:
                layers[format] = Layer(format, cases[0].n, cases[0].k, batches)
            contender = CONTENDERS[peer](layers[format])
            torch.cuda.synchronize()
            entrants[peer, format] = contender
        except Exception as error:
            yield from failed(cases, error)
    for m in batches:
        calls = {}
        for case in (c for c in heat if c.m == m and (c.peer, c.format) in entrants):
            announce([case])
            try:
                contender = entrants[case.peer, case.format]
                calls[case] = fastest_way(case.peer, contender, layers[case.format], m)
            except Exception as error:
                yield from failed([case], error)
        if calls:
            announce(list(calls))
            yield from _race(calls)


def _race(calls: dict[Case, list[timing.Call]]) -> Iterator[Outcome]:
    rough = min(rough_microseconds(case.format, case.m, case.n, case.k) for case in calls)
    try:
        times = timing.race(calls, rough)
    except Exception as error:
        yield from failed(list(calls), error)
    else:
        yield from (Outcome(case, time) for case, time in times.items())
