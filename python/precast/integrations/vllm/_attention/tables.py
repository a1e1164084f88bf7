"""Makes the float32 tables of `precast.Rotary` from what vLLM's models keep."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# By a model's buffer, which all its layers share, and then by the other arguments.
_TABLES: WeakIdKeyDictionary = WeakIdKeyDictionary()


def table_of(angles: Tensor, factor: float, positions: int) -> Tensor:
    """`angles` is a table already, or else each pair's angle at position 1.

    The result lives as long as `angles` does, so captured graphs may read it.
    """
    tables = _TABLES.setdefault(angles, {})
    if (factor, positions) not in tables:
        tables[factor, positions] = _table(angles, positions) * factor
    return tables[factor, positions]


def _table(angles: Tensor, positions: int) -> Tensor:
    if angles.ndim == 2:
        return angles[:positions].float()
    steps = torch.arange(positions, dtype=torch.float32, device=angles.device)
    turns = torch.outer(steps, angles.float())
    return torch.cat([turns.cos(), turns.sin()], dim=1)


@functools.cache
def unturning_table(head_size: int, device: torch.device) -> Tensor:
    """It has one position, whose angles are 0."""
    return _table(torch.zeros(head_size // 2, device=device), 1)
