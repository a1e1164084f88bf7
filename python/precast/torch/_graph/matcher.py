"""Divides a graph between Precast and PyTorch, for the backend and for the catalog alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from precast.torch._graph.analysis import Analysis
from precast.torch._graph.attention import match_attention
from precast.torch._graph.chains import match_chain
from precast.torch._graph.embeddings import match_embedding
from precast.torch._graph.layout_copies import match_copy
from precast.torch._graph.operators import QUANTIZED, Operator, aten_overloads, read_operator
from precast.torch._graph.pooling import match_pooling
from precast.torch._graph.products import match_product
from precast.torch._graph.tasks import Match, Unfit
from precast.torch._graph.values import example, is_tensor, shape_of
from precast.torch._layout import parse_layout

# Epilogues come first, since they cost no kernel at all. A copy is taken only if nothing saves it.
_MATCHERS = (
    match_product,
    match_chain,
    match_attention,
    match_pooling,
    match_embedding,
    match_copy,
)
_NO_WORK = {"placeholder", "get_attr", "output", "identity", "transposed", "getitem", "getattr"}


@dataclass(frozen=True)
class Left:
    """An operator that stays in PyTorch, whatever the sizes."""

    operator: str
    reason: str
    flops: Any  # an int, or an expression in the graph's sizes


def divide(analysis: Analysis) -> tuple[list[Match], list[Left]]:
    matches: list[Match] = []
    taken: set[Node] = set()
    reasons: dict[Node, str] = {}
    for matcher in _MATCHERS:
        nodes = analysis.nodes[::-1] if matcher is match_chain else analysis.nodes
        for node in (node for node in nodes if node not in taken):
            try:
                if match := matcher(node, analysis, taken):
                    matches.append(match)
                    taken.update(match.nodes)
            except Unfit as unfit:
                reasons[node] = str(unfit)
    left = []
    for node, found in analysis.operators.items():
        if node not in taken and (node in reasons or _does_work(node, found)):
            reason = reasons.get(node) or _usual_reason(node, analysis)
            flops = _flops(node, found) + sum(_inner_flops(node))
            left.append(Left(found.name, reason, flops))
    return sorted(matches, key=lambda match: analysis.position[match.nodes[-1]]), left


def _usual_reason(node: Node, analysis: Analysis) -> str:
    found = analysis.operators[node]
    if analysis.has_effect(node):
        return str(analysis.obstacle(node))
    if found.name == "batch_norm":
        return "it follows no layer whose weight it can be folded into"
    return "Precast has no kernel for it"


def _does_work(node: Node, found: Operator) -> bool:
    result = example(node)
    results = result if isinstance(result, tuple | list) else [result]
    return found.name not in _NO_WORK and (
        found.in_place
        or (found.has_other_effects and any(map(is_tensor, node.all_input_nodes)))
        or (any(map(is_tensor, results)) and not _is_view(found.name))
    )


@functools.cache
def _is_view(name: str) -> bool:
    returns = (result for overload in aten_overloads(name) for result in overload._schema.returns)
    return any(result.alias_info and not result.alias_info.is_write for result in returns)


def _flops(node: Node, found: Operator) -> Any:
    """Those of a convolution or a matrix product. Attention does not count."""
    tensors = [item for item in (*node.args, *node.kwargs.values()) if is_tensor(item)]
    name, given = found.name, found.arguments
    if not is_tensor(node) or len(tensors) < 2:
        return 0
    outputs = math.prod(shape_of(node))
    if name == QUANTIZED:
        return 2 * outputs * parse_layout(given["layout"]).kind.k
    x, weight = given.get("input", tensors[0]), given.get("weight", tensors[1])
    if name in ("linear", "matmul"):
        return 2 * outputs * shape_of(x)[-1]
    if name in ("addmm", "baddbmm"):
        return 2 * outputs * shape_of(tensors[1])[-1]
    if name.startswith("conv_transpose") or (name == "convolution" and node.args[6:7] == (True,)):
        return 2 * math.prod(shape_of(x)) * math.prod(shape_of(weight)[1:])
    if name in ("conv1d", "conv2d", "conv3d", "convolution"):
        return 2 * outputs * math.prod(shape_of(weight)[1:])
    return 0


def _inner_flops(node: Node) -> Iterator[Any]:
    """A higher-order operator counts as running each of its graphs once."""
    for attribute in (item for item in node.all_input_nodes if item.op == "get_attr"):
        module = getattr(node.graph.owning_module, attribute.target, None)
        if isinstance(module, GraphModule) and isinstance(node.target, torch._ops.OperatorBase):
            for inner in module.graph.nodes:
                yield _flops(inner, read_operator(inner))
                yield from _inner_flops(inner)
