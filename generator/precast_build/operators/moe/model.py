"""The time of a layer whose routing is uniform, from the matmul's model of one step."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from precast_build.operators.matmul.model import step_nanoseconds
from precast_build.operators.matmul.problem import Format
from precast_build.operators.moe.signature import EXPERTS, PAIRS, ROUTED, stacks_of
from precast_build.operators.moe.space import Tiling
from precast_build.spec.expression import Expression, ceil_div, combine
from precast_build.targets.cuda.architectures import Architecture


def modelled_nanoseconds(format: Format, tiling: Tiling, architecture: Architecture) -> Any:
    up, down = stacks_of(format)
    total = 2000 if tiling.is_sorted else 0
    for stack, schedule in ((up, tiling.up), (down, tiling.down)):
        pairs = combine("max", PAIRS * EXPERTS // combine("max", ROUTED, EXPERTS), 1)
        touched = combine("min", pairs, EXPERTS)
        tiles = (
            combine("max", touched, pairs // schedule.tokens + touched // 2)
            if tiling.is_sorted
            else pairs
        )
        items = tiles * ceil_div(stack.rows * stack.matrices_per_expert, schedule.rows)
        steps = ceil_div(stack.positions, stack.layout.step_columns)
        full = step_nanoseconds(format, schedule, architecture)[0]
        least = step_nanoseconds(format, replace(schedule, tokens=8), architecture)[0]
        step = least + (full - least) * (pairs // tiles) // schedule.tokens
        total += ceil_div(items, Expression("processors")) * (steps * step + 300)
    return total
