"""What `torch.compile(backend="precast")` calls for each graph. It compiles nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from precast.torch._graph.analysis import Analysis
from precast.torch._graph.copies import Planner
from precast.torch._graph.expansion import expand_layers
from precast.torch._graph.options import REPLAYING, read_options
from precast.torch._graph.partition import Visit
from precast.torch._graph.replaying import replaying
from precast.torch._graph.rewriting import rewrite
from precast.torch._graph.tally import Leftovers, tally_of_caller
from precast.torch._graph.values import example, expression


def backend(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    options = read_options(settings)
    expand_layers(module.graph)
    placeholders = module.graph.find_nodes(op="placeholder")
    pairs = zip(placeholders, inputs, strict=True)
    weights = {node for node, given in pairs if _is_weight(node, given)}
    analysis = Analysis(module.graph, weights)
    rewritten = rewrite(analysis)
    forward = GraphModule(module, rewritten.graph).forward
    symbols = {
        index: expression(example(node))
        for index, node in enumerate(placeholders)
        if isinstance(example(node), torch.SymInt)
    }
    leftovers = Leftovers(rewritten.left, tuple(symbols.values()))
    planner = Planner(analysis)

    def call(arguments: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        sizes = tuple([arguments[index] for index in symbols])
        visit = Visit(options, planner, planner.begin(arguments, sizes), outcomes=[])
        results = forward(visit, *arguments)
        planner.end(visit.copies, sizes)
        return results, (visit.outcomes, leftovers, sizes)

    runner = replaying(call, analysis, weights) if settings.get("mode") == REPLAYING else call

    def run(*arguments: Any) -> Any:
        results, counted = runner(arguments)
        tally_of_caller().add(*counted)
        return results

    return run


def _is_weight(node: Node, given: Any) -> bool:
    """Dynamo names an input after the path to it, and marks those of modules as static."""
    is_static = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    return isinstance(given, torch.nn.Parameter) or (is_static and "_buffers_" in node.name)
