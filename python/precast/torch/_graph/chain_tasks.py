"""Works out a chain's identity and case from the sizes and strides of its inputs, and runs it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from precast.torch._graph.layouts import Order, dense
from precast.torch._graph.operators import REDUCTIONS
from precast.torch._graph.tasks import Kernel, Match, Problem, Task, Unfit, call_for, check_counts
from precast.torch._graph.values import Values, example, is_tensor, resolve, shape_of, type_name

_SYMBOLS = "abcde"
_CHANGE_WIDTH = ("slice", "cat")
_NEED_ROWS = (*REDUCTIONS, *_CHANGE_WIDTH, "softmax", "layer_norm")

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Step:
    operation: str
    arguments: tuple[Any, ...]  # steps, the nodes of inputs, and numbers or their nodes


@dataclass(frozen=True)
class Chain(Match):
    result: Step | Node
    kernels: int  # that PyTorch would run

    def task(self, values: Values) -> Task:
        program = _Program(self.result, values)
        tensors = [values[node] for node in program.inputs]
        rank = max(1, *(tensor.ndim for tensor in tensors))
        sizes = [(1,) * (rank - tensor.ndim) + tuple(tensor.shape) for tensor in tensors]
        strides = [(0,) * (rank - tensor.ndim) + tensor.stride() for tensor in tensors]
        shape = (*map(_broadcast, zip(*(size[:-1] for size in sizes), strict=True)), program.width)
        check_counts(shape, *sizes)
        free_axes = rank - program.has_rows  # those that may be moved, merged or dropped
        sizes = _without_repeats(sizes, strides, free_axes)
        order = _memory_order(sizes, strides, free_axes)
        views = [
            (tuple(size[axis] for axis in order), tuple(stride[axis] for axis in order))
            for size, stride in zip(sizes, strides, strict=True)
        ]
        if sum(not _is_contiguous(*view) for view in views) >= self.kernels:
            raise Unfit("copying its inputs into one order would take more kernels than it saves")
        groups = _merge_axes(order[:free_axes], sizes)
        if program.has_rows:
            groups.append([rank - 1])
        problem = self._problem(program, tensors, sizes, groups or [[rank - 1]])
        result = example(self.nodes[-1])
        operands = tuple(zip(program.inputs, views, strict=True))
        if not result.ndim:
            shape, order = (), ()
        return _ChainTask(problem, shape, order, result.dtype, operands)

    def _problem(
        self, program: _Program, tensors: list[Tensor], sizes: list[Shape], groups: list[list[int]]
    ) -> Problem:
        if len(groups) > len(_SYMBOLS):
            raise Unfit(f"it broadcasts over more than {len(_SYMBOLS)} axes")
        merged = [[math.prod(size[axis] for axis in group) for group in groups] for size in sizes]
        last = _SYMBOLS[len(groups) - 1]
        case = dict(zip(_SYMBOLS, map(max, zip(*merged, strict=True)), strict=False))
        # A lone axis keeps its symbol even at size 1, since a case needs one.
        words = [
            [name if size == case[name] else "1" for name, size in zip(case, row, strict=True)]
            for row in merged
        ]
        if program.changes_width:
            del case[last]
            words = [[*row[:-1], str(size[-1])] for row, size in zip(words, merged, strict=True)]
        elif any(row[-1] not in (1, case[last]) for row in merged):
            raise Unfit("its inputs have rows of several lengths")
        identity = {
            "kind": "chain",
            "dtype": type_name(example(self.nodes[-1]).dtype),
            "inputs": [
                f"{type_name(tensor.dtype)}[{','.join(row)}]"
                for tensor, row in zip(tensors, words, strict=True)
            ],
            "steps": program.steps,
        }
        is_flat = len(groups) == 1 and not program.has_rows  # its one size is every model's own
        is_dynamic = last in case and (is_flat or self._varies(program, groups[-1], len(sizes[0])))
        return Problem(identity, case, (last,) * is_dynamic)

    def _varies(self, program: _Program, axes: list[int], rank: int) -> bool:
        shapes = ((1,) * (rank - example(node).ndim) + shape_of(node) for node in program.inputs)
        return any(not isinstance(shape[axis], int) for shape in shapes for axis in axes)


@dataclass(frozen=True)
class _ChainTask(Task):
    operands: tuple[tuple[Node, tuple[Shape, Shape]], ...]  # with sizes and strides, in order

    def bind(self, values: Values) -> Kernel:
        device = values[self.operands[0][0]].device
        call, allocate = call_for(self.problem, device), self.allocator(device)
        order = None if self.order == tuple(sorted(self.order)) else self.order
        operands = [
            (f"input{index}", node, None if _is_same(values[node], *view) else view)
            for index, (node, view) in enumerate(self.operands)
        ]

        def run(values: Values) -> Tensor:
            tensors = {}
            for name, node, view in operands:
                tensor = values[node] if view is None else values[node].as_strided(*view)
                tensors[name] = dense(tensor, tensor.dtype)
            y = allocate()
            call(y if order is None else y.permute(order), **tensors)
            return y

        return Kernel(run, call.variant, call.source, call.origin, call.pack)


class _Program:
    """The text of the steps that lead to a result, with numbers in place of their nodes."""

    def __init__(self, result: Step | Node, values: Values) -> None:
        self._values = values
        self.inputs: list[Node] = []
        self._steps: list[Step] = []
        self._widths: dict[Any, int] = {}
        self._simplified: dict[Step, Any] = {}
        last = self._visit(result)
        if isinstance(last, Node):
            self._steps.append(Step("copy", (last,)))
        self.width = self._widths[last]
        names = {item: f"v{index}" for index, item in enumerate((*self.inputs, *self._steps))}
        self.steps = [
            " ".join((step.operation, *(names.get(item) or repr(item) for item in step.arguments)))
            for step in self._steps
        ]
        self.has_rows = any(step.operation in _NEED_ROWS for step in self._steps)
        self.changes_width = any(step.operation in _CHANGE_WIDTH for step in self._steps)

    def _visit(self, item: Any) -> Any:
        if isinstance(item, Step):
            if item not in self._simplified:
                self._simplified[item] = self._add(
                    item.operation, *map(self._visit, item.arguments)
                )
            return self._simplified[item]
        if not is_tensor(item):
            return resolve(item, self._values)
        if item not in self._widths:
            self.inputs.append(item)
            self._widths[item] = math.prod(self._values[item].shape[-1:])
        return item

    def _add(self, operation: str, *arguments: Any) -> Any:
        widths = [self._widths[item] for item in arguments if isinstance(item, Step | Node)]
        if operation == "slice":
            start, stop, _ = slice(*arguments[1:]).indices(widths[0])
            arguments, width = (arguments[0], start, stop), max(stop - start, 0)
        else:
            arguments = tuple(a if isinstance(a, Step | Node) else _literal(a) for a in arguments)
            width = sum(widths) if operation == "cat" else _broadcast(widths)
        if operation == "mul" and arguments[1] == 1.0:
            return arguments[0]
        check_counts((width,))
        self._steps.append(step := Step(operation, arguments))
        self._widths[step] = 1 if operation in REDUCTIONS else width
        return step


def _literal(number: float) -> float:
    if math.isnan(number):
        raise Unfit("one of its numbers is NaN")
    if torch.finfo(torch.float32).max < abs(number) < math.inf:
        raise Unfit("one of its numbers is too large for float32")
    return float(number)


def _broadcast(sizes: Sequence[int]) -> int:
    return next((size for size in sizes if size != 1), 1)


def _without_repeats(sizes: list[Shape], strides: list[Shape], axes: int) -> list[Shape]:
    """An expanded axis is broadcast instead of copied, if another input has it in full."""
    pairs = list(zip(sizes, strides, strict=True))
    stored = {a for size, stride in pairs for a in range(axes) if size[a] > 1 and stride[a]}
    return [
        tuple(1 if axis in stored and not stride[axis] else n for axis, n in enumerate(size))
        for size, stride in pairs
    ]


def _memory_order(sizes: list[Shape], strides: list[Shape], axes: int) -> Order:
    """The largest input's. Axes that it lacks keep their places."""
    size, stride = max(zip(sizes, strides, strict=True), key=lambda pair: math.prod(pair[0][:axes]))
    own = [axis for axis in range(axes) if size[axis] > 1 and stride[axis]]
    moved = dict(zip(own, sorted(own, key=lambda axis: -stride[axis]), strict=True))
    return tuple(moved.get(axis, axis) for axis in range(len(size)))


def _merge_axes(order: Order, sizes: list[Shape]) -> list[list[int]]:
    def pattern(axis: int) -> list[bool]:
        return [size[axis] > 1 for size in sizes]

    kept = (axis for axis in order if any(pattern(axis)))
    return [list(group) for _, group in itertools.groupby(kept, pattern)]


def _is_contiguous(size: Shape, stride: Shape) -> bool:
    return bool(torch.empty_strided(size, stride, device="meta").is_contiguous())


def _is_same(tensor: Tensor, size: Shape, stride: Shape) -> bool:
    """Whether the view has the tensor's elements in the tensor's own order."""
    return bool(
        tensor.is_contiguous()
        and tensor.numel() == math.prod(size)
        and _is_contiguous(size, stride)
    )
