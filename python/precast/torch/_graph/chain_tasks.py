"""Works out a chain's identity and case from the sizes and strides of its inputs, and runs it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from precast._operators.routines.precision import Precision
from precast._spec.catalog_text import Problem
from precast._spec.chains import ROUNDINGS, usual_spelling
from precast.torch._graph.copies import Copies
from precast.torch._graph.layouts import Order, dense
from precast.torch._graph.operators import REDUCTIONS
from precast.torch._graph.serving import call_for, is_served, kernel_of
from precast.torch._graph.tasks import Context, Kernel, Match, Task, Unfit, check_counts
from precast.torch._graph.values import Values, example, is_tensor, resolve, shape_of, type_name

_SYMBOLS = "abcde"
_CHANGE_WIDTH = ("slice", "cat")
_NEED_ROWS = (*REDUCTIONS, *_CHANGE_WIDTH, "softmax", "layer_norm")
_MULTIPLIES_AFTERWARDS = (
    "PyTorch does the last multiplication, since the installed routine would not round before it: "
    "for one kernel, build the catalog that has everything=True"
)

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
        program = _Program(self.result, values, example(self.nodes[-1]).dtype)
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
        inputs, steps, numbers = usual_spelling(problem.identity["inputs"], program.steps)
        problem = replace(problem, identity=problem.identity | {"inputs": inputs, "steps": steps})
        operands = tuple((program.inputs[number], views[number]) for number in numbers)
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

    def bind(self, values: Values, context: Context) -> Kernel:
        device = values[self.operands[0][0]].device
        call, factor = self._call(device, context.precision)
        allocate = self.allocator(device)
        order = None if self.order == tuple(sorted(self.order)) else self.order
        operands = [
            (f"input{index}", node, None if _is_same(values[node], *view) else view)
            for index, (node, view) in enumerate(self.operands)
        ]

        def run(values: Values, copies: Copies) -> Tensor:
            tensors = {}
            for name, node, view in operands:
                tensor = values[node] if view is None else values[node].as_strided(*view)
                tensors[name] = dense(tensor, tensor.dtype)
            y = allocate()
            target = y if order is None else y.permute(order)
            if factor is None:
                call(target, **tensors)
            else:
                name, (_, (shape, _)) = f"input{factor}", self.operands[factor]
                call(target, **tensors | {name: torch.ones_like(tensors[name])})
                torch.atleast_1d(target).mul_(tensors[name].view(shape))
            return y

        return kernel_of(run, call, "" if factor is None else _MULTIPLIES_AFTERWARDS)

    def _call(self, device: torch.device, precision: Precision) -> tuple[Any, int | None]:
        """Also gives the number of an input that must be applied after the call, if any."""
        unrounded, factor = _without_last_rounding(self.problem)
        if (
            unrounded is not None
            and not is_served(self.problem, device, precision)
            and is_served(unrounded, device, precision)
        ):
            return call_for(unrounded, device, precision), factor
        return call_for(self.problem, device, precision), None


def _without_last_rounding(problem: Problem) -> tuple[Problem | None, int | None]:
    """For a chain ending in `round(h) * factor`: the chain `h * factor`, and the factor's number.

    With a factor of 1, that chain's result is `round(h)`. So a pack's plain RMSNorm serves a
    model that casts before it applies its weight, and the cast still rounds.
    """
    dtype, inputs, steps = (problem.identity[key] for key in ("dtype", "inputs", "steps"))
    if len(steps) < 3:
        return None, None
    *earlier, (rounding, unrounded, *_), (operation, *operands) = map(str.split, steps)
    rounded = f"v{len(inputs) + len(steps) - 2}"
    if rounding != ROUNDINGS.get(dtype) or operation != "mul" or rounded not in operands:
        return None, None
    name = operands[1 - operands.index(rounded)]
    factor = int(name[1:]) if name.startswith("v") else len(inputs)
    if factor >= len(inputs) or not inputs[factor].startswith(dtype):
        return None, None
    if any(name in step for step in earlier):
        return None, None
    identity = problem.identity | {"steps": [*steps[:-2], f"mul {unrounded} {name}"]}
    return replace(problem, identity=identity), factor


class _Program:
    """The text of the steps that lead to a result, with numbers in place of their nodes."""

    def __init__(self, result: Step | Node, values: Values, dtype: torch.dtype) -> None:
        self._values = values
        self.inputs: list[Node] = []
        self._steps: list[Step] = []
        self._widths: dict[Any, int] = {}
        self._simplified: dict[Step, Any] = {}
        last = self._visit(result)
        if isinstance(last, Step) and last.operation == ROUNDINGS.get(type_name(dtype)):
            last = self._steps.pop().arguments[0]  # storing the result rounds it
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
        if operation in ROUNDINGS.values() and self._is_rounded(arguments[0], operation):
            return arguments[0]
        check_counts((width,))
        self._steps.append(step := Step(operation, arguments))
        self._widths[step] = 1 if operation in REDUCTIONS else width
        return step

    def _is_rounded(self, item: Step | Node, rounding: str) -> bool:
        if isinstance(item, Step):
            return item.operation == rounding
        return ROUNDINGS.get(type_name(example(item).dtype)) == rounding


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
