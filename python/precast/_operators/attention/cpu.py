"""`attention` on the CPU: its kernels, or else the NumPy reference."""

from __future__ import annotations

import functools
import math

import numpy as np

from precast._operators.attention.arguments import Settings
from precast._operators.attention.reference import reference_attention
from precast._operators.cpu_steps import Steps, perform
from precast._operators.operands import Views
from precast._operators.rope.cpu import rotary_scalars, with_head_scales
from precast._packs.cpu import find_operator, or_else_the_reference
from precast._spec.cpu import ATTEND, PLACE, QUERY_FACTS, ROPE

_WIDEST_WINDOW = 2**32  # beyond every sequence


def cpu_attention(views: Views, settings: Settings, library: str | None) -> None:
    with or_else_the_reference():
        return _with_kernels(views, settings, Steps(library))
    perform(functools.partial(reference_attention, views, settings))


def _with_kernels(views: Views, settings: Settings, steps: Steps) -> None:
    place, rope, attend = map(find_operator, (PLACE, ROPE, ATTEND))
    *token_axes, _, size = views["q"].shape
    tokens, (pages, page_size) = math.prod(token_axes), views["k"].shape[:2]
    written = ("out", "k", "v") if "new_k" in views else ("out",)
    operands = {}
    for name, array in views.items():
        shape = (tokens, *array.shape[-2:]) if name in ("q", "out", "new_k", "new_v") else ()
        operands[name] = (steps.write if name in written else steps.read)(array, *shape)
    if "query_starts" not in views:
        operands["query_starts"] = np.arange(token_axes[0] + 1) * token_axes[1]
    operands["facts"] = facts = np.empty((tokens, len(QUERY_FACTS)), np.int64)
    operands = with_head_scales(operands)
    steps.launch(place, operands | {"pages": pages, "page_size": page_size})

    if "new_k" in views:  # The rotated queries wait in `out`, and their results replace them.
        renamed = {"k": "new_k", "v": "new_v", "k_cache": "k", "v_cache": "v", "new_q": "out"}
        own = {ours: operands[theirs] for ours, theirs in renamed.items()}
        own |= {f"{name}s": facts[:, QUERY_FACTS.index(name)] for name in ("position", "slot")}
        steps.launch(rope, operands | own | {"new_k": None} | rotary_scalars(settings.rotary))
        operands["q"] = operands["out"]
    scalars = {
        "is_causal": int(settings.causal),
        "window": min(settings.window or 0, _WIDEST_WINDOW),
        "scale": settings.scale_for(size),
        "soft_cap": settings.soft_cap or 0,
    }
    steps.launch(attend, operands | scalars)
    steps.perform()
