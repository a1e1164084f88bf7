"""Small tools for TVM's expressions and statements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

IF_THEN_ELSE = "prim.if_then_else"


def find(tree: Any, kind: type | tuple[type, ...]) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(tree, [(kind, found.append)])
    return found


def uses(tree: Any, *variables: Any) -> bool:
    return not set(find(tree, tirx.Var)).isdisjoint(variables)


def substitute(tree: Any, values: Mapping[Any, Any]) -> Any:
    """Each number keeps the type of the variable that it replaces."""
    typed = {old: as_type_of(old, new) for old, new in values.items()}
    return tvm_ffi.structural_map(tree, [(tirx.Var, lambda item: typed.get(item, item))])


def as_type_of(model: Any, value: Any) -> Any:
    """Converts an index term by term, since TVM's analyses do not look into a cast."""
    if tirx.is_buffer_var(model):
        return value
    if isinstance(value, int | tirx.IntImm):
        return tirx.const(int(value), dtype_of(model))
    if dtype_of(value) == dtype_of(model):
        return value
    if isinstance(value, tirx.Add | tirx.Sub | tirx.Mul):
        return type(value)(as_type_of(model, value.a), as_type_of(model, value.b))
    if isinstance(value, tirx.Cast) and dtype_of(value.value) == dtype_of(model) == "int32":
        return value.value
    return tirx.Cast(dtype_of(model), value)


def dtype_of(value: Any) -> str:
    return str(value.dtype if tirx.is_buffer_var(value) else value.ty.dtype)


def constant(value: Any) -> int | None:
    return int(value) if isinstance(value, int | tirx.IntImm) else None


def text_of(value: Any) -> str:
    """A size or an index, for a message. TVMScript declares its variables on earlier lines."""
    return str(value.script().splitlines()[-1] if constant(value) is None else constant(value))


def same(left: Any, right: Any) -> bool:
    return bool(tvm_ffi.structural_equal(left, right))


def children(statement: Any) -> list[Any]:
    return list(statement.seq) if isinstance(statement, tirx.SeqStmt) else [statement]


def root_of(function: Any) -> tuple[list[Any], list[Any]]:
    """The buffers that a function allocates, and its outermost statements."""
    body = function.body
    if isinstance(body, s_tir.SBlockRealize) and not body.block.iter_vars:
        return list(body.block.alloc_buffers), children(body.block.body)
    return [], children(body)


def with_root(function: Any, buffers: Sequence[Any], statements: Sequence[Any]) -> Any:
    """The inverse of `root_of`."""
    block = s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*statements), alloc_buffers=buffers)
    return function.with_body(s_tir.SBlockRealize([], True, block))


def with_intermediates_as_parameters(function: Any, least_users: int = 1) -> Any:
    """Takes the global buffers that so many kernels use. TVM would move them and change them."""
    buffers, kernels = root_of(function)
    taken = [
        buffer
        for buffer in buffers
        if buffer.scope() == "global" and sum(uses(item, buffer) for item in kernels) >= least_users
    ]
    if not taken:
        return function
    body = with_root(function, [item for item in buffers if item not in set(taken)], kernels).body
    return tirx.PrimFunc([*function.params, *taken], body, attrs=function.attrs)


def loop(variable: Any, extent: Any, body: Any, kind: Any = tirx.ForKind.SERIAL) -> Any:
    return tirx.For(variable, as_type_of(variable, 0), as_type_of(variable, extent), kind, body)


def launch(block: Any, blocks: Any, thread: Any, threads: int, body: Any) -> Any:
    """A kernel, in which the variables `block` and `thread` tell where a thread is."""
    for variable, extent, tag in ((thread, threads, "threadIdx.x"), (block, blocks, "blockIdx.x")):
        axis = tirx.IterVar(None, tirx.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
        extent = as_type_of(variable, extent)
        body = tirx.For(variable, 0, extent, tirx.ForKind.THREAD_BINDING, body, axis)
    return body


def unravel(index: Any, extents: Sequence[Any]) -> list[Any]:
    """The indices of an element from its number, without the sign fix-ups of floor division."""
    indices = []
    for extent in reversed(extents[1:]):
        extent = as_type_of(index, extent)
        indices.append(tirx.truncmod(index, extent))
        index = tirx.truncdiv(index, extent)
    return [index, *reversed(indices)] if extents else []


def product(extents: Sequence[Any]) -> Any:
    result = tirx.const(1, "int32")
    for extent in extents:
        result = result * as_type_of(result, extent)
    return result


def index_variable(name: str) -> Any:
    return tirx.Var(name, "int32")


def when(condition: Any, body: Any) -> Any:
    return body if condition is None else tirx.IfThenElse(condition, body, None)
