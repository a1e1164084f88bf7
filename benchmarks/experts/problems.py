"""Seeded Gaussian layers of experts, their routings, and the check that comes before any timing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from experts.cases import Load, Shape
from floor import experts_floor_microseconds
from formats import FORMATS
from operands import WrongResultError
from precast._spec.expression import ceil_div, round_up
from rounding import BF16, levels, pack_words, quantize_weight

OSS_SLOPE, OSS_LIMIT = 1.702, 7.0
# By the bytes of an activation. The reference does not round activations, which costs FP8 5%.
TOLERANCE = {2: 0.02, 1: 0.08}
_CHUNK_WEIGHTS = 2**24  # of one matrix, over the experts that are drawn together
_TINY_SCALE = 2.0**-100

Call = Callable[[], torch.Tensor]
# From x, ids and weights to the ways of computing y, of which the fastest counts.
Contender = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], list[Call]]


def grown(tensor: torch.Tensor, *shape: int, fill: float = 0) -> torch.Tensor:
    if tensor.shape == shape:
        return tensor
    larger = tensor.new_full(shape, fill)
    larger[tuple(map(slice, tensor.shape))] = tensor
    return larger


class Stack(NamedTuple):
    """One projection of every expert."""

    codes: torch.Tensor  # [E, N, K], a byte for each weight, or else dense values
    scales: torch.Tensor  # float32 [E, N, groups]; for fp8_block, equal within 128 rows
    bias: torch.Tensor | None  # bfloat16 [E, N]

    def padded(self, n: int, k: int, group_size: int | None) -> Stack:
        """The new weights are next to nothing, or else they meet zeros."""
        experts, groups = len(self.codes), ceil_div(k, group_size or k)
        scales = grown(self.scales, experts, n, groups, fill=_TINY_SCALE)
        bias = None if self.bias is None else grown(self.bias, experts, n)
        return Stack(grown(self.codes, experts, n, k), scales, bias)

    def words(self, bits: int) -> torch.Tensor:
        """The codes, packed into int32 along K."""
        return self.codes.view(torch.int32) if bits >= 8 else pack_words(self.codes, bits)

    def block_scales(self) -> torch.Tensor:
        return self.scales[:, ::128].contiguous()

    def widened(self, x: torch.Tensor) -> torch.Tensor:
        """An engine pads x in the kernel that writes it, so this is not timed."""
        return grown(x, len(x), self.codes.shape[2])


class Routing:
    """Distinct experts for each token. Skewed, the expert of rank r is drawn as often as 1 / r."""

    def __init__(self, shape: Shape, load: Load) -> None:
        random = torch.Generator().manual_seed(load.tokens)
        ranks = torch.randperm(shape.experts, generator=random) + 1.0
        odds = 1 / ranks if load.routing == "skewed" else torch.ones_like(ranks)
        self.ids = torch.multinomial(odds.expand(load.tokens, -1), shape.top_k, generator=random)
        self.weights = torch.randn(self.ids.shape, generator=random).softmax(-1)
        self._counts = self.ids.flatten().bincount(minlength=shape.experts)
        self.touched = int(self._counts.count_nonzero())
        self.checked_rows = sorted({*range(min(load.tokens, 16)), *range(load.tokens - 1, 0, -97)})

    def relabelled(self) -> list[torch.Tensor]:
        """The ids, and then the same pattern on other experts, so that each call finds L2 cold."""
        touched_first = (self._counts == 0).int().argsort(stable=True)
        places = touched_first.argsort()[self.ids]
        shifts = range(0, len(touched_first) - self.touched + 1, self.touched)
        return [touched_first[places + shift].int() for shift in shifts]


_routing = functools.cache(Routing)  # A layer's formats share it.


class Problem:
    """A layer in one format, and some rows of its exact y under each load.

    `up` is [E, 2I, H], with the gate's rows first, but for gpt-oss. `down` is [E, H, I].
    """

    def __init__(
        self, name: str, shape: Shape, loads: Iterable[Load], device: str = "cuda"
    ) -> None:
        torch.manual_seed(0)
        self.name, self.format, self.shape, self.device = name, FORMATS[name], shape, device
        if name == "w4a16" and (shape.hidden % 128 or shape.inner % 128):
            self.format = self.format._replace(group_size=64)
        self._routings = {load: _routing(shape, load) for load in loads}
        tokens = max(load.tokens for load in self._routings)
        self._x = torch.randn(tokens, shape.hidden, device=device).to(BF16)
        self.up = self._empty_stack(2 * shape.inner, shape.hidden)
        self.down = self._empty_stack(shape.hidden, shape.inner)
        self._expected = self._fill_stacks()

    def _empty_stack(self, n: int, k: int) -> Stack:
        experts, groups = self.shape.experts, ceil_div(k, self.format.group_size or k)
        dtype = BF16 if self.format.is_dense else torch.uint8
        return Stack(
            torch.empty(experts, n, k, dtype=dtype, device=self.device),
            torch.empty(experts, n, groups, device=self.device),
            torch.randn(experts, n, device=self.device).to(BF16) if self.shape.is_oss else None,
        )

    def _fill_and_multiply(self, stack: Stack, experts: slice, x: torch.Tensor) -> torch.Tensor:
        """Draws these experts' weights, and returns their float32 product with x."""
        count, n, k = stack.codes[experts].shape
        block = self.format.block_rows
        w = torch.randn(count, n, k, device=self.device).mul_(2 * k**-0.5)
        w = grown(w, count, round_up(n, block), round_up(k, block))
        codes, scales, _ = quantize_weight(self.format, w.flatten(0, 1))
        stack.codes[experts] = codes.view(w.shape)[:, :n, :k]
        stack.scales[experts] = scales.view(*w.shape[:2], -1)[:, :n]
        if self.format.is_dense:
            values = codes.float()
        else:
            groups = codes.unflatten(1, (scales.shape[1], -1))
            values = levels(self.format.weight, self.device)[groups.int()].mul_(scales[..., None])
        y = x @ values.view(w.shape)[:, :n, :k].mT
        return y if stack.bias is None else y + stack.bias[experts, None]

    def _activated(self, both: torch.Tensor) -> torch.Tensor:
        if self.shape.is_oss:
            gate = both[..., ::2].clamp(max=OSS_LIMIT)
            up = both[..., 1::2].clamp(-OSS_LIMIT, OSS_LIMIT)
            return gate * (OSS_SLOPE * gate).sigmoid() * (up + 1)
        gate, up = both.chunk(2, -1)
        return gate * gate.sigmoid() * up

    def _fill_stacks(self) -> dict[Load, torch.Tensor]:
        """Returns the checked rows of y, for which every expert sees every checked token."""
        shape, routings = self.shape, self._routings.values()
        x = torch.cat([self._x[r.checked_rows] for r in routings]).float()
        ids = torch.cat([r.ids[r.checked_rows] for r in routings])
        weights = torch.cat([r.weights[r.checked_rows] for r in routings])
        shares = torch.zeros(len(x), shape.experts).scatter_(1, ids, weights).to(self.device)
        y, step = torch.zeros_like(x), max(1, _CHUNK_WEIGHTS // (shape.hidden * shape.inner))
        for first in range(0, shape.experts, step):
            experts = slice(first, first + step)
            inner = self._activated(self._fill_and_multiply(self.up, experts, x))
            results = self._fill_and_multiply(self.down, experts, inner)
            y += (results * shares.T[experts, :, None]).sum(0)
        parts = y.split([len(r.checked_rows) for r in routings])
        return dict(zip(self._routings, parts, strict=True))

    def padded(self, hidden_multiple: int, inner_multiple: int) -> tuple[Stack, Stack]:
        """`up` and `down`, with H and I rounded up."""
        hidden = round_up(self.shape.hidden, hidden_multiple)
        inner = round_up(self.shape.inner, inner_multiple)
        assert self.shape.is_oss or inner == self.shape.inner  # Else the halves would need a gap.
        size = self.format.group_size
        return self.up.padded(2 * inner, hidden, size), self.down.padded(hidden, inner, size)

    def checked_ways(self, contender: Contender, load: Load) -> list[list[Call]]:
        """For each of the contender's ways, a call for each relabelling of the routing."""
        routing = self._routings[load]
        x, weights = self._x[: load.tokens], routing.weights.to(self.device)
        bound = [contender(x, ids.to(self.device), weights) for ids in routing.relabelled()]
        ways = [list(way) for way in zip(*bound, strict=True)]
        for way in ways:
            self._check(way[0](), load)
        return ways

    def _check(self, y: torch.Tensor, load: Load) -> None:
        """A peer may leave its padding in y."""
        rows, exact = self._routings[load].checked_rows, self._expected[load]
        error = ((y[rows, : self.shape.hidden].float() - exact).norm() / exact.norm()).item()
        y.fill_(torch.nan)  # the next result may reuse this memory, and must not pass unwritten
        if not error < TOLERANCE[self.format.activation_bytes]:
            raise WrongResultError(f"the relative error is {error:.1e}")

    def floor_microseconds(self, load: Load) -> float:
        hidden, inner, _, top_k, _ = self.shape
        touched = self._routings[load].touched
        return experts_floor_microseconds(self.format, load.tokens, top_k, touched, hidden, inner)
