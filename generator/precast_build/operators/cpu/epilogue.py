"""The end of a product's task: `function(sums + bias + residual) * gate`, rounded into y."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from precast_build.operators.cpu import signatures
from precast_build.operators.cpu.operands import operands_of
from precast_build.spec.cpu import PANEL_ROWS
from precast_build.spec.epilogues import FUNCTION_CODES, FUNCTIONS
from precast_build.targets.cpu import floats, ir
from precast_build.targets.cpu.arrays import FLOATS, Row, new_row
from precast_build.targets.cpu.ir import Kernel, Value


class Rows(NamedTuple):
    """The part of y that a task has."""

    matrix: Value
    panel: Value
    first: Value
    tokens: Value


def write(kernel: Kernel, results: Row, rows: Rows) -> None:
    """`results` has a panel's sums for each token."""
    named, lanes = operands_of(kernel, signatures.matmul("", "")), kernel.lanes
    bias, operand, y = (named(name, *FLOATS) for name in ("bias", "operand", "y"))
    column = rows.panel * PANEL_ROWS
    count = ir.variable(ir.minimum(kernel.integer("n") - column, PANEL_ROWS))
    function, is_gate = kernel.integer("function"), kernel.integer("is_gate") != 0
    factor = ir.broadcast(named("global_scale").real(rows.matrix), lanes)
    biases, operands = new_row(kernel, PANEL_ROWS), new_row(kernel, PANEL_ROWS)
    for row in (biases, operands):
        row.clear(0, PANEL_ROWS, lanes)
    with ir.when(bias.is_given):
        bias.read([rows.matrix, column], count, biases)

    def combine_with_operand(combine: Callable[[Value, Value], Value]) -> None:
        with ir.loop(0, rows.tokens) as token:
            operand.read([rows.first + token, column], count, operands)
            sums = results + token * PANEL_ROWS
            for index in range(0, PANEL_ROWS, lanes):
                sums.store(index, combine(sums.load(index, lanes), operands.load(index, lanes)))

    with ir.when(y.has_type("int32")), ir.loop(0, rows.tokens) as token, ir.loop(0, count) as index:
        place = y.at(rows.first + token, column + index, dtype="int32")
        place.store(results.load(token * PANEL_ROWS + index))
    with ir.when(ir.negation(y.has_type("int32"))):
        with ir.loop(0, rows.tokens * PANEL_ROWS, lanes) as index:
            addend = biases.load(index & (PANEL_ROWS - 1), lanes)
            results.store(index, ir.fma(results.load(index, lanes), factor, addend))
        with ir.when(ir.all_of(operand.is_given, ir.negation(is_gate))):
            combine_with_operand(operator.add)
        for name in ir.cases(function, {name: FUNCTION_CODES[name] for name in FUNCTIONS}):
            with ir.loop(0, rows.tokens * PANEL_ROWS, lanes) as index:
                results.store(index, floats.activated(name, results.load(index, lanes)))
        with ir.when(is_gate):
            combine_with_operand(operator.mul)
        with ir.loop(0, rows.tokens) as token:
            y.write([rows.first + token, column], count, results + token * PANEL_ROWS)
