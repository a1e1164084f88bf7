"""What Precast's options gain or cost, and whether any M falls off a cliff."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import product

import torch

import contenders
import precast
import timing
from formats import BATCHES, LLAMA_3_8B, SHAPES
from heats import fastest_way, rough_microseconds
from operands import Layer, WrongResultError
from records import Case, Outcome

# Every M up to 64, and beyond that both sides of each multiple of 32, where the choice can change.
SWEEP = sorted({*range(1, 65), *range(64, 513, 32), *range(65, 513, 32)})
DECODER_BATCHES = (1, 16, 64)
DECODER_LAYERS = 4  # with weights of their own, which together are far larger than L2


def _row(name: str, m: int, n: int, k: int, microseconds: float) -> Outcome:
    return Outcome(Case(name, "w4a16", m, n, k), microseconds)


def _behind_ordinary_kernel(calls: list[timing.Call]) -> list[timing.Call]:
    other = torch.zeros(4096, device="cuda")
    return [lambda call=call: (other.neg_(), call()) for call in calls]


def measure_options() -> Iterator[Outcome]:
    for n, k in SHAPES:
        layer = Layer("w4a16", n, k, BATCHES)
        entrants = {
            "precast": contenders.ours(layer),
            "precast_batch_invariant": contenders.ours(layer, batch_invariant=True),
            "precast_dependent": contenders.ours(layer, dependent_launch=True),
        }
        for m in BATCHES:
            calls = {
                name: fastest_way(name, entrant, layer, m) for name, entrant in entrants.items()
            }
            if m <= 64:
                for name in ("precast", "precast_dependent"):
                    calls[f"{name}_behind_ordinary"] = _behind_ordinary_kernel(calls[name])
            else:
                del calls["precast_dependent"]
            times = timing.race(calls, rough_microseconds("w4a16", m, n, k), rounds=3)
            for name, time in times.items():
                yield _row(name, m, n, k, time)


def measure_sweep() -> Iterator[Outcome]:
    for n, k in SHAPES:
        layer = Layer("w4a16", n, k, SWEEP)
        entrant = contenders.ours(layer)
        for m in SWEEP:
            calls = {"precast": fastest_way("precast", entrant, layer, m)}
            times = timing.race(calls, rough_microseconds("w4a16", m, n, k), rounds=3)
            yield _row("precast", m, n, k, times["precast"])


def _decoder_layer(
    hidden: torch.Tensor, weights: list[precast.PreparedWeight], cache: torch.Tensor
) -> torch.Tensor:
    """Llama-3 8B's decode step from PyTorch's own kernels, without the rotary embedding."""
    functional, (qkv, output, gate_up, down) = torch.nn.functional, weights
    batch, width = hidden.shape
    projected = precast.matmul(functional.rms_norm(hidden, (width,)), qkv)
    queries = projected[:, :width].view(batch, 8, 4, 128)  # four query heads share each KV head
    attended = functional.scaled_dot_product_attention(queries, cache[0], cache[1])
    hidden = hidden + precast.matmul(attended.reshape(batch, width), output)
    gate, up = precast.matmul(functional.rms_norm(hidden, (width,)), gate_up).chunk(2, -1)
    return hidden + precast.matmul(functional.silu(gate) * up, down)


def measure_decoder_layer() -> Iterator[Outcome]:
    portable = [Layer("w4a16", n, k, [1]).portable() for n, k in LLAMA_3_8B]
    stacks = {
        name: [
            [precast.prepare(weight, dependent_launch=dependent) for weight in portable]
            for _ in range(DECODER_LAYERS)
        ]
        for name, dependent in (("precast", False), ("precast_dependent", True))
    }
    for m in DECODER_BATCHES:
        hidden = torch.randn(m, 4096, device="cuda").bfloat16()
        cache = torch.randn(2, m, 8, 256, 128, device="cuda").bfloat16()
        calls: dict[str, list[timing.Call]] = {name: [] for name in stacks}
        for name, index in product(stacks, range(DECODER_LAYERS)):
            calls[name].append(
                functools.partial(_decoder_layer, hidden, stacks[name][index], cache)
            )
        if not torch.equal(*(layers[0]() for layers in calls.values())):
            raise WrongResultError("a dependent launch changed the decoder layer's result")
        for name, time in timing.race(calls, 80, rounds=9).items():
            yield _row(name, m, 0, 0, time)
