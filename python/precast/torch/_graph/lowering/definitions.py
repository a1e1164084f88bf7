"""Traces torch's own definition of an operator that has no rule, in terms of simpler ones."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate

from precast._spec.expression import OPERATORS, fold
from precast.torch._graph.lowering.sizes import Dimensions, Size, postfix, symbols_in
from precast.torch._graph.lowering.tensors import Tensor

_SYMBOLIC_OPERATORS = OPERATORS | {"min": torch.sym_min, "max": torch.sym_max}


class Definition(NamedTuple):
    module: GraphModule
    inputs: list[Any]  # the tensors and sizes that its placeholders stand for
    symbols: dict[Any, Any]  # the program's, by the trace's
    leasts: list[tuple[Any, int]]  # of those symbols, from which it holds


@functools.cache
def _core_definitions() -> dict[Any, Any]:
    return dict(core_aten_decompositions())


def definitions_of(
    target: Any, arguments: Sequence[Any], keywords: dict[str, Any], dimensions: Dimensions
) -> Iterator[Definition]:
    """Those that hold at every size but perhaps the least, with the plainest first."""
    for table in ({}, _core_definitions(), decomposition_table):
        if table and target not in table:
            continue
        own = {target: table[target]} if table else {}
        try:
            definition = _trace(target, (arguments, keywords), own, dimensions)
        except Exception:  # torch has no one error for a definition that does not suit
            continue
        if definition and all(node.target != target for node in definition.module.graph.nodes):
            yield definition


def _trace(target: Any, given: Any, table: Any, dimensions: Dimensions) -> Definition | None:
    """It has symbols of its own, so that nothing that it assumes reaches the program's."""
    leaves: list[Any] = []
    map_aggregate(given, leaves.append)
    inputs = list(filter(_is_input, leaves))
    environment = ShapeEnv()
    numbers = {}
    for symbol, limits in dimensions.ranges.items():
        hint = max(limits.usual, 2)
        own = environment.create_symbol(hint, ConstantSource(str(symbol)), DimDynamic.DYNAMIC)
        numbers[str(symbol)] = environment.create_symintnode(own, hint=hint)
    symbols = {numbers[str(symbol)].node.expr: symbol for symbol in dimensions.ranges}

    def traced(size: Size) -> Any:
        def join(symbol: str, left: Any, right: Any) -> Any:
            return _SYMBOLIC_OPERATORS[symbol](left, right)

        return fold(postfix(size), lambda w: numbers[w] if w in numbers else int(w), join)

    def call(*examples: Any) -> Any:
        waiting = iter(examples)
        arguments, keywords = map_aggregate(given, lambda x: next(waiting) if _is_input(x) else x)
        return target(*arguments, **keywords)

    with FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True), torch.no_grad():
        examples = [
            torch.empty(list(map(traced, item.shape)), dtype=item.dtype)
            if isinstance(item, Tensor)
            else traced(item)
            for item in inputs
        ]
        with enable_python_dispatcher(), _without_onednn():
            module = make_fx(call, decomposition_table=table)(*examples)
    guards = [guard.expr.xreplace(symbols) for guard in environment.guards]
    leasts = [dimensions.leasts_for(guard) for guard in guards]
    if None in leasts:
        return None
    return Definition(module, inputs, symbols, [pair for item in leasts for pair in item or ()])


def _is_input(item: Any) -> bool:
    return isinstance(item, Tensor) or bool(symbols_in(item))


@contextmanager
def _without_onednn() -> Iterator[None]:
    """A recurrent layer would otherwise become one of that library's operators."""
    was_enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = was_enabled
