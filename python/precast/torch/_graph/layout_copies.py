"""A copy into another layout, as one formula that takes any sizes and strides.

A kernel is fixed by the type, the number of axes that cannot be merged, and the width of its loads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from precast.torch._graph.analysis import Analysis
from precast.torch._graph.formula_tasks import FormulaTask, Operand, free_size, problem_of
from precast.torch._graph.layouts import extent_of, starts_aligned, traced_order
from precast.torch._graph.lowering import tensors, terms
from precast.torch._graph.lowering.calls import ALIGNMENT
from precast.torch._graph.lowering.formulas import formula_of
from precast.torch._graph.lowering.sizes import Shape
from precast.torch._graph.tasks import Single, Task, Unfit, check_counts
from precast.torch._graph.values import Values, as_traced, example, is_tensor
from precast.torch._graph.weights import Form

_KEEP_SHAPE = ("contiguous", "clone")
_RESHAPES = ("reshape", "flatten")
_MOST_AXES = 6


def match_copy(node: Node, analysis: Analysis, taken: Set[Node]) -> LayoutCopy | None:
    """Only where eager would copy too, so that the result is new memory in both."""
    found = analysis.operators[node]
    if found.name not in (*_KEEP_SHAPE, *_RESHAPES) or not is_tensor(found.input):
        return None
    if analysis.obstacle(node) or not _moves(_as_traced(found.input), _as_traced(node)):
        return None
    is_seen = node in analysis.written or node in analysis.returned
    return LayoutCopy((node,), found.input, may_share=found.name == "clone" or not is_seen)


def _as_traced(node: Node) -> Tensor:
    value = example(node)
    shape, strides = (list(map(as_traced, item)) for item in (value.shape, value.stride()))
    return torch.empty_strided(shape, strides, device="meta")


def _axes_of(x: Tensor, y: Tensor) -> list[tuple[int, int]]:
    """x's sizes and strides, in the order in which the dense y takes its elements, and merged."""
    axes: list[tuple[int, int]] = []
    for axis in traced_order(y) if x.shape == y.shape else range(x.ndim):
        size, stride = x.shape[axis], x.stride(axis)
        if size > 1 and axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size > 1:
            axes.append((size, stride))
    return axes


def _moves(x: Tensor, y: Tensor) -> bool:
    """Whether y is a copy of x whose elements lie otherwise."""
    if x.numel() < 2:
        return False
    if x.shape == y.shape:
        pairs = zip(x.shape, x.stride(), y.stride(), strict=True)
        return any(size > 1 and ours != theirs for size, ours, theirs in pairs)
    try:
        x.view(y.shape)
    except RuntimeError:
        return True
    return False


@dataclass(frozen=True)
class LayoutCopy(Single):
    x: Node
    may_share: bool  # whether nothing would notice if the result were a view of x

    @property
    def takes_any_layout(self) -> bool:
        return self.may_share

    def task(self, values: Values) -> Task:
        x, y = values[self.x], self.blank_result(values)
        check_counts(x.shape, (extent_of(x),))
        if not _moves(x, y):
            raise Unfit("its input already has that layout")
        axes = _axes_of(x, y)
        if len(axes) > _MOST_AXES or not starts_aligned(x):
            raise Unfit(f"its input has over {_MOST_AXES} axes, or is not aligned to 16 bytes")
        sizes: dict[Any, int] = {}
        shape, strides = _in_free_sizes(axes, ALIGNMENT // x.itemsize, sizes)
        table = _formula(x.dtype, shape, strides, _free(extent_of(x), sizes))
        operands = (Operand(self.x, Form(x.dtype), has_strides=True),)
        problem = problem_of(table, sizes)
        return FormulaTask(
            problem, tuple(y.shape), traced_order(y), x.dtype, operands, self.in_pytorch
        )


def _free(value: int, sizes: dict[Any, int], multiple: int = 1) -> Any:
    """A new run-time size, which is noted in `sizes`. The kernel knows only its `multiple`."""
    size = free_size(len(sizes))
    sizes[size] = value // multiple
    return size * multiple


def _in_free_sizes(
    axes: Sequence[tuple[int, int]], widest: int, sizes: dict[Any, int]
) -> tuple[Shape, Shape]:
    """The shape and the strides. A thread has a run of neighbours, which it may load at once."""
    *outer, (width, step) = axes
    run = math.gcd(widest, width, *(stride for _, stride in outer if step == 1))
    shape = (*(_free(size, sizes) for size, _ in outer), _free(width, sizes, run))
    strides = [stride and _free(stride, sizes, run if step == 1 else 1) for _, stride in outer]
    return shape, (*strides, step if step < 2 else _free(step, sizes))


@functools.lru_cache(maxsize=256)
def _formula(dtype: torch.dtype, shape: Shape, strides: Shape, extent: Any) -> dict[str, Any]:
    memory = terms.Memory(dtype, extent)
    return formula_of(tensors.in_memory(memory, shape, strides)).table
