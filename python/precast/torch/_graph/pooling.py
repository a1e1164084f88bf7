"""Max and average pooling, as one formula that takes any batch and has the other sizes built in."""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from precast.torch._graph.analysis import Analysis
from precast.torch._graph.formula_tasks import (
    FormulaTask,
    Operand,
    free_size,
    laid_out,
    new_calls,
    problem_of,
)
from precast.torch._graph.layouts import Order
from precast.torch._graph.lowering.rules import RULES, Result, Site
from precast.torch._graph.lowering.sizes import Shape
from precast.torch._graph.lowering.windows import adaptive_window
from precast.torch._graph.operators import POOLS
from precast.torch._graph.tasks import Single, Task, Unfit, check_counts
from precast.torch._graph.values import Values, is_tensor, resolve
from precast.torch._graph.weights import Form

_LARGEST_WINDOW = 64  # elements, which one thread reads in turn
_IMAGES = free_size(0)


def match_pooling(node: Node, analysis: Analysis, taken: Set[Node]) -> Pooling | None:
    found = analysis.operators[node]
    if found.name not in POOLS or not is_tensor(node):  # With its indices, it gives a pair.
        return None
    if reason := analysis.obstacle(node):
        raise Unfit(reason)
    _, *parameters = getattr(torch.ops.aten, found.name).default._schema.arguments
    settings = [found.arguments.get(item.name, item.default_value) for item in parameters]
    return Pooling((node,), found.name, found.input, tuple(settings))


@dataclass(frozen=True)
class Pooling(Single):
    name: str
    x: Node
    settings: tuple[Any, ...]  # as ATen's operator takes them

    def task(self, values: Values) -> Task:
        x, y, rank = values[self.x], self.blank_result(values), int(self.name[-2])
        check_counts(x.shape, y.shape)
        settings = resolve(self.settings, values)
        if "adaptive" in self.name:
            window = list(map(adaptive_window, x.shape[-rank:], y.shape[-rank:]))
        else:
            window = list(settings[0]) if isinstance(settings[0], list | tuple) else [settings[0]]
        if math.prod(window) ** (rank // len(window)) > _LARGEST_WINDOW:
            raise Unfit(f"PyTorch is faster for a window of over {_LARGEST_WINDOW} elements")
        is_channels_last = x.ndim == rank + 2 and x.shape[1] > 1 and x.stride(1) == 1
        if is_channels_last:
            kept, order = rank + 1, (0, *range(2, x.ndim), 1)
        else:  # Each channel is an image of its own.
            kept, order = rank, tuple(range(x.ndim))
        table = self._table(
            x=Result((_IMAGES, *x.shape[-kept:]), x.dtype),
            y=Result((_IMAGES, *y.shape[-kept:]), self.dtype),
            order=order if is_channels_last else tuple(range(rank + 1)),
            settings=settings,
        )
        problem = problem_of(table, {_IMAGES: math.prod(x.shape[:-kept])})
        operands = (Operand(self.x, Form(x.dtype, order)),)
        return FormulaTask(problem, tuple(y.shape), order, self.dtype, operands, self.in_pytorch)

    def _table(self, x: Result, y: Result, order: Order, settings: Shape) -> Any:
        calls = new_calls(_IMAGES)
        _, images = laid_out(x.dtype, x.shape, order)
        pooled = RULES[self.name](Site(calls, self.name, (y,)), images, *settings)
        if not calls.made:  # A mean over a whole image has been stored already.
            calls.write((pooled[0] if isinstance(pooled, list) else pooled).permuted(order))
        (call,) = calls.made
        return call.needs
