"""Finds which of the kernels' functions a model's experts apply, by running theirs on samples."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from precast._operators.moe.function import Function
from precast._spec.experts import FUNCTION_CODES
from precast.torch._float_experts import activate, has_gate

Values = NDArray[Any]
Probe = Callable[[Values, Values], Values]  # of a gate's and an up projection's results

_SAMPLES = 4096
_SMALLEST, _LARGEST = -6, 14  # the samples' exponents
_HUGE = 2.0**30  # beyond any limit
# Relative, and well below the difference between the two kinds of GELU.
_TOLERANCE = 1e-4


def find_formula(module: nn.Module, width: int) -> dict[str, Any] | None:
    """`function`, `limit`, `slope` and `offset` for an expert module with `width` inner values.

    The result is None if no function matches, or if learnt values could change the module's.
    """
    if any(not key.startswith("post_expert_norm.") for key in module.state_dict()):
        return None
    is_gated = has_gate(module)

    def probe(gate: Values, up: Values) -> Values:
        sums = [torch.from_numpy(a.astype(float)) for a in ((gate, up) if is_gated else (gate,))]
        with torch.no_grad():
            return np.asarray(activate(module, sums).double().numpy())

    random, shape = np.random.default_rng(0), (2, -(-_SAMPLES // width), width)
    gate, up = random.choice([-1.0, 1.0], shape) * 2 ** random.uniform(_SMALLEST, _LARGEST, shape)
    try:
        expected = probe(gate, up)
        candidates = _candidates(probe, width, is_gated)
    except Exception:  # a model's own code may raise anything on the CPU, or in float64
        return None
    if expected.shape != gate.shape:
        return None

    def error(function: Function) -> float:
        found = function.apply(gate, up if is_gated else None)
        # Where the function is near zero, the error counts against the size of its other factor.
        floor = np.minimum(np.abs(up), function.limit) + abs(function.offset) if is_gated else 1
        worst = np.max(np.abs(found - expected) / (np.abs(found) + floor / 16))
        return float(worst) if np.isfinite(worst) else math.inf

    best = min(candidates, key=error)
    if error(best) > _TOLERANCE:
        return None
    limit = None if best.limit == math.inf else best.limit
    return {"function": best.name, "limit": limit, "slope": best.slope, "offset": best.offset}


def _candidates(probe: Probe, width: int, is_gated: bool) -> list[Function]:
    """Each function, with the numbers that it would need in order to agree at a few points."""

    def at(gate: float, up: float) -> float:
        return float(probe(np.full((1, width), gate), np.full((1, width), up))[0, 0])

    def odd_part(gate: float, up: float) -> float:
        """Which the offset drops out of."""
        return (at(gate, up) - at(gate, -up)) / 2

    # A small step stays clear of a soft limit, and a larger one of an offset's rounding.
    step = 2.0**-4 if at(1, 0) else 2.0**-12

    def of_gate(gate: float) -> float:
        return odd_part(gate, step) / step if is_gated else at(gate, 0)

    limit, offset = math.inf, 0.0
    if is_gated and (factor := of_gate(1)):
        reach = odd_part(1, _HUGE) / factor
        limit = _tidy(reach) if 0 < reach < _HUGE / 2 else math.inf
        offset = _tidy(at(1, 0) / factor)
    slopes = dict.fromkeys(FUNCTION_CODES, 1.0)
    if 0 < (sigmoid := -of_gate(-1)) < 0.5:  # of minus the slope
        slopes["silu"] = slopes["swiglustep"] = _tidy(math.log(1 / sigmoid - 1))
    if 0 < (ceiling := of_gate(_HUGE)) < _HUGE / 2:
        slopes["situ"] = _tidy(ceiling)
    return [Function(name, limit, slope, offset) for name, slope in slopes.items()]


def _tidy(estimate: float) -> float:
    """Without the noise of float32, so that a slope of 1.702 comes out as that."""
    return float(f"{estimate:.5g}")
