"""Builds the graph that runs: partitions in place of their nodes, and eager's strides where seen.

A partition's result has the layout that suits its kernel, and passes that on through operators
that do not care. Such a *loose* value gets eager's strides before anything else reads it.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Graph, Node

from precast.torch._graph.analysis import ANY_LAYOUT, Analysis
from precast.torch._graph.layouts import restore_order, traced_order
from precast.torch._graph.matcher import Left, divide
from precast.torch._graph.partition import Partition
from precast.torch._graph.values import example

# These may share their input's memory, but work with any strides, and keep a tensor dense.
_ANY_LAYOUT_VIEWS = ("identity", "contiguous", "permute", "transpose", "transposed", "flatten")


@dataclass(frozen=True)
class Rewritten:
    graph: Graph  # whose first input is the `Visit` that its partitions share
    loose: set[Node]
    left: list[Left]


def rewrite(analysis: Analysis) -> Rewritten:
    matches, left = divide(analysis)
    owner = {node: match for match in matches for node in match.nodes}
    graph = Graph()
    visit = graph.placeholder("precast_visit")
    eager: dict[Node, Node] = {}  # the new node that has an old one's value and strides
    loose: dict[Node, Node] = {}

    def either(node: Node) -> Node:
        return loose.get(node) or eager[node]

    def takes_any_layout(node: Node) -> bool:
        return owner[node].takes_any_layout if node in owner else _takes_any_layout(node, analysis)

    for node in analysis.nodes:
        if node in owner:
            if node is not owner[node].nodes[-1]:
                continue
            inputs = map(
                either if takes_any_layout(node) else eager.__getitem__, owner[node].inputs
            )
            new = graph.call_function(Partition(owner[node], analysis), (visit, *inputs))
        elif any(item in loose for item in node.all_input_nodes) and takes_any_layout(node):
            new = graph.node_copy(node, either)
        else:
            eager[node] = graph.node_copy(node, eager.__getitem__)
            continue
        if node not in analysis.written:  # or else every reader must see the same memory
            loose[node] = new
        if node in analysis.written or not all(map(takes_any_layout, node.users)):
            eager[node] = graph.call_function(restore_order, (new, traced_order(example(node))))
            eager[node].meta = node.meta
    return Rewritten(graph, set(loose.values()), left)


def _takes_any_layout(node: Node, analysis: Analysis) -> bool:
    name = analysis.operators[node].name
    if analysis.has_effect(node) or not analysis.is_described(node):
        return False
    is_seen = node in analysis.written or node in analysis.returned
    return name in ANY_LAYOUT or (name in _ANY_LAYOUT_VIEWS and not is_seen)
