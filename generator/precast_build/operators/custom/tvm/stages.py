"""Reads an unscheduled function as stages, each a formula for the elements of a buffer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, sym, tirx

from precast_build.core.errors import UnsuitedError
from precast_build.operators.custom.tvm import trees
from precast_build.operators.custom.tvm.dependences import is_parallel

Axes = dict[Any, Any]  # the extent of each variable. Axes of one element are left out


@dataclass(frozen=True, eq=False)
class Stage:
    buffer: Any
    indices: Sequence[Any]
    value: Any
    axes: Axes
    reduced: Axes
    initial: Any  # of a reduction, and otherwise None
    producers: dict[Any, Stage]  # the earlier stages, by their buffers
    is_result: bool  # whether its buffer is an operand
    is_whole: bool  # whether it writes every element, each at its own index

    def loads(self) -> list[Any]:
        return trees.find([self.value, *self.indices], tvm.ir.TensorLoad)


def read_stages(function: Any) -> list[Stage]:
    """Raises UnsuitedError if the function is not a plain sequence of such stages."""
    stages: dict[Any, Stage] = {}
    for statement in trees.root_of(function)[1]:
        for realized, loops in _blocks(statement, {}):
            stage = _stage(realized, loops, dict(stages), set(function.params))
            name = stage.buffer.name
            if stage.buffer in stages:
                raise UnsuitedError(f"several blocks write to {name}")
            if not stage.is_whole and (stage.reduced or not stage.is_result):
                raise UnsuitedError(f"a block writes only a part of {name}")
            for load in stage.loads():
                if load.source in stages and not stages[load.source].is_whole:
                    raise UnsuitedError(f"{load.source.name} is read after a part is written")
            stages[stage.buffer] = stage
    return list(stages.values())


def _blocks(statement: Any, loops: Axes) -> Iterator[tuple[Any, Axes]]:
    """Each block, with the loops around it."""
    if isinstance(statement, s_tir.SBlockRealize):
        yield statement, loops
        return
    if not isinstance(statement, tirx.For):
        raise UnsuitedError("it has a statement outside its blocks")
    is_box = statement.step is None and not trees.uses(statement.extent, *loops)
    if not is_box or trees.constant(statement.min) != 0:
        raise UnsuitedError("a loop does not count from 0 to a size")
    blocks = trees.find(statement.body, s_tir.SBlock)
    is_reduction = len(blocks) == 1 and blocks[0].init is not None
    if not is_reduction and not is_parallel(statement):
        raise UnsuitedError(f"the turns of the loop {statement.loop_var.name} depend on each other")
    for child in trees.children(statement.body):
        yield from _blocks(child, loops | {statement.loop_var: statement.extent})


def _stage(realized: Any, loops: Axes, producers: dict[Any, Stage], operands: set[Any]) -> Stage:
    block = realized.block
    *bindings, store = trees.children(block.body)
    is_formula = isinstance(store, tirx.BufferStore)
    is_formula &= not trees.find(block.body, tirx.Let)
    is_formula &= all(isinstance(item, tirx.Bind) for item in bindings)
    if not is_formula or block.match_buffers or trees.constant(realized.predicate) != 1:
        raise UnsuitedError(f"the block {block.name_hint} is more than one assignment")
    for binding in reversed(bindings):
        store = trees.substitute(store, {binding.var: binding.value})
    analyzer = sym.Analyzer()
    extents = {loop: analyzer.simplify(extent) for loop, extent in loops.items()}
    extents = {loop: extent for loop, extent in extents.items() if trees.constant(extent) != 1}
    axes: Axes = {}
    reduced: Axes = {}
    values = dict.fromkeys(loops.keys() - extents.keys(), 0)
    for axis, value in zip(block.iter_vars, realized.iter_values, strict=True):
        if value in extents:
            is_reduced = axis.iter_type == tirx.IterVar.CommReduce
            (reduced if is_reduced else axes)[axis.var] = extents.pop(value)
        elif value in values or trees.constant(value) == 0:
            values[axis.var] = 0
        else:
            raise UnsuitedError(f"the axes of the block {block.name_hint} are not its loops")
    if extents or (reduced and block.init is None):
        raise UnsuitedError(f"the block {block.name_hint} writes its elements more than once")
    store, initial = trees.substitute(store, values), None
    if block.init is not None:
        if not isinstance(block.init, tirx.BufferStore):
            raise UnsuitedError(f"the block {block.name_hint} starts with more than one assignment")
        initial = trees.substitute(block.init.value, values)
    covered = {
        index: size
        for index, size in zip(store.indices, store.buffer.shape, strict=True)
        if trees.constant(analyzer.simplify(size)) != 1
    }
    is_whole = covered.keys() == axes.keys() and all(
        analyzer.can_prove_equal(size, axes[index]) for index, size in covered.items()
    )
    return Stage(
        buffer=store.buffer,
        indices=list(store.indices),
        value=store.value,
        axes={index: axes[index] for index in covered} if is_whole else axes,
        reduced=reduced,
        initial=initial,
        producers=producers,
        is_result=store.buffer in operands,
        is_whole=is_whole,
    )
