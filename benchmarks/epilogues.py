"""A matmul with its epilogue, against a matmul that PyTorch's elementwise kernels follow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

import precast
import timing
from contenders import prepared_copies
from formats import BATCHES, LLAMA_3_8B, SHAPES
from heats import rough_microseconds
from operands import TOLERANCE, Layer, WrongResultError
from records import Case, Outcome

Way = Callable[[Any], torch.Tensor]  # from a copy of the weight to the result
Ways = dict[str, tuple[Way, list[Any]]]


def _race(layer: Layer, m: int, ways: Ways, expected: torch.Tensor) -> Iterator[Outcome]:
    """`expected` holds the last rows of the result."""
    for name, (way, copies) in ways.items():
        y = way(copies[0])
        error = ((y[-len(expected) :].float() - expected).norm() / expected.norm()).item()
        y.fill_(torch.nan)  # the next result may reuse this memory
        if not error < TOLERANCE[layer.result_dtype]:
            raise WrongResultError(f"{name} has a relative error of {error:.1e}")
    calls = {
        name: [functools.partial(way, copy) for copy in copies]
        for name, (way, copies) in ways.items()
    }
    rough = rough_microseconds(layer.name, m, layer.n, layer.k)
    for name, time in timing.race(calls, rough, rounds=3).items():
        yield Outcome(Case(name, layer.name, m, layer.n, layer.k), time)


def _dense_gelu(n: int, k: int) -> Iterator[Outcome]:
    layer = Layer("fp16", n, k, BATCHES)
    prepared, bias = prepared_copies(layer), torch.randn(n, device="cuda").half()
    plain = [layer.dequantized() for _ in prepared]
    for m in BATCHES:
        x = layer.wide_x[:m]
        ways: Ways = {
            "precast": (lambda w, x=x: precast.matmul(x, w, bias, epilogue="gelu"), prepared),
            "cublas": (lambda w, x=x: functional.gelu(functional.linear(x, w, bias)), plain),
        }
        exact = functional.linear(x[-16:].float(), plain[0].float(), bias.float())
        yield from _race(layer, m, ways, functional.gelu(exact))


def _gated_w4a16(n: int, k: int) -> Iterator[Outcome]:
    layer = Layer("w4a16_fp16", n, k, BATCHES)
    prepared, weight = prepared_copies(layer), layer.dequantized().float()
    for m in BATCHES:
        x, up = layer.wide_x[:m], torch.randn(m, n, device="cuda").half()

        def fused(w: Any, x: torch.Tensor = x, up: torch.Tensor = up) -> torch.Tensor:
            return precast.matmul(x, w, epilogue="silu", gate=up)

        def apart(w: Any, x: torch.Tensor = x, up: torch.Tensor = up) -> torch.Tensor:
            return functional.silu(precast.matmul(x, w)) * up

        ways: Ways = {"precast": (fused, prepared), "precast_apart": (apart, prepared)}
        yield from _race(layer, m, ways, functional.silu(x[-16:].float() @ weight.T) * up[-16:])


def measure() -> Iterator[Outcome]:
    for n, k in SHAPES:
        yield from _dense_gelu(n, k)
    for n, k in LLAMA_3_8B:
        yield from _gated_w4a16(n, k)
