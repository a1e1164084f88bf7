"""Finds the mistakes in a function's body that TVM would build without complaint."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, sym, tirx

from precast_build.core.errors import UnsuitedError
from precast_build.operators.custom.tvm import trees
from precast_build.operators.custom.tvm.definition import Definition
from precast_build.operators.custom.tvm.stages import read_stages
from precast_build.operators.custom.tvm.user_code import mistake
from precast_build.spec.signature import INPUT

_WIDE_FLOATS = ("float32", "float64")


def check_body(definition: Definition, function: Any) -> None:
    _check_stores(definition, function)
    _check_threads(definition, function)
    if not definition.is_scheduled:
        _check_sums(definition, function)
        _check_bounds(definition, function)


def _check_stores(definition: Definition, function: Any) -> None:
    parameters = set(function.params)
    stores = trees.find(function.body, tirx.BufferStore)
    written = {store.buffer.name: store for store in stores if store.buffer in parameters}
    for name, role in ((item.name, item.role) for item in definition.signature.operands):
        if role == INPUT and name in written:
            cause = f"{definition.function} writes to the input {name}: declare it as updated"
            raise mistake(definition, cause, written[name].span)
        # A scheduled function may write through a pointer, which cannot be seen here.
        if role != INPUT and name not in written and not definition.is_scheduled:
            raise mistake(definition, f"{definition.function} never writes to {name}")


def _check_threads(definition: Definition, function: Any) -> None:
    keys = {item.attr_key for item in trees.find(function.body, tirx.AttrStmt)}
    bound = [
        item for item in trees.find(function.body, tirx.For) if item.thread_binding is not None
    ]
    has_threads = bool(bound or keys & {"thread_extent", "tirx.device_entry"})
    if definition.is_scheduled and not has_threads:
        cause = "binds no threads: schedule it, or name it as the catalog's `function`"
        raise mistake(definition, f"{definition.function} {cause}")
    if has_threads and not definition.is_scheduled:
        cause = "binds threads itself: name it as the catalog's `template`"
        raise mistake(definition, f"{definition.function} {cause}")


def _check_sums(definition: Definition, function: Any) -> None:
    """In a narrow type, the order of a sum changes its result by more than a check allows."""
    reductions = [item for item in trees.find(function.body, s_tir.SBlock) if item.init is not None]
    for store in trees.find([block.body for block in reductions], tirx.BufferStore):
        dtype = trees.dtype_of(store.buffer)
        is_narrow = "float" in dtype and dtype not in _WIDE_FLOATS
        if is_narrow and isinstance(store.value, tirx.Add | tirx.Mul):
            cause = f"is accumulated in {dtype}, which loses digits: cast its terms to float32"
            raise mistake(definition, f"{store.buffer.name} {cause}", store.span)


def _check_bounds(definition: Definition, function: Any) -> None:
    """Refuses an access that is out of bounds, at every size, in the first or last turn."""
    try:
        stages = read_stages(function)
    except UnsuitedError:
        return
    analyzer = sym.Analyzer()
    for stage in stages:
        extents = stage.axes | stage.reduced
        corners = [dict.fromkeys(extents, 0), {axis: size - 1 for axis, size in extents.items()}]
        own = tirx.BufferLoad(stage.buffer, stage.indices)
        for access in _unconditional_loads([own, stage.value]):
            for axis, size in enumerate(access.source.shape):
                for corner in corners:
                    index = analyzer.simplify(trees.substitute(access.indices[axis], corner))
                    if analyzer.can_prove(index < 0) or analyzer.can_prove(index >= size):
                        cause = (
                            f"{stage.buffer.name} uses the index {trees.text_of(index)} on axis "
                            f"{axis} of {access.source.name}, whose size is {trees.text_of(size)}: "
                            "correct the index, or guard it with if_then_else"
                        )
                        raise mistake(definition, cause, access.span)


def _unconditional_loads(formulas: list[Any]) -> list[Any]:
    loads = []

    def visit(node: Any) -> Any:
        is_choice = isinstance(node, tvm.ir.Call) and node.op.name == trees.IF_THEN_ELSE
        if is_choice or isinstance(node, tirx.Select | tirx.And | tirx.Or):
            return tvm_ffi.WalkResult.SKIP
        if isinstance(node, tvm.ir.TensorLoad):
            loads.append(node)
        return tvm_ffi.WalkResult.ADVANCE

    tvm_ffi.structural_walk(formulas, [(tvm.ir.Expr, visit)], order="pre")
    return loads
