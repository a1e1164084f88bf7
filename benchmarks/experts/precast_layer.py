"""Precast's layer, through its public calls."""

from __future__ import annotations

import functools
from typing import Any

import torch

import precast
from experts.problems import OSS_LIMIT, OSS_SLOPE, Contender, Problem, Stack
from precast._arrays.host import to_numpy
from rounding import BF16


def portable(problem: Problem, stack: Stack) -> precast.QuantizedWeight:
    """The stack that `from_codes` would make, in pinned memory, which is copied faster."""
    format = problem.format
    packed = stack.words(format.bits).view(torch.uint8)
    on_host = torch.empty(packed.shape, dtype=torch.uint8, pin_memory=packed.is_cuda).copy_(packed)
    if problem.name == "fp8_block":
        scales = stack.block_scales()
    else:
        scales = stack.scales.to(torch.float8_e8m0fnu if problem.name == "mxfp4" else BF16)
    return precast.QuantizedWeight._from_packed(
        on_host.numpy(),
        to_numpy(scales, "scales"),
        None,
        dtype=format.weight,
        k=stack.codes.shape[2],
        group_size=format.group_size,
        block_rows=format.block_rows,
    )


def settings(problem: Problem) -> dict[str, Any]:
    """The arguments of `prepare_experts` that follow the weights."""
    found = {
        "device": problem.device,
        "activation": problem.format.activation,
        "activation_group_size": problem.format.activation_group_size,
    }
    if problem.shape.is_oss:
        found |= {"limit": OSS_LIMIT, "slope": OSS_SLOPE, "offset": 1.0, "interleaved": True}
        found |= {"gate_up_bias": problem.up.bias, "down_bias": problem.down.bias}
    return found


def contender_of(experts: precast.PreparedExperts) -> Contender:
    return lambda x, ids, weights: [functools.partial(precast.moe, x, experts, ids, weights)]


def ours(problem: Problem, **options: bool) -> Contender:
    up, down = portable(problem, problem.up), portable(problem, problem.down)
    return contender_of(precast.prepare_experts(up, down, **settings(problem), **options))
