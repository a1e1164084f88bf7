"""Joins the matmuls, and the gated activation between them, to the chain of launches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from precast.integrations.vllm._graph.nodes import (
    LINEAR_LAYERS,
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
    if not all(has_rows(part) and _is_product(part) for part in (gate, up)):
        return False
    if shape_of(gate) != shape_of(up) or example(gate).dtype != example(up).dtype:
        return False
    editor = Editor(node)
    operator = torch.ops.precast.gated_activation.default
    editor.replace(node, editor.call(operator, editor.rows(gate), editor.rows(up), function))
    erase(node)
    return True


def _function_of(node: Any) -> str | None:
    if name_of(node) not in ("silu", "gelu") or len(node.args) != 1 or node.kwargs.get("inplace"):
        return None
    return "silu" if name_of(node) == "silu" else _GELUS[node.kwargs.get("approximate", "none")]


def _is_product(node: Any) -> bool:
    while is_reshape(node) or name_of(node) in _PARTS:
        node = node.args[0]
    return name_of(node) in LINEAR_LAYERS
