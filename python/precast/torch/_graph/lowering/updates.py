"""An update in place gives a new tensor, which is right if nothing reads the old one later."""

from __future__ import annotations

from collections import defaultdict

from torch.fx import Node

from precast.torch._graph.analysis import Analysis
from precast.torch._graph.values import example

FUNCTIONAL = "save program.run_decompositions({}) in place of the program"


def written_by(node: Node) -> list[str]:
    """The names of the arguments that it updates."""
    arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
    return [item.name for item in arguments if item.alias_info and item.alias_info.is_write]


def _source_of(node: Node, analysis: Analysis) -> Node | None:
    """The node whose memory it may share."""
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], Node):
        return None
    source, schema = node.args[0], getattr(node.target, "_schema", None)
    if analysis.operators[node].name == "cast":  # to another type
        return None
    if schema is None:  # one of several results
        return source if isinstance(example(source), list | tuple) else None
    is_shared = any(result.alias_info for result in schema.returns)
    return source if is_shared or analysis.operators[node].name == "identity" else None


def unsafe_updates(analysis: Analysis) -> dict[Node, str]:
    """With the reason for each."""
    roots: dict[Node, Node] = {}
    last_read: dict[Node, int] = defaultdict(int)  # of any node so far that has this root
    reasons = {}
    for node in analysis.nodes:
        source = _source_of(node, analysis)
        root = roots[node] = roots[source] if source else node
        if written_by(node) and analysis.operators[node].name != "identity":
            if root.op == "placeholder":
                reasons[node] = "it updates an input or a buffer, but a compiled model has no state"
            elif written_by(node) != ["self"] or last_read[root] > analysis.position[node]:
                reasons[node] = f"it updates a tensor that is read under another name: {FUNCTIONAL}"
        last_read[root] = max([last_read[root], *(analysis.position[user] for user in node.users)])
    return reasons
