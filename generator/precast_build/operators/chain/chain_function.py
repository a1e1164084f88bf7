"""A whole chain as one primitive function over rows and columns.

Broadcasts, slices and cats only change where an input is loaded from. So every later stage reads
its own row and column, and a thread can keep its share of a row in registers.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from precast_build.operators.chain.chain import Axis, Chain, Shape, Value
from precast_build.operators.chain.primitives import count_reductions
from precast_build.operators.routines import stages
from precast_build.spec.chains import REDUCTIONS
from precast_build.spec.expression import Expression
from precast_build.targets.cuda.kernels import Call

LOAD = "load"  # names the stages that read an input


def whole_call(chain: Chain, vector: int) -> Call:
    """`vector` divides a last axis that is a run-time size."""
    return _Function(chain, vector).call()


@dataclass(frozen=True)
class _View:
    """Which column of a value is wanted for each of `width` columns."""

    width: Axis
    moves: tuple[tuple[int, int | None], ...] = ()  # add the first, then wrap at the second

    def moved(self, offset: int, period: int | None = None) -> _View:
        return _View(self.width, (*self.moves, (offset, period)))

    def column(self, column: Any) -> Any:
        for offset, period in self.moves:
            column = (column + offset) % period if period else column + offset
        return column


class _Function:
    def __init__(self, chain: Chain, vector: int) -> None:
        self._chain, self._vector = chain, vector
        self._sizes: dict[str, Any] = {}  # TVM's variables, by their postfix
        self._leading = chain.shapes[-1][:-1]
        self._rows = self._product(self._leading)
        self._inputs = [
            te.placeholder((self._product(shape[:-1]), self._width(shape[-1])), dtype, name)
            for name, shape, dtype in zip(
                chain.operands, chain.shapes, chain.input_dtypes, strict=False
            )
        ]
        self._stage = functools.cache(self._define)

    def call(self) -> Call:
        result = stages.cast(self._value(len(self._chain.shapes) - 1), self._chain.dtype)
        function = te.create_prim_func([*self._inputs, result, *self._sizes.values()])
        values = [*self._chain.operands, *self._sizes]
        return Call(function, dict(zip(function.params, values, strict=True)))

    def _size(self, size: Any) -> Any:
        if isinstance(size, int):
            return size
        return self._sizes.setdefault(str(size), tirx.Var(f"size{len(self._sizes)}", "int32"))

    def _product(self, axes: Shape) -> Any:
        symbols = [Expression(axis) for axis in axes if isinstance(axis, str)]
        return self._size(math.prod(symbols[1:], start=symbols[0]) if symbols else 1)

    def _width(self, axis: Axis) -> Any:
        if isinstance(axis, int):
            return axis
        vectors = self._size(Expression(axis) // self._vector)
        if count_reductions(self._chain):
            return vectors * self._vector
        # The maximum changes nothing, but shows TVM that it divides by a positive number.
        return tirx.max(vectors, 1) * self._vector

    def _value(self, number: int, view: _View | None = None) -> Any:
        width = self._chain.shapes[number][-1]
        return self._stage(number, view if view and width != 1 else _View(width))

    def _define(self, number: int, view: _View) -> Any:
        if number < len(self._inputs):
            return self._load(number, view)
        step = self._chain.steps[number - len(self._inputs)]
        if step.operation == "slice":
            (start, _) = (bound for bound in step.arguments if isinstance(bound, int))
            return self._value(step.values[0], view.moved(start))
        if step.operation == "cat":
            return self._cat(*step.values, view=view)
        if step.operation in REDUCTIONS:
            x = self._value(step.values[0])
            reduced = stages.reduce(step.operation, x)
            return stages.divide(reduced, x.shape[-1]) if step.operation == "mean" else reduced
        arguments = (
            self._value(a.number, view) if isinstance(a, Value) else a for a in step.arguments
        )
        return stages.elementwise(step.operation, *arguments)

    def _cat(self, *numbers: int, view: _View) -> Any:
        """Loads both sides, wrapped into range, which is faster than a branch around each."""
        seam, rest = (int(self._chain.shapes[number][-1]) for number in numbers)
        left = self._value(numbers[0], view.moved(0, seam))
        right = self._value(numbers[1], view.moved(-seam % rest, rest))
        return te.compute(
            (self._rows, view.width),
            lambda *index: tirx.Select(
                view.column(index[-1]) < seam, stages.read(left, index), stages.read(right, index)
            ),
            name="cat",
        )

    def _load(self, number: int, view: _View) -> Any:
        x, shape = self._inputs[number], self._chain.shapes[number]
        return te.compute(
            (self._rows, self._width(view.width)),
            lambda row, column: x[self._row(shape[:-1], row), view.column(column)],
            name=LOAD,
        )

    def _row(self, axes: Shape, row: Any) -> Any:
        """An input's row for a row of the result. Only a broadcast costs a division."""
        kept = [
            (axis, own != 1) for axis, own in zip(self._leading, axes, strict=True) if axis != 1
        ]
        index, end = 0, 0
        for is_kept, group in itertools.groupby(kept, lambda pair: pair[1]):
            start, run = end, tuple(axis for axis, _ in group)
            end += len(run)
            if not is_kept:
                continue
            part = row
            if inner := tuple(axis for axis, _ in kept[end:]):
                part = stages.call("quotient", part, self._product(inner), dtype="int32")
            if start:
                part = stages.call("remainder", part, self._product(run), dtype="int32")
            index = index * self._product(run) + part
        return index
