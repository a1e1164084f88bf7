"""Stacks the layers that vLLM fuses, such as q, k and v, so that one kernel multiplies them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from precast._parts import GROUP_ARRAYS, Parts
from precast.checkpoints._activation import Activation


class Shard(NamedTuple):
    parts: Parts
    activation: Activation | None


def fuse(shards: Sequence[Shard]) -> list[Shard]:
    """Joins neighbours that are quantised alike. Nothing is requantised, so others stay apart."""
    runs = [[shards[0]]]
    for shard in shards[1:]:
        if _facts(shard) == _facts(runs[-1][0]):
            runs[-1].append(shard)
        else:
            runs.append([shard])
    return [Shard(_stack([shard.parts for shard in run]), run[0].activation) for run in runs]


def _facts(shard: Shard) -> dict[str, Any]:
    """All that the rows of one matrix have in common."""
    facts = shard.parts.as_dict()
    del facts["packed"], facts["block_rows"], facts["row_offset"]
    facts |= {name: getattr(facts[name], "dtype", "absent") for name in GROUP_ARRAYS}
    if shard.activation:
        facts |= {f"activation {name}": value for name, value in vars(shard.activation).items()}
    return {n: v.tobytes() if isinstance(v, np.ndarray) else str(v) for n, v in facts.items()}


def _stack(run: Sequence[Parts]) -> Parts:
    if len(run) == 1:
        return run[0]
    # The tallest blocks of rows that have one scale, and that no seam cuts.
    seams = [parts.shape[0] for parts in run[:-1]]
    height = math.gcd(*seams, *(size for p in run for size in (p.block_rows, p.row_offset)))
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(p, name)[p.row_blocks(slice(0, None, height))] for p in run])
        for name in run[0].group_arrays()
    }
    packed = np.concatenate([parts.packed for parts in run])
    return replace(run[0], packed=packed, block_rows=height, row_offset=0, **arrays)
