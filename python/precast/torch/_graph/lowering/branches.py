"""`torch.cond`. A list of calls has no branches, so both are computed, and `where` chooses."""

from __future__ import annotations

import operator

import torch
from torch.fx import GraphModule, Node

from precast.torch._graph.exported import copy_into, inline_regions
from precast.torch._graph.values import example, is_tensor, shape_of

aten = torch.ops.aten


def enter_branch(flag: torch.Tensor, taken_if: bool) -> None:
    """Marks the start of a branch's nodes, whose checks apply only if it is taken."""


def leave_branch() -> None:
    """Marks their end."""


def inline_branches(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.target is torch.ops.higher_order.cond and _has_known_results(node, module):
            _inline(node, module)


def _branches(node: Node, module: GraphModule) -> list[GraphModule]:
    return [getattr(module, attribute.target) for attribute in node.args[1:3]]


def _has_known_results(node: Node, module: GraphModule) -> bool:
    """Whether both branches give tensors of the same shapes."""
    first, second = (item.graph.output_node().args[0] for item in _branches(node, module))
    return all(
        is_tensor(one) and is_tensor(other) and shape_of(one) == shape_of(other)
        for one, other in zip(first, second, strict=True)
    )


def _inline(node: Node, module: GraphModule) -> None:
    graph, (condition, *_, operands) = module.graph, node.args
    with graph.inserting_before(node):
        if is_tensor(condition):
            flag = graph.call_function(aten.any.default, (condition,))
        else:
            flag = graph.call_function(aten.full.default, ([], condition), {"dtype": torch.bool})
        flag.meta["val"] = example(node)[0].new_empty((), dtype=torch.bool)
        results = []
        for taken_if, branch in zip((True, False), _branches(node, module), strict=True):
            inline_regions(branch)
            inline_branches(branch)
            graph.call_function(enter_branch, (flag, taken_if))
            results.append(copy_into(module, branch, operands))
            graph.call_function(leave_branch)
        for user in list(node.users):
            assert user.target is operator.getitem
            pair = [result[user.args[1]] for result in results]
            chosen = graph.call_function(aten.where.self, (flag, *pair))
            chosen.meta["val"] = example(pair[0])
            user.replace_all_uses_with(chosen)
            graph.erase_node(user)
    graph.erase_node(node)
