"""`rope` on the CPU: its kernel, or else the NumPy reference."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from precast._operators.cpu_steps import Steps, perform
from precast._operators.operands import Views
from precast._operators.rope.reference import reference_rope
from precast._operators.rope.rotary import Rotary
from precast._packs.cpu import find_operator, or_else_the_reference
from precast._spec.cpu import ROPE


def cpu_rope(views: Views, rotary: Rotary, library: str | None) -> None:
    with or_else_the_reference():
        operator, steps = find_operator(ROPE), Steps(library)
        written = views.keys() & {"q", "k", "k_cache", "v_cache"}
        operands = {name: steps.write(views[name]) for name in written}
        operands |= {name: steps.read(views[name]) for name in views.keys() - written}
        operands |= {"new_q": operands["q"], "new_k": operands["k"]}
        steps.launch(operator, with_head_scales(operands) | rotary_scalars(rotary))
        return steps.perform()
    perform(functools.partial(reference_rope, views, rotary))


def with_head_scales(operands: Views) -> dict[str, Any]:
    """Kernels take a cache's scale for each of the heads of k."""
    heads, names = operands["k"].shape[-2], operands.keys() & {"k_scale", "v_scale"}
    return {**operands, **{name: np.broadcast_to(operands[name], (heads,)) for name in names}}


def rotary_scalars(rotary: Rotary | None) -> dict[str, Any]:
    if rotary is None:
        return {"is_interleaved": 0, "eps": 0}
    return {"is_interleaved": int(bool(rotary.interleaved)), "eps": float(rotary.eps)}
