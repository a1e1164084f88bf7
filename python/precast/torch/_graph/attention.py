"""Attention stays in PyTorch, but without the kernels that only prepare its arguments."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from precast.torch._graph.analysis import Analysis
from precast.torch._graph.layouts import Order, restore_order, traced_order
from precast.torch._graph.operators import ATTENTION
from precast.torch._graph.values import example, is_tensor, shape_of


def trim_attention(analysis: Analysis, copies: Mapping[Node, Node]) -> None:
    """Edits the rewritten graph, whose nodes are `copies` of those that were analysed."""
    by_mask: dict[tuple[Node, torch.dtype], list[Node]] = defaultdict(list)
    for node, found in analysis.operators.items():
        if found.name != ATTENTION or analysis.obstacle(node, any_dtype=True):
            continue
        given = found.arguments
        mask, new = given.get("attn_mask"), copies[node]
        if is_tensor(mask) and example(mask).dtype == torch.bool and mask not in analysis.written:
            by_mask[copies[mask], example(node).dtype].append(new)
        key, value = (_repetition(given[name], node, analysis) for name in ("key", "value"))
        if key and value and not given.get("enable_gqa") and given.get("dropout_p", 0) == 0:
            new.target, new.args = _attend_in_groups, (traced_order(example(node)),)
            new.kwargs = {
                **torch.fx.node.map_arg(given, copies.__getitem__),
                **{"key": copies[key[-1]].args[0], "value": copies[value[-1]].args[0]},
            }
            for step in (*key, *value):
                new.graph.erase_node(copies[step])
    for (mask, dtype), users in by_mask.items():
        if len(users) > 1:  # each would turn the mask into numbers by itself
            with mask.graph.inserting_before(users[0]):
                additive = mask.graph.call_function(_additive, (mask, dtype))
            for user in users:
                user.replace_input_with(mask, additive)


def _repetition(node: Node, user: Node, analysis: Analysis) -> list[Node]:
    """The nodes, last first, of `x[:, :, None].expand(...).reshape(...)`, which repeats heads."""
    steps = []
    for names in (("reshape",), ("expand",), ("unsqueeze", "getitem")):
        found = analysis.operators[node]
        if (
            found.name not in names
            or len(node.users) > 1
            or analysis.obstacle(node)
            or analysis.stretch[node] != analysis.stretch[user]
            or node.args[:1] != (found.input,)
        ):
            return []
        steps.append(node)
        node = found.input
    repeated, expanded, widened = map(shape_of, steps)
    arguments = analysis.operators[user].arguments
    if len(shape_of(node)) != 4 or len(expanded) != 5 or arguments["key"] is arguments["value"]:
        return []
    batch, heads, *rest = shape_of(node)
    is_match = (
        widened == (batch, heads, 1, *rest)
        and expanded == (batch, heads, expanded[2], *rest)
        and repeated == (batch, heads * expanded[2], *rest)
        and shape_of(arguments["query"])[:-2] == repeated[:2]
        and steps[0] is not arguments["query"]
    )
    return steps if is_match else []


def _attend_in_groups(
    order: Order, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Tensor:
    """Heads are repeated only if no fused kernel can share them."""
    options["enable_gqa"] = True
    if (
        query.device.type not in ("cuda", "cpu")
        or not torch.backends.cuda.math_sdp_enabled()  # the question would raise for want of one
        or torch._fused_sdp_choice(query, key, value, **options) == SDPBackend.MATH.value
    ):
        options["enable_gqa"] = False
        key, value = (
            item.unsqueeze(2).expand(-1, -1, query.shape[1] // item.shape[1], -1, -1).flatten(1, 2)
            for item in (key, value)
        )
    return restore_order(scaled_dot_product_attention(query, key, value, **options), order)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return mask.new_full(mask.shape, -math.inf, dtype=dtype).masked_fill_(mask, 0)
