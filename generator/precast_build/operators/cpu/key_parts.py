"""How a call of attention with few queries divides their keys between tasks.

Keys are always summed in *segments*, which start at fixed places, and those are merged in order.
A task that has all of its queries' keys merges as it goes. Otherwise each segment's sums go to
scratch, and the same kernel is launched again to merge them. Both ways give the same bits.
"""

from __future__ import annotations

from typing import Any

from precast_build.operators.cpu.programs import PlainProgram
from precast_build.operators.variant import Call, Script
from precast_build.spec.expression import Expression, ceil_div, combine, round_up

SEGMENT_KEYS = 256
_WANTED_TASKS = 128
_FLOAT_BYTES = 4

_SEGMENTS = ceil_div(combine("max", Expression("width"), 1) * Expression("page_size"), SEGMENT_KEYS)
_WHOLE_TASKS = combine("max", Expression("tokens") * Expression("kv_heads"), 1)
PARTS = combine("max", combine("min", _WANTED_TASKS // _WHOLE_TASKS, _SEGMENTS), 1)
IS_DIVIDED = combine("min", PARTS - 1, 1)


def state_floats(lanes: int) -> Any:
    """A row's mixed values, and then a vector each for its sums of weights and for its peak."""
    return round_up(Expression("size"), lanes) + 2 * lanes


def script(program: PlainProgram) -> Script:
    """Scratch is [segments, tokens, heads] of states."""
    states = IS_DIVIDED * _SEGMENTS * Expression("tokens") * Expression("heads")
    scratch = states * state_floats(program.instructions.lanes) * _FLOAT_BYTES
    calls = (Call(program, 0, (("is_merging", value),)) for value in "01")
    return Script(tuple(calls), str(scratch), dependent="0")
