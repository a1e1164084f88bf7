"""The kernels around a layer of experts' products. A *pair* is a token and one of its slots."""

from __future__ import annotations

import math
from typing import Any

from precast_build.operators.cpu import signatures
from precast_build.operators.cpu.operands import operands_of
from precast_build.spec.cpu import ACTIVATE_CODES, BLOCK_TOKENS
from precast_build.spec.dtypes import HALF_TYPES
from precast_build.spec.expression import Expression, round_up
from precast_build.targets.cpu import floats, ir
from precast_build.targets.cpu.arrays import FLOATS, INDICES, new_row
from precast_build.targets.cpu.ir import Kernel, Value

_COUNT_BYTES = 8


def sort(kernel: Kernel) -> list[Any]:
    """Lists the pairs by expert, and cuts each expert's into blocks. What is left over is idle."""
    operand = operands_of(kernel, signatures.SORT)
    ids, expert_map = operand("ids", *INDICES), operand("expert_map")
    rows, pairs, blocks = operand("rows"), operand("pairs"), operand("blocks")
    tokens, top_k, experts = map(kernel.integer, ("tokens", "top_k", "experts"))
    counts = kernel.shared(Expression("experts") * _COUNT_BYTES)

    def count_of(expert: Value) -> Any:
        return counts + expert * _COUNT_BYTES

    with ir.loop(0, experts) as expert:
        count_of(expert).store(ir.i64(0))
    with ir.loop(0, tokens) as token, ir.loop(0, top_k) as slot:
        expert = ids.integer(token, slot)
        with ir.when(expert_map.is_given):
            number = ir.variable(expert)
            ir.assign(expert, -1)
            with ir.when(ir.is_index(number, kernel.integer("routed"))):
                ir.assign(expert, expert_map.integer(number))
        rows.set_integer(token, slot, value=ir.select(ir.is_index(expert, experts), expert, -1))
        pairs.set_integer(token * top_k + slot, 1, value=-1)
        with ir.when(ir.is_index(expert, experts)):
            count_of(expert).store(count_of(expert).load("int64") + 1)

    def add_block(*facts: Value) -> None:
        for place, fact in enumerate(facts):
            blocks.set_integer(block, place, value=fact)
        ir.assign(block, block + 1)

    block, start = ir.variable(0), ir.variable(0)
    with ir.loop(0, experts) as expert:
        end = ir.variable(start + count_of(expert).load("int64"))
        count_of(expert).store(start)  # From here on, it is the row of the expert's next pair.
        with ir.loop(start, end, BLOCK_TOKENS) as first:
            add_block(expert, first, ir.minimum(end - first, BLOCK_TOKENS))
        ir.assign(start, end)
    with ir.repeat_while(block < kernel.integer("block_count")):
        add_block(0, 0, 0)

    with ir.loop(0, tokens) as token, ir.loop(0, top_k) as slot:
        expert = rows.integer(token, slot)
        with ir.when(expert >= 0):
            row = ir.variable(count_of(expert).load("int64"))
            count_of(expert).store(row + 1)
            rows.set_integer(token, slot, value=row)
            source = ir.quotient(token * top_k + slot, kernel.integer("slots_per_row"))
            pairs.set_integer(row, 0, value=source)
            pairs.set_integer(row, 1, value=expert)
    return [1]


def activate(kernel: Kernel) -> list[Any]:
    operand, lanes, row = operands_of(kernel, signatures.ACTIVATE), kernel.lanes, kernel.task[0]
    gate, up, y = (operand(name, *FLOATS) for name in ("gate", "up", "y"))
    n = kernel.integer("n")
    limit, slope, offset = map(kernel.real, ("limit", "slope", "offset"))
    gates, ups = (new_row(kernel, round_up(Expression("n"), lanes)) for _ in range(2))
    gate.read([row], n, gates)
    with ir.when(up.is_given):
        up.read([row], n, ups)
    function = kernel.integer("function")
    with ir.loop(0, n, lanes) as index:
        values = ir.variable(gates.load(index, lanes))
        for name in ir.cases(function, ACTIVATE_CODES):
            ir.assign(values, _of_gate(name, values, limit, slope))
        with ir.when(up.is_given):
            limits, given = ir.broadcast(limit, lanes), ups.load(index, lanes)
            factors = ir.variable(floats.within(given, -limits, limits))
            with ir.when(ir.all_of(function == ACTIVATE_CODES["situ"], limit < math.inf)):
                ir.assign(factors, floats.softly_within(given, limit))
            ir.assign(values, values * (factors + ir.broadcast(offset, lanes)))
        gates.store(index, values)
    y.write([row], n, gates)
    return ["rows"]


def _of_gate(function: str, gate: Value, limit: Value, slope: Value) -> Value:
    """docs/experts.md has the formulas."""
    limits, slopes = (ir.broadcast(value, ir.lanes_of(gate)) for value in (limit, slope))
    if function == "situ":
        return floats.softly_within(gate, slope) * floats.sigmoid(gate)
    if function == "swiglustep":
        return floats.at_most(ir.variable(gate * floats.sigmoid(slopes * gate)), limits)
    gate = ir.variable(floats.at_most(gate, limits))
    if function == "silu":
        return gate * floats.sigmoid(slopes * gate)
    if function == "relu2":
        return floats.activated("relu", gate) * floats.activated("relu", gate)
    return floats.activated(function, gate)


def combine(kernel: Kernel) -> list[Any]:
    """Adds a token's results in the order of its slots."""
    operand, token = operands_of(kernel, signatures.COMBINE), kernel.task[0]
    results, y = operand("results", *HALF_TYPES), operand("y", *HALF_TYPES)
    rows, weights, n = operand("rows"), operand("weights", *FLOATS), kernel.integer("n")
    sums, terms = (new_row(kernel, Expression("n")) for _ in range(2))
    sums.clear(0, n, kernel.lanes)
    with ir.loop(0, kernel.integer("top_k")) as slot:
        row = rows.integer(token, slot)
        with ir.when(row >= 0):
            weight = weights.real(token, slot, otherwise=1)
            results.read([row], n, terms)
            for index, lanes in ir.pieces(n, kernel.lanes):
                term, old = terms.load(index, lanes), sums.load(index, lanes)
                sums.store(index, ir.fma(term, ir.broadcast(weight, lanes), old))
    y.write([token], n, sums)
    return ["tokens"]
