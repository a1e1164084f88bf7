"""The end of a product's task: `function(sums + bias + residual) * gate`, rounded into y."""

from __future__ import annotations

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

    def finish(sums: Row, index: Value) -> None:
        z = ir.variable(ir.fma(sums.load(index, lanes), factor, biases.load(index, lanes)))
        with ir.when(ir.negation(is_gate)):
            ir.assign(z, z + operands.load(index, lanes))
        for name in ir.cases(function, {name: FUNCTION_CODES[name] for name in FUNCTIONS}):
            ir.assign(z, floats.activated(name, z))
        with ir.when(is_gate):
            ir.assign(z, z * operands.load(index, lanes))
        sums.store(index, z)

    with ir.loop(0, rows.tokens) as token:
        sums, row = results + token * PANEL_ROWS, rows.first + token
        with ir.when(y.has_type("int32")), ir.loop(0, count) as index:
            y.at(row, column + index, dtype="int32").store(sums.load(index))
        with ir.when(ir.negation(y.has_type("int32"))):
            with ir.when(operand.is_given):
                operand.read([row, column], count, operands)
            with ir.loop(0, count, lanes) as index:
                finish(sums, index)
            y.write([row, column], count, sums)
