"""What a contender is: a call for each copy of its weight, so that L2 stays cold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from timing import Call, copies_for_cold_l2

# Functions of a weight's tensors, which all compute one product. The fastest counts.
Ways = list[Callable[..., Any]]
# From x and its scales to the calls of each way.
Contender = Callable[[torch.Tensor, torch.Tensor | None], list[list[Call]]]


def rotate(weights: tuple[Any, ...], bind: Callable[[torch.Tensor, Any], Ways]) -> Contender:
    count = copies_for_cold_l2(weights[0].nbytes)
    copies = [[None if part is None else part.clone() for part in weights] for _ in range(count)]
    return lambda x, x_scales: [
        [functools.partial(way, *copy) for copy in copies] for way in bind(x, x_scales)
    ]
