"""An update in place gives a new tensor, which is right if nothing reads the old one later."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

from torch.fx import Node

from precast.torch._graph.analysis import Analysis
from precast.torch._graph.operators import Operator
from precast.torch._graph.values import example

FUNCTIONAL = "save program.run_decompositions({}) in place of the program"
# run_decompositions itself loses updates through most of the views below.
_PLAIN_VIEWS = f"make the view with slices, diagonal, permute or expand, and then {FUNCTIONAL}"

# These may return an operand's memory, although their schemas do not say so.
_UNDECLARED_VIEWS = frozenset(
    (
        *("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid"),
        *("alpha_dropout", "feature_alpha_dropout"),
        *("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes", "_unsafe_view"),
    )
)


def written_by(node: Node) -> list[str]:
    """The names of the arguments that it updates."""
    arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
    return [item.name for item in arguments if item.alias_info and item.alias_info.is_write]


def aten_name(node: Node) -> str:
    return getattr(getattr(node.target, "_schema", None), "name", "").removeprefix("aten::")


def _undeclared_source(node: Node) -> Node | None:
    first: Any = node.args[0]
    if node.target is operator.getitem and aten_name(first) in _UNDECLARED_VIEWS:
        operands = first.args[0]  # A list of them gives a result for each.
        return operands[node.args[1]] if isinstance(operands, list | tuple) else None
    if aten_name(node) == "einsum":
        return node.all_input_nodes[0] if _only_arranges(first) else None
    return first if aten_name(node) in _UNDECLARED_VIEWS and isinstance(first, Node) else None


def _only_arranges(equation: str) -> bool:
    """Whether an einsum may have one operand and sum over nothing, as a diagonal does."""
    given, arrow, kept = equation.replace(" ", "").partition("->")
    return "," not in given and (not arrow or set(given) <= set(kept))


def source_of(node: Node, found: Operator) -> Node | None:
    """The node whose memory it may share."""
    if node.op != "call_function" or not node.args:
        return None
    if viewed := _undeclared_source(node):
        return viewed
    if not isinstance(node.args[0], Node):
        return None
    source, schema = node.args[0], getattr(node.target, "_schema", None)
    if found.name == "cast":  # to another type
        return None
    if schema is None:  # one of several results
        return source if isinstance(example(source), list | tuple) else None
    is_shared = any(result.alias_info for result in schema.returns)
    return source if is_shared or found.name == "identity" else None


def unsafe_updates(analysis: Analysis) -> dict[Node, str]:
    """With the reason for each."""
    roots: dict[Node, Node] = {}
    last_read: dict[Node, int] = defaultdict(int)  # of any node so far that has this root
    advice: dict[Node, str] = defaultdict(lambda: FUNCTIONAL)  # by root
    reasons = {}
    for node in analysis.nodes:
        source = source_of(node, analysis.operators[node])
        root = roots[node] = roots[source] if source else node
        if source and _undeclared_source(node):
            advice[root] = _PLAIN_VIEWS
        if written_by(node) and analysis.operators[node].name != "identity":
            if root.op == "placeholder":
                reasons[node] = "it updates an input or a buffer, but a compiled model has no state"
            elif aten_name(node).startswith("_foreach_"):
                reasons[node] = "it updates a list of tensors in place: write a loop over them"
            elif written_by(node) != ["self"] or last_read[root] > analysis.position[node]:
                reasons[node] = (
                    f"it updates a tensor that is read under another name: {advice[root]}"
                )
        last_read[root] = max([last_read[root], *(analysis.position[user] for user in node.users)])
    return reasons
