"""Stacks the layers that vLLM fuses, such as q, k and v, so that one kernel multiplies them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from precast._weights.joining import alternating_terms, comparable, row_facts, stacked_terms
from precast.checkpoints._activation import Activation
from precast.torch._device_weight import DeviceWeight


class Shard(NamedTuple):
    weight: DeviceWeight
    activation: Activation | None


def fuse(shards: Sequence[Shard]) -> list[Shard]:
    """Joins neighbours that are quantised alike. Nothing is requantised, so others stay apart."""
    runs = [[shards[0]]]
    for shard in shards[1:]:
        if _facts(shard) == _facts(runs[-1][0]):
            runs[-1].append(shard)
        else:
            runs.append([shard])
    return [Shard(_stack([shard.weight for shard in run]), run[0].activation) for run in runs]


def can_alternate(gate: Shard, up: Shard) -> bool:
    """Whether `gated_matmul` can take the two with 16-bit inputs, and no scale is stored twice."""
    return (
        _facts(gate) == _facts(up)
        and gate.weight.shape == up.weight.shape
        and gate.activation is None
        and gate.weight.terms.block_rows == up.weight.terms.block_rows == 1
    )


def alternate(gate: Shard, up: Shard) -> Shard:
    terms = [gate.weight.terms, up.weight.terms]
    codes = torch.stack([gate.weight.codes, up.weight.codes], dim=1).flatten(0, 1)
    return Shard(DeviceWeight.with_codes(terms[0], codes, **alternating_terms(terms)), None)


def _facts(shard: Shard) -> dict[str, Any]:
    inputs = vars(shard.activation) if shard.activation else {}
    return row_facts(shard.weight.terms) | {
        f"activation {n}": comparable(v) for n, v in inputs.items()
    }


def _stack(run: Sequence[DeviceWeight]) -> DeviceWeight:
    if len(run) == 1:
        return run[0]
    terms = [weight.terms for weight in run]
    codes = torch.cat([weight.codes for weight in run])
    return DeviceWeight.with_codes(terms[0], codes, **stacked_terms(terms))
