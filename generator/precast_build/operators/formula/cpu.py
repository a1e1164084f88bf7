"""Writes a formula as a kernel for the CPU. A task has some rows, and a vector's lanes are columns.

Integers and indices are int64, and a bool is an int32 that is 0 or 1.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from precast_build.operators.formula.formula import (
    BOOL,
    FLOAT,
    INDEX,
    INTEGER,
    LIBRARY,
    REDUCTIONS,
    Formula,
    Step,
    divides,
    value_of,
)
from precast_build.operators.formula.walk import Walk, start_of
from precast_build.spec.dtypes import OPERAND_BYTES
from precast_build.spec.epilogues import FUNCTIONS
from precast_build.spec.expression import Expression, ceil_div, combine
from precast_build.targets.cpu import floats, ir
from precast_build.targets.cpu.arrays import load_floats
from precast_build.targets.cpu.ir import Kernel, Pointer, Value

_ELEMENTS = {FLOAT: "float32", INTEGER: "int64", INDEX: "int64", BOOL: "int32"}
_INTRINSICS = {"abs": "fabs", "nearest": "roundeven"}
_INTRINSICS |= {name: name for name in ("sqrt", "floor", "ceil", "trunc")}
_TASK_ELEMENTS = 2**14  # that are worth handing to another thread
_MOST_UNROLLED = 3  # turns of a window
_SUMMED_AT_ONCE = 2**10  # columns, so that a long row's sum keeps its digits
# The float32 values that an int64 holds. LLVM leaves a conversion undefined beyond them.
_LEAST_WHOLE, _LARGEST_WHOLE = -(2.0**63), 2.0**63 - 2.0**39


def write(kernel: Kernel, formula: Formula) -> list[Any]:
    return _Writer(kernel, formula).write()


def _flag(condition: Value) -> Value:
    one = ir.constant(1, "int32", ir.lanes_of(condition))
    return ir.select(condition, one, 0)


def _is_set(flag: Value) -> Value:
    return flag != ir.constant(0, "int32", ir.lanes_of(flag))


def _extreme(is_better: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """NaN wins."""

    def choose(left: Value, right: Value) -> Value:
        better = ir.select(is_better(left, right), left, right)
        if not ir.type_of(left).startswith("float"):
            return better
        return ir.select(floats.is_nan(left), left, better)

    return choose


def _quotient(dividend: Value, divisor: Value) -> Value:
    """A processor traps on the divisor 0, and may on -1."""
    safe = ir.variable(ir.select(ir.maximum(divisor, -divisor) > 1, divisor, 1))
    return ir.select(divisor == -1, -dividend, ir.quotient(dividend, safe))


_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "quotient": _quotient,
    "equal": lambda left, right: _flag(left.equal(right)),
    "less": lambda left, right: _flag(left < right),
    "at_most": lambda left, right: _flag(left <= right),
    "where": lambda flag, then, otherwise: ir.select(_is_set(flag), then, otherwise),
    "rsqrt": lambda value: 1.0 / ir.llvm(ir.type_of(value), "sqrt", value),
    "exp": floats.exp,
    "tanh": floats.tanh,
}


def _by_lane(function: Callable[..., Value], *values: Value) -> Value:
    lanes = ir.lanes_of(values[0])
    if lanes == 1:
        return function(*values)
    results = [function(*(ir.shuffle([v], [lane]) for v in values)) for lane in range(lanes)]
    return ir.shuffle(results, range(lanes))


def _converted(type: str, value: Value) -> Value:
    is_float = ir.type_of(value).startswith("float")
    if type == BOOL:
        zero = ir.constant(0, ir.type_of(value).partition("x")[0], ir.lanes_of(value))
        return _flag(value.equal(zero)) ^ 1
    if is_float and type != FLOAT:  # NaN becomes the least, as in torch, and so is no valid index.
        value = ir.select(value > _LEAST_WHOLE, floats.at_most(value, _LARGEST_WHOLE), _LEAST_WHOLE)
    return ir.cast(_ELEMENTS[type], value)


def _load(pointer: Pointer, dtype: str, lanes: int) -> Value:
    if "float" in dtype:
        return load_floats(pointer, dtype, lanes)
    if dtype == "bool":
        return _converted(BOOL, pointer.load("uint8", lanes))
    return ir.cast("int64", pointer.load(dtype, lanes))


def _as_stored(dtype: str, value: Value) -> Value:
    if "float" in dtype:
        return floats.narrowed(dtype, value)
    return ir.cast("uint8" if dtype == "bool" else dtype, value)


class _Writer(Walk):
    """A value that does not vary along the row has one lane."""

    def __init__(self, kernel: Kernel, formula: Formula) -> None:
        super().__init__(formula)
        self._kernel, self._lanes = kernel, 1
        self._inputs = [kernel.pointer(f"input{n}") for n in range(len(formula.inputs))]
        sizes = [*formula.axes, *formula.windows]
        for step in formula.steps:
            if step.operation == "index":
                sizes += [step.word, *(factor for _, factor in step.terms)]
        self._sizes = {size: self._size(size) for size in dict.fromkeys(sizes)}

    def _size(self, size: Any) -> Value:
        known = value_of(str(size))
        return self._kernel.integer(size) if known is None else ir.i64(known)

    def write(self) -> list[Any]:
        formula, kernel = self.formula, self._kernel
        width, y = self._sizes[formula.width], kernel.pointer("y")
        task_rows = combine("max", _TASK_ELEMENTS // Expression(formula.width), 1)
        each, rows = self._size(task_rows), self._size(formula.rows)
        self._start, self._stop, strips = ir.i64(0), width, 1
        if not formula.reduces_rows and (value_of(formula.width) or math.inf) > _TASK_ELEMENTS:
            self._start = ir.variable(kernel.task[1] * _TASK_ELEMENTS)
            self._stop = ir.variable(ir.minimum(self._start + _TASK_ELEMENTS, width))
            strips = ceil_div(Expression(formula.width), _TASK_ELEMENTS)
        last, size = len(formula.steps) - 1, OPERAND_BYTES[formula.dtype]
        with ir.loop(kernel.task[0] * each, ir.minimum((kernel.task[0] + 1) * each, rows)) as row:
            self._name_axes(row)
            self.compute_what_rows_share()
            if formula.drops_columns:
                (y + row * size).store(_as_stored(formula.dtype, self.value(last)))
            else:
                for column in self._pass(self._start, self._stop):
                    result = _as_stored(formula.dtype, self._wide(last))
                    (y + (row * width + column) * size).store(result)
        return [ceil_div(formula.rows, task_rows), strips]

    def _name_axes(self, row: Value) -> None:
        for axis in reversed(range(len(self.formula.axes) - 1)):
            extent = self._sizes[self.formula.axes[axis]]
            self.name(f"i{axis}", ir.variable(ir.remainder(row, extent) if axis else row))
            row = ir.variable(ir.quotient(row, extent))

    def _pass(self, start: Value, stop: Value) -> Iterator[Value]:
        """Covers the columns with whole vectors, and then one by one."""
        lanes, width = self._kernel.lanes, self.formula.width
        if (known := value_of(width)) is not None and known % lanes:
            lanes = min(lanes, max(known & -known, 1 << (known // 4).bit_length()))
        middle = ir.variable(stop & -lanes)
        parts = [(start, middle, lanes), (middle, stop, 1)]
        for first, end, self._lanes in parts[: 1 if divides(lanes, width) else 2]:
            with ir.loop(first, end, self._lanes) as column:
                for _ in self.inside(self.formula.column, column):
                    yield column
        self._lanes = 1

    def _wide(self, name: str | int) -> Value:
        """The value with a lane for each column in hand."""
        value = self.value(name)
        if ir.lanes_of(value) == self._lanes:
            return value
        value = ir.broadcast(value, self._lanes)
        if name == self.formula.column:
            return value + ir.cast("int64", ir.lane_numbers(self._lanes))
        return value

    def compute(self, number: int, step: Step) -> Value:
        read = self._wide if self.formula.varies(number) else self.value
        if step.operation == "number":
            value = float(step.word) if step.type == FLOAT else int(step.word)
            return ir.constant(value, _ELEMENTS[step.type])
        if step.operation == "index":
            return self._index(step, read)
        if step.operation == "load":
            return ir.variable(self._load(step))
        return ir.variable(self._apply(step, *map(read, step.arguments)))

    def _index(self, step: Step, read: Callable[[str], Value]) -> Value:
        total = self._sizes[step.word]
        for name, factor in step.terms:
            total = total + read(name) * self._sizes[factor]
        return ir.variable(total)

    def _load(self, step: Step) -> Value:
        (index,), dtype = step.arguments, self.formula.inputs[int(step.word)].dtype
        start, size = self._inputs[int(step.word)], OPERAND_BYTES[dtype]
        if self.formula.is_consecutive(index):
            first = self._index(self.formula.steps[index], self.value)
            return _load(start + first * size, dtype, self._lanes)
        return _by_lane(lambda place: _load(start + place * size, dtype, 1), self.value(index))

    def _apply(self, step: Step, *values: Value) -> Value:
        operation, first = step.operation, values[0]
        if operation == "to":
            return _converted(step.type, first)
        if operation == "round":
            stored = _as_stored(step.word, first)
            is_float = step.type == FLOAT
            return floats.widened(step.word, stored) if is_float else ir.cast("int64", stored)
        if operation in FUNCTIONS:
            return floats.activated(operation, first)
        if operation in _INTRINSICS:
            return ir.llvm(ir.type_of(first), _INTRINSICS[operation], first)
        if operation in LIBRARY:
            return _by_lane(lambda *lane: ir.call("float32", f"{operation}f", *lane), *values)
        return _OPERATIONS[operation](*values)

    def reduce(self, number: int, step: Step) -> Value:
        join, (term,) = _OPERATIONS[REDUCTIONS[step.operation]], step.arguments
        if self.formula.is_row_reduction(step):
            return self._reduce_row(step, join)
        varies = self.formula.varies(number)
        total = self._new_total(step, self._lanes if varies else 1)
        for turn in self._turns(self.formula.window(step.word)):
            for _ in self.inside(step.word, turn):
                ir.assign(total, join(total, self._wide(term) if varies else self.value(term)))
        return total

    def _new_total(self, step: Step, lanes: int) -> Value:
        return ir.variable(ir.constant(start_of(step), _ELEMENTS[step.type], lanes))

    def _turns(self, extent: str) -> Iterator[Value]:
        known = value_of(extent)
        if known is not None and known <= _MOST_UNROLLED:
            yield from map(ir.i64, range(known))
        else:
            with ir.loop(0, self._sizes[extent]) as turn:
                yield turn

    def _reduce_row(self, step: Step, join: Callable[[Value, Value], Value]) -> Value:
        total = self._new_total(step, 1)
        with ir.loop(0, self._stop, _SUMMED_AT_ONCE) as start:
            counts = (2**power for power in range(self._kernel.lanes.bit_length()))
            parts = {lanes: self._new_total(step, lanes) for lanes in counts}
            used = []
            for _ in self._pass(start, ir.minimum(start + _SUMMED_AT_ONCE, self._stop)):
                used.append(part := parts[self._lanes])
                ir.assign(part, join(part, self._wide(step.arguments[0])))
            for part in used:
                while (lanes := ir.lanes_of(part)) > 1:
                    halves = (range(lanes // 2), range(lanes // 2, lanes))
                    part = ir.variable(join(*(ir.variable(ir.shuffle([part], h)) for h in halves)))
                ir.assign(total, join(total, part))
        return total
