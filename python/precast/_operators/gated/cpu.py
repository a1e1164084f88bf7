"""`gated_activation` on the CPU: the kernel that experts use, or else the NumPy reference."""

from __future__ import annotations

import functools
import math

import numpy as np

from precast._operators.cpu_steps import Steps, perform
from precast._operators.matmul.epilogues import apply_function
from precast._operators.operands import Views
from precast._packs.cpu import find_operator, or_else_the_reference
from precast._spec.cpu import ACTIVATE, ACTIVATE_CODES


def cpu_activation(views: Views, function: str, library: str | None) -> None:
    with or_else_the_reference():
        operator, steps = find_operator(ACTIVATE), Steps(library)
        operands = {name: steps.read(views[name]) for name in ("gate", "up")}
        scalars = {"function": ACTIVATE_CODES[function], "limit": math.inf, "slope": 1, "offset": 0}
        steps.launch(operator, {**operands, **scalars, "y": steps.write(views["out"])})
        return steps.perform()
    perform(functools.partial(_reference, views, function))


def _reference(views: Views, function: str) -> None:
    with np.errstate(all="ignore"):
        gates = apply_function(function, views["gate"].astype(np.float64))
        views["out"][...] = gates * views["up"].astype(np.float64)
