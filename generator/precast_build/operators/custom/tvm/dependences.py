"""Tells which loops of an unscheduled function may run in any order."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import tvm
from tvm import s_tir, tirx

from precast_build.operators.custom.tvm import trees


def is_parallel(loop: Any) -> bool:
    """Whether no turn of the loop touches an element that another turn writes.

    A buffer that is only written, as by a scatter, is safe if its blocks call the axis spatial.
    """
    realized = trees.find(loop.body, s_tir.SBlockRealize)
    if any(item.block.match_buffers for item in realized) or _has_hidden_accesses(loop.body):
        return False
    names = _names_of(loop.loop_var, realized)
    private = {buffer for item in realized for buffer in item.block.alloc_buffers}
    private |= {item.buffer for item in trees.find(loop.body, tirx.AllocBuffer)}
    writes, reads = defaultdict(list), defaultdict(list)
    stores = trees.find(loop.body, tirx.BufferStore)
    for store in stores:
        writes[store.buffer].append(store.indices)
    for load in trees.find(loop.body, tvm.ir.TensorLoad):
        reads[load.source].append(load.indices)
    for buffer in writes.keys() - private:
        axes = zip(*writes[buffer], *reads[buffer], strict=True)
        is_owned = any(all(index in names for index in axis) for axis in axes)
        if not is_owned and (reads[buffer] or not _is_spatial(loop, buffer, realized)):
            return False
    return True


def _names_of(variable: Any, realized: list[Any]) -> set[Any]:
    """The loop's variable, and the axes of blocks that are bound to it. Inner blocks come first."""
    names = {variable}
    for item in reversed(realized):
        pairs = zip(item.block.iter_vars, item.iter_values, strict=True)
        names |= {axis.var for axis, value in pairs if value in names}
    return names


def _is_spatial(loop: Any, buffer: Any, realized: list[Any]) -> bool:
    """Whether one block makes all the stores to the buffer, with a spatial axis for the loop."""

    def count_stores(tree: Any) -> int:
        return sum(store.buffer.same_as(buffer) for store in trees.find(tree, tirx.BufferStore))

    for item in realized:
        if count_stores(item.block) == count_stores(loop.body):
            pairs = zip(item.block.iter_vars, item.iter_values, strict=True)
            kinds = {axis.iter_type for axis, value in pairs if trees.uses(value, loop.loop_var)}
            return kinds == {tirx.IterVar.DataPar}
    return False


def _has_hidden_accesses(body: Any) -> bool:
    """Whether it takes an address, or leaves a loop early."""
    if trees.find(body, (tirx.DeclBuffer, tirx.Break, tirx.Return)):
        return True
    names = {getattr(call.op, "name", "") for call in trees.find(body, tvm.ir.Call)}
    return bool(names & {"tirx.address_of", "tirx.buffer_data", "tirx.tvm_access_ptr"})
