"""The simplest schedule: a kernel for each nest of loops, and a thread for each parallel turn."""

from __future__ import annotations

from typing import Any

from tvm import tirx

from precast_build.operators.custom.tvm import trees
from precast_build.operators.custom.tvm.dependences import is_parallel
from precast_build.spec.expression import ceil_div

_THREADS = 256


def schedule(function: Any) -> Any:
    buffers, statements = trees.root_of(function)
    definitions, kernels = [], []
    for statement in statements:
        if isinstance(statement, tirx.AllocBuffer):
            buffers.append(statement.buffer)
        elif isinstance(statement, tirx.Bind):
            definitions.append(statement)
        else:
            kernels.append(_kernel(statement, definitions))
    return trees.with_root(function, buffers, kernels).with_attr("s_tir", True)


def _kernel(statement: Any, definitions: list[Any]) -> Any:
    parallel: list[Any] = []
    serial: list[Any] = []
    outer: list[Any] = []
    while isinstance(statement, tirx.For):
        is_box = statement.step is None and not trees.uses(
            [statement.min, statement.extent], *outer
        )
        (parallel if is_box and is_parallel(statement) else serial).append(statement)
        outer.append(statement.loop_var)
        statement = statement.body
    for loop in reversed(serial):
        kind = tirx.ForKind.SERIAL
        statement = tirx.For(loop.loop_var, loop.min, loop.extent, kind, statement, step=loop.step)
    block, thread = trees.index_variable("block"), trees.index_variable("thread")
    extents = [loop.extent for loop in parallel]
    number, count = block * _THREADS + thread, trees.product(extents)
    indices = [
        tirx.Bind(loop.loop_var, loop.min + trees.as_type_of(loop.loop_var, index))
        for loop, index in zip(parallel, trees.unravel(number, extents), strict=True)
    ]
    body = trees.when(number < count, tirx.stmt_seq(*indices, statement))
    kernel = trees.launch(block, ceil_div(count, _THREADS), thread, _THREADS, body)
    for definition in reversed(definitions):
        kernel = trees.substitute(kernel, {definition.var: definition.value})
    return kernel
