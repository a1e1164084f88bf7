"""`rms_norm` on the CPU: its kernel, or else the NumPy reference."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._operators.cpu_steps import Steps, perform
from precast._operators.matmul.activations import quantize_activations
from precast._operators.norm.arguments import Settings
from precast._operators.norm.reference import reference_norm
from precast._operators.operands import Views
from precast._packs.cpu import CpuOperator, find_operator, or_else_the_reference
from precast._spec.cpu import NORM


def cpu_norm(views: Views, settings: Settings, library: str | None) -> None:
    with or_else_the_reference():
        return _with_kernel(find_operator(NORM), views, settings, Steps(library))
    perform(functools.partial(reference_norm, views, settings))


def _with_kernel(operator: CpuOperator, views: Views, settings: Settings, steps: Steps) -> None:
    x = views["x"]
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    y = np.empty(x.shape, x.dtype) if settings.is_quantized else views["out"]
    operands = {"x": steps.read(x, *shape), "weight": steps.read(views["weight"])}
    if "residual" in views:
        operands["residual"] = steps.write(views["residual"], *shape)
    steps.launch(operator, {**operands, "y": steps.write(y, *shape), "eps": settings.eps})
    if settings.is_quantized:
        steps.add(_quantize, y, views, settings)
    steps.perform()


def _quantize(y: NDArray[Any], views: Views, settings: Settings) -> None:
    static_scale = views.get("static_scale")
    codes, scales = quantize_activations(y, settings.result, settings.group_size, 0, static_scale)
    views["out"][...] = codes
    if "out_scale" in views:
        views["out_scale"][...] = scales
