"""Moves RoPE, and any norms of q and k in front of it, into attention."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from precast._operators.rope.gpu import TURNED_MULTIPLE
from precast.integrations.vllm._graph.nodes import (
    Editor,
    arguments_of,
    erase,
    name_of,
    operands_of,
    owned,
    parameter,
)
from precast.integrations.vllm._graph.operators import ATTENTION
from precast.integrations.vllm._graph.written_rope import Angles, read_written_rope
from precast.torch._graph.values import example, shape_of

_OTHER_ARGUMENTS = ("output_scale", "output_block_scale", "kv_cache_dummy_dep")


class _Heads(NamedTuple):
    """q or k as it was before a norm."""

    values: Node
    weight: Node | None = None
    eps: float = 0.0


def rotate_in_attention(attention: Node) -> bool:
    """Whether there was a rotation to move."""
    given = arguments_of(attention)
    query, key = given["query"], given["key"]
    if key is None or any(given[name] is not None for name in _OTHER_ARGUMENTS):
        return False
    found = _read_rope(query, 0), _read_rope(key, 1)
    if found[0] is None or found[1] is None:
        return False
    (unturned_q, angles), (unturned_k, angles_of_k) = found[0], found[1]
    if angles != angles_of_k or _width_of(angles) % TURNED_MULTIPLE:
        return False
    q, k = _before_norm(unturned_q, query), _before_norm(unturned_k, key)
    if q.eps != k.eps or (q.weight is None) != (k.weight is None):
        q, k = _Heads(unturned_q), _Heads(unturned_k)
    editor = Editor(attention)
    editor.call(
        ATTENTION,
        editor.reshaped(q.values, query),
        editor.reshaped(k.values, key),
        given["value"],
        given["output"],
        given["layer_name"],
        *angles,
        q.weight,
        k.weight,
        q.eps,
    )
    erase(attention)
    return True


def _read_rope(heads: Node, place: int) -> tuple[Node, Angles] | None:
    """`place` is 0 for q and 1 for k."""
    rotated = owned(heads)
    call, index = operands_of(rotated, "getitem") or (None, None)
    if name_of(call) != "vllm_ir::rotary_embedding" or index != place:
        found = read_written_rope(rotated)
        return found if found and shape_of(found[0])[2:] == shape_of(heads)[1:] else None
    given = arguments_of(call)
    positions, table = parameter(given["positions"]), parameter(given["cos_sin_cache"])
    if positions is None or table is None or example(positions).ndim != 1:
        return None
    if given["head_size"] != shape_of(heads)[-1]:
        return None
    return given[("query", "key")[place]], Angles(positions, table, 1.0, not given["is_neox"])


def _width_of(angles: Angles) -> int:
    shape = shape_of(angles.source)
    return int(shape[1] if len(shape) == 2 else 2 * shape[0])


def _before_norm(values: Node, heads: Node) -> _Heads:
    norm: Any = owned(values)
    if name_of(norm) != "vllm_ir::rms_norm":
        return _Heads(values)
    given = arguments_of(norm)
    weight, (_, count, size) = parameter(given["weight"]), shape_of(heads)
    if weight is None or given["variance_size"] is not None:
        return _Heads(values)
    is_suitable = (
        shape_of(weight) == shape_of(norm)[-1:]
        and shape_of(weight) in ((size,), (count * size,))
        and example(weight).dtype in (example(heads).dtype, torch.float32)
    )
    return _Heads(given["x"], weight, given["epsilon"]) if is_suitable else _Heads(values)
