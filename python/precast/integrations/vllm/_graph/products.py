"""Joins the matmuls, and the gated activation between them, to the chain of launches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from precast.integrations.vllm._graph.nodes import (
    LINEAR_LAYERS,
    PRODUCT,
    Editor,
    arguments_of,
    erase,
    has_rows,
    is_reshape,
    name_of,
    operands_of,
)
from precast.torch._graph.values import example, shape_of
from precast.torch._layout import parse_layout

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}  # by torch's `approximate`
_PARTS = ("getitem", "chunk", "split")


def launch_early(product: Node) -> None:
    """The option is part of a layout's text, but does not change the weight's bytes."""
    given = arguments_of(product)
    layout = parse_layout(given["layout"])
    given["layout"] = str(replace(layout, kind=replace(layout.kind, dependent_launch=True)))
    product.args, product.kwargs = tuple(given.values()), {}


def replace_gate(node: Node) -> bool:
    """Whether it was `function(gate) * up`, of parts of linear layers' results."""
    activated, up = operands_of(node, "mul") or (None, None)
    if _function_of(activated) is None:
        activated, up = up, activated
    function = _function_of(activated)
    if function is None or len(activated.users) != 1:
        return False
    gate = activated.args[0]
    if not (has_rows(gate) and has_rows(up)):
        return False
    if shape_of(gate) != shape_of(up) or example(gate).dtype != example(up).dtype:
        return False
    editor = Editor(node)
    if (product := _alternating_product(gate, up)) is not None:
        gated = _gated_in_place_of(product, function)
    elif all(name_of(_whole_of(part)) in LINEAR_LAYERS for part in (gate, up)):
        operator = torch.ops.precast.gated_activation.default
        gated = editor.call(operator, editor.rows(gate), editor.rows(up), function)
    else:
        return False
    editor.replace(node, gated)
    erase(node)
    return True


def _function_of(node: Any) -> str | None:
    if name_of(node) not in ("silu", "gelu") or len(node.args) != 1 or node.kwargs.get("inplace"):
        return None
    return "silu" if name_of(node) == "silu" else _GELUS[node.kwargs.get("approximate", "none")]


def _whole_of(node: Any) -> Any:
    while is_reshape(node) or name_of(node) in _PARTS:
        node = node.args[0]
    return node


def _alternating_product(gate: Node, up: Node) -> Node | None:
    """The matmul whose even and odd columns these are, after `RankLinear` has sorted them."""
    joined = _whole_of(gate)
    if name_of(joined) != "cat" or _whole_of(up) is not joined or joined.kwargs != {"dim": -1}:
        return None
    product = _whole_of(joined.args[0][0])
    parts = [operands_of(part, "getitem") for part in joined.args[0]]
    if parts != [(product, (Ellipsis, slice(first, None, 2))) for first in (0, 1)]:
        return None
    if name_of(product) != PRODUCT or not _is_bare(product):
        return None
    columns = shape_of(joined)[-1]
    for half, part in enumerate((gate, up)):
        view = example(part)
        if _rows_of(part) != _rows_of(joined) or 2 * shape_of(part)[-1] != columns:
            return None
        if view.stride()[-2:] != (columns, 1) or 2 * view.storage_offset() != half * columns:
            return None
    return product if _only_feeds(joined, {gate, up}) else None


def _rows_of(node: Node) -> list[Any]:
    return [size for size in shape_of(node)[:-1] if size != 1]


def _is_bare(product: Node) -> bool:
    """Whether it has no bias, epilogue or other option."""
    given = arguments_of(product)
    return all(given[name] is None for name in given.keys() - {"x", "weight", "layout"})


def _only_feeds(node: Node, halves: set[Node]) -> bool:
    """Any other reader would keep the matmul, or might change its result in place."""
    if node in halves:
        return len(node.users) == 1
    views = (user for user in node.users if is_reshape(user) or name_of(user) in _PARTS)
    return sum(_only_feeds(view, halves) for view in views) == len(node.users)


def _gated_in_place_of(product: Node, function: str) -> Node:
    given, editor = arguments_of(product), Editor(product)
    operator, x = torch.ops.precast.gated_matmul.default, editor.rows(given["x"])
    return editor.call(operator, x, given["weight"], given["layout"], None, function)
