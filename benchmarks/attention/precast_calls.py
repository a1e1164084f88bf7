"""Precast's public calls, as an engine makes them."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

import precast
from attention.cases import HEAD_SIZE, HEADS, KV_HEADS, PAGE_SIZE
from attention.problems import Contender, Problem, check, cold_copies
from rounding import BF16
from timing import Call


def attention(p: Problem, dependent_launch: bool = False, is_packed: bool = True) -> Contender:
    """A call that is not packed has a q with four axes, as a model without an engine gives it."""
    q, out, options = p.q, p.output(), {"query_starts": p.query_starts, "max_queries": p.queries}
    if not is_packed:
        q, out, options = q.unflatten(0, (p.batch, -1)), out.unflatten(0, (p.batch, -1)), {}
    options |= {"page_table": p.table, "lengths": p.lengths, "dependent_launch": dependent_launch}
    return Contender([functools.partial(precast.attention, q, out=out, **options)], p.copies)


def checked_rope(p: Problem, dependent_launch: bool) -> list[Call]:
    """It turns views of a fused projection, and stores the keys and values of a whole prompt."""
    positions = torch.arange(p.queries, dtype=torch.int32, device=p.device)
    slots = p.pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    angles = positions[:, None] * 5e5 ** -(torch.arange(0, HEAD_SIZE, 2).to(p.device) / HEAD_SIZE)
    rotary = precast.Rotary(torch.cat([angles.cos(), angles.sin()], dim=1))
    fused = torch.randn(p.queries, HEADS + 2 * KV_HEADS, HEAD_SIZE, dtype=BF16, device=p.device)

    def call_on(fused: Tensor, cache: Tensor) -> Call:
        q, k, v = fused.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        k_cache, v_cache = cache.chunk(2, dim=3)
        options = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
        return functools.partial(
            precast.rope, q, k, positions, rotary, **options, dependent_launch=dependent_launch
        )

    first, second = fused[:, :-KV_HEADS].float().chunk(2, dim=2)
    cosines, sines = angles.cos()[:, None], angles.sin()[:, None]
    turned = torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=2)
    call_on(fused, p.cache)()
    check(fused[:, :-KV_HEADS], turned)
    check(p.tokens_of(0), torch.cat([turned[:, HEADS:], fused[:, -KV_HEADS:]], dim=2))
    # A few tokens stay in L2 from the projection before, whereas a long prompt does not.
    copies = cold_copies(fused) if p.queries > 1024 else [fused]
    return [call_on(copy, p.cache.clone()) for copy in copies]
