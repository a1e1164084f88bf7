"""A user's function on the CPU: a launch for each nest, whose outer loops are cut into tasks.

The inner loops stay as they are, for LLVM to vectorise.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import tirx

from precast_build.core.errors import BuildError
from precast_build.core.lowering import HostReader
from precast_build.core.program import Module
from precast_build.operators.custom.tvm import mistakes, trees, user_code
from precast_build.operators.custom.tvm.definition import Definition
from precast_build.operators.custom.tvm.dependences import is_parallel
from precast_build.operators.custom.tvm.function import define
from precast_build.operators.custom.tvm.program import TASK_TURNS
from precast_build.spec.expression import Expression, ceil_div, combine, round_up
from precast_build.spec.signature import LARGEST_INT32
from precast_build.targets.cpu import functions
from precast_build.targets.cpu.architectures import InstructionSet
from precast_build.targets.cpu.ir import LINE_BYTES


def emit(name: str, definition: Definition, instructions: InstructionSet) -> Module:
    call = define(definition, {}, {})
    with user_code.reporting_mistakes(definition):
        mistakes.check_body(definition, call.function)
        _refuse_fp8(definition, call.function)
        buffers, statements = trees.root_of(call.function)
        sizes, task = _Sizes(call.values), tirx.Var("task", "int64")
        nests: list[functions.Nest] = []
        definitions: list[Any] = []
        for statement in statements:
            for earlier in reversed(definitions):
                statement = trees.substitute(statement, {earlier.var: earlier.value})
            if isinstance(statement, tirx.AllocBuffer):
                buffers.append(statement.buffer)
            elif isinstance(statement, tirx.Bind):
                definitions.append(statement)
            else:
                nests.append(_nest(statement, task, sizes))

        values, scratch, overflows = dict(call.values), Expression("0"), Expression("0")
        for buffer in buffers:
            elements = sizes.product(buffer.shape)
            values[buffer] = str(Expression("scratch") + scratch)
            scratch += round_up(elements * tvm.DataType(str(buffer.dtype)).itemsize, LINE_BYTES)
            overflows += combine("min", elements // LARGEST_INT32, 1)
        # No grid is as large as this one becomes if a 32-bit index cannot span an intermediate.
        tasks = Expression(nests[0].tasks) + overflows * (LARGEST_INT32 + 1)
        nests[0] = nests[0]._replace(tasks=str(tasks))
        return functions.lower(name, instructions, nests, task, values, str(scratch))


def _refuse_fp8(definition: Definition, function: Any) -> None:
    """TVM would round to FP8 otherwise than a GPU does."""
    if any("float8" in trees.dtype_of(cast) for cast in trees.find(function.body, tirx.Cast)):
        cause = 'rounds to FP8, which it cannot on the CPU: remove "cpu" from `architectures`'
        raise user_code.mistake(definition, f"{definition.function} {cause}")


class _Sizes(HostReader):
    """Writes TVM's expressions of a call's sizes and scalars for the dispatcher."""

    def __init__(self, values: Mapping[Any, str]) -> None:
        super().__init__(None, cluster=(), derived={})
        self._known = set(values)

    def knows(self, value: Any) -> bool:
        try:
            self._postfix(value)
        except BuildError:
            return False
        return self._known.issuperset(trees.find(value, tirx.Var))

    def product(self, values: Any) -> Any:
        total = Expression("1")
        for value in values:
            total *= combine("max", Expression(self._postfix(value)), 0)
        return total

    def turns(self, statement: Any) -> Any:
        """About how often its longest nest of loops runs."""
        loops = [item for item in trees.children(statement) if isinstance(item, tirx.For)]
        most = Expression("1")
        for loop in loops:
            extents = [loop.extent] if self.knows(loop.extent) else []
            most = combine("max", most, self.product(extents) * self.turns(loop.body))
        return most


def _nest(statement: Any, task: Any, sizes: _Sizes) -> functions.Nest:
    loops: list[Any] = []
    while isinstance(statement, tirx.For) and (not loops or trees.find(statement.body, tirx.For)):
        is_box = statement.step is None and sizes.knows(statement.min)
        if not (is_box and sizes.knows(statement.extent) and is_parallel(statement)):
            break
        loops.append(statement)
        statement = statement.body
    extents = [loop.extent for loop in loops]
    each = combine("max", Expression(TASK_TURNS) // sizes.turns(statement), 1)
    share, turn = trees.index_variable("share"), trees.index_variable("turn")
    first = tirx.Cast("int32", task) * share
    indices = [
        tirx.Bind(loop.loop_var, loop.min + trees.as_type_of(loop.loop_var, index))
        for loop, index in zip(loops, trees.unravel(first + turn, extents), strict=True)
    ]
    count = tirx.min(share, trees.product(extents) - first)
    body = trees.loop(turn, count, tirx.stmt_seq(*indices, statement))
    return functions.Nest(body, str(ceil_div(sizes.product(extents), each)), {share: str(each)})
