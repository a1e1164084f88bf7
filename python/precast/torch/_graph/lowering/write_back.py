"""Rewrites an update of a view, such as `h[:, 0] = 1`, as one that gives a new `h`.

The update then works on a copy. Its result is put back through each view on the way to the tensor
that owns the memory, and whatever is read later is viewed again from there.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from precast.torch._graph.lowering.updates import aten_name, source_of, written_by
from precast.torch._graph.operators import read_operator

aten = torch.ops.aten

_SCATTERS = {
    "slice": aten.slice_scatter.default,
    "select": aten.select_scatter.default,
    "diagonal": aten.diagonal_scatter.default,
}
_RESHAPES = ("view", "view_as", "unflatten", "squeeze", "unsqueeze")
_SWAPS = ("transpose", "t")
_SAME = ("alias", "detach", "detach_")
# An update cannot be put back through these. Unlike `reshape`, they are sure to be views.
_ONLY_READ = ("expand", "narrow", "unfold", "split", "split_with_sizes", "chunk", "unbind")


def write_back_updates(graph: Graph) -> None:
    """It leaves alone those that it cannot follow, which `unsafe_updates` then refuses."""
    sources: dict[Node, Node | None] = {}  # of every node so far
    families: dict[Node, list[Node]] = defaultdict(list)  # by the node that owns their memory
    roots: dict[Node, Node] = {}
    for node in graph.nodes:  # with those that are inserted on the way
        source = sources[node] = source_of(node, read_operator(node))
        root = roots[node] = roots[source] if source else node
        if source and _is_update(node) and root.op != "placeholder":
            stale = [item for item in families[root] if not sources.keys() >= item.users.keys()]
            read = (view for item in stale for view in _views(item, sources))
            if (
                stale
                and all(map(_is_sure, read))
                and all(map(_is_reversible, _views(source, sources)))
            ):
                _write_back(node, root, stale, sources)
        families[root].append(node)


def _is_update(node: Node) -> bool:
    """Of its values, and not only of its shape."""
    found = read_operator(node)
    is_single = written_by(node) == ["self"] and isinstance(node.args[0], Node)
    return is_single and found.in_place and not found.reshapes


def _views(node: Node, sources: dict[Node, Node | None]) -> Iterator[Node]:
    """The node and those that it views, without the one that owns the memory."""
    while source := sources[node]:
        yield node
        node = source


def _keeps_values(view: Node) -> bool:
    return aten_name(view) in _SAME or _is_update(view)


def _is_reversible(view: Node) -> bool:
    is_known = aten_name(view) in (*_SCATTERS, *_RESHAPES, *_SWAPS, "permute")
    return (is_known and view.target is not aten.view.dtype) or _keeps_values(view)


def _is_sure(view: Node) -> bool:
    return _is_reversible(view) or aten_name(view) in _ONLY_READ or view.target is operator.getitem


def _call(target: Any, like: Node, *arguments: Any, **keywords: Any) -> Node:
    node: Node = like.graph.call_function(target, arguments, keywords)
    node.meta["val"] = like.meta["val"]
    return node


def _put_back(view: Node, part: Node) -> Node:
    """The tensor that `view` shows, with `part` in the view's place."""
    name, (whole, *others) = aten_name(view), view.args
    if name in _SCATTERS:
        return _call(_SCATTERS[name], whole, whole, part, *others, **view.kwargs)
    if name in _RESHAPES:
        return _call(aten.reshape_as.default, whole, part, whole)
    if name in _SWAPS:
        return _call(view.target, whole, part, *others)
    if name == "permute":
        order = [axis % len(others[0]) for axis in others[0]]
        return _call(view.target, whole, part, sorted(range(len(order)), key=order.__getitem__))
    return part


def _write_back(update: Node, root: Node, stale: list[Node], sources: dict[Node, Any]) -> None:
    graph, target = update.graph, sources[update]
    later = {
        item: [user for user in item.users if user not in sources] for item in (*stale, update)
    }

    @functools.cache
    def renewed(node: Node) -> Node:
        if node is root:
            return whole
        if _keeps_values(node):
            return renewed(sources[node])
        source = renewed(sources[node])
        return graph.node_copy(node, lambda item: source if item is sources[node] else item)

    with graph.inserting_before(update):
        copy = _call(aten.clone.default, target, target)
    sources[copy] = None
    update.update_arg(0, copy)
    with graph.inserting_before(update.next):
        part = update
        for view in _views(target, sources):
            part = _put_back(view, part)
        whole = _call(aten.clone.default, root, part)
        for node, users in later.items():
            for user in users:
                user.replace_input_with(node, renewed(node))
