"""The ways to run the MLP of a 4-bit Llama-3 8B, which differ in how they get silu(gate) * up.

    python benchmarks/gated.py

A time covers the down projection too, so that each way's last kernel hands over to a matmul.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import precast
from precast import _driver
from precast._arrays.device import Lane

HIDDEN, INNER, GROUP = 4096, 14336, 128
TOKENS = (1, 16, 64)
COPIES = 2  # of each weight, which together are far larger than the L2 cache
CALLS = 16  # in a graph
TOLERANCE = 0.01  # of a result's norm. The ways round their inner values differently.


def random_weight(n: int, k: int, seed: int) -> precast.QuantizedWeight:
    packed = np.random.default_rng(seed).integers(0, 256, (n, k // 2), np.uint8)
    scales = np.full((n, k // GROUP), 0.2 / k**0.5, bfloat16)
    options: dict[str, Any] = {"dtype": "int4", "k": k, "group_size": GROUP}
    return precast.QuantizedWeight._from_packed(packed, scales, None, **options)


class Mlp:
    def __init__(self, gate: Any, up: Any, down: Any) -> None:
        weights = gate, up, precast.interleave(gate, up), down
        self.gate, self.up, self.both, self.down = (
            precast.prepare(weight, dependent_launch=True) for weight in weights
        )
        self.expert = precast.prepare_experts([(gate, up)], [down])


def ways(lane: Lane, tokens: int) -> tuple[dict[str, Callable[[Mlp], object]], Any]:
    x = lane.upload(np.random.default_rng(0).standard_normal((tokens, HIDDEN)).astype(bfloat16))
    both, inner, y = (lane.empty((tokens, n), bfloat16) for n in (2 * INNER, INNER, HIDDEN))
    ids, shares = lane.zeros((tokens, 1), np.int32), lane.upload(np.ones((tokens, 1), np.float32))

    def fused(mlp: Mlp) -> None:
        precast.matmul(precast.gated_matmul(x, mlp.both, out=inner), mlp.down, out=y)

    def with_activation(mlp: Mlp) -> None:
        precast.matmul(x, mlp.both, out=both)
        precast.matmul(
            precast.gated_activation(both[:, ::2], both[:, 1::2], inner), mlp.down, out=y
        )

    def with_epilogue(mlp: Mlp) -> None:
        precast.matmul(x, mlp.up, out=inner)
        precast.matmul(x, mlp.gate, out=inner, epilogue="silu", gate=inner)
        precast.matmul(inner, mlp.down, out=y)

    return {
        "gated_matmul": fused,
        "matmul, gated_activation": with_activation,
        "two matmuls, with an epilogue": with_epilogue,
        "a layer of one expert": lambda mlp: precast.moe(x, mlp.expert, ids, shares, y),
    }, y


def measure(lane: Lane, mlps: list[Mlp], tokens: int) -> dict[str, float]:
    calls, y = ways(lane, tokens)
    graphs, results = {}, []
    for name, call in calls.items():

        def launch(call: Callable[[Mlp], object] = call) -> None:
            for number in range(CALLS):
                call(mlps[number % COPIES])

        graphs[name] = lane.capture(launch)
        lane.stream.fill(y.address, 0xFF, y.nbytes)
        graphs[name].graph.replay()
        results.append(y.get().astype(np.float32))
        error = np.linalg.norm(results[-1] - results[0]) / np.linalg.norm(results[0])
        if not error <= TOLERANCE:
            raise SystemExit(f"{name} is {error:.3g} away from gated_matmul at {tokens} tokens")
    turns = [{name: item.graph.microseconds() for name, item in graphs.items()} for _ in range(7)]
    return {name: statistics.median(turn[name] for turn in turns) / CALLS for name in graphs}


def main() -> None:
    device = _driver.device(0)
    lane = Lane(device, _driver.Stream(device))
    shapes = (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)
    weights = [random_weight(*shape, seed) for seed, shape in enumerate(shapes)]
    mlps = [Mlp(*weights) for _ in range(COPIES)]
    times = [measure(lane, mlps, tokens) for tokens in TOKENS]
    print(f"| Microseconds on {device.name}, at tokens | {' | '.join(map(str, TOKENS))} |")
    print("|---" * (len(TOKENS) + 1) + "|")
    for name in times[0]:
        print(f"| {name} | {' | '.join(f'{row[name]:.1f}' for row in times)} |")


if __name__ == "__main__":
    main()
