"""Lowers a graph's nodes in order.

A node is folded if it reads only constants. Otherwise it is a part of a matched layer, or has a
rule, or torch defines it by simpler operators. What remains is left to TVM's importer.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from precast.torch._graph.analysis import Analysis

# Importing these registers their rules.
from precast.torch._graph.lowering import (  # noqa: F401
    attention,
    branches,
    checks,
    elementwise,
    layers,
    orders,
    resampling,
    scatters,
    terms,
)
from precast.torch._graph.lowering.calls import Calls
from precast.torch._graph.lowering.definitions import definitions_of
from precast.torch._graph.lowering.imports import imported
from precast.torch._graph.lowering.items import Items
from precast.torch._graph.lowering.rules import RULES, Declined, Result, Site
from precast.torch._graph.lowering.sizes import Unsupported, postfix, product, read_size
from precast.torch._graph.lowering.tensors import Tensor, computed, constant, in_memory
from precast.torch._graph.lowering.terms import Memory
from precast.torch._graph.lowering.updates import unsafe_updates, written_by
from precast.torch._graph.lowering.write_back import write_back_updates
from precast.torch._graph.product_tasks import Product
from precast.torch._graph.values import SYMBOLIC, example, type_name

_MOST_PARTS, _MOST_LOADS = 64, 8  # of a term that is not stored
_MOST_FOLDED = 2**24  # elements that folding may add to a model's constants at once
_DEEPEST = 8  # definitions within definitions


class _Spoilt(Exception):
    """An input of the node could not be lowered, which has been reported."""


class Walk:
    def __init__(
        self,
        calls: Calls,
        module: GraphModule,
        inputs: Mapping[Node, Any],
        symbols: Mapping[Any, Any],
        depth: int = 0,
    ) -> None:
        """An input is a `Tensor`, a size, or a constant of torch's."""
        self._calls, self._module, self._symbols, self._depth = calls, module, symbols, depth
        self._constants = {n: v for n, v in inputs.items() if isinstance(v, torch.Tensor)}
        self._values = {n: v for n, v in inputs.items() if n not in self._constants}
        self._items = Items(calls, self.value)
        write_back_updates(module.graph)
        self.analysis = Analysis(module.graph, self._constants, inference=True)
        self._unsafe = unsafe_updates(self.analysis)
        self.refused: dict[Node, str] = {}

    def value(self, argument: Any) -> Any:
        """With a tensor or a size in place of each node."""
        return map_aggregate(argument, self._value_of)

    def _value_of(self, item: Any) -> Any:
        if isinstance(item, torch.device):
            return torch.device("cpu")
        if not isinstance(item, Node):
            return item
        if isinstance(example(item), (*SYMBOLIC, int, float)):
            return read_size(example(item), self._symbols)
        if item not in self._values:
            if item not in self._constants:
                raise _Spoilt
            self._values[item] = _as_tensor(self._constants[item])
        return self._values[item]

    def results(self) -> list[Any]:
        """The graph's, or None for one that could not be lowered."""
        (results,) = self.analysis.nodes[-1].args
        found = []
        for item in results if isinstance(results, list | tuple) else [results]:
            try:
                found.append(self.value(item))
            except _Spoilt:
                found.append(None)
        return found

    def lower(self, nodes: Sequence[Node]) -> None:
        """No call computes both one of these nodes and a later one, unless it only reads that."""
        found = layers.find_layers(self.analysis, nodes, set(self.analysis.nodes) - set(nodes))
        self._layers = {node: layer for layer in found for node in layer.nodes}
        self._siblings = {
            layer.nodes[-1]: group for group in layers.siblings_among(found) for layer in group
        }
        for node in nodes:
            if not self._depth:
                owner = self._layers.get(node)
                self._calls.nodes = tuple(item.name for item in (owner.nodes if owner else [node]))
            try:
                self._lower(node)
            except (Unsupported, _Spoilt) as reason:
                if isinstance(reason, Unsupported):
                    self.refused[node] = str(reason)
                self._stand_in(node)

    def settle(self, node: Node) -> None:
        """Has the node's value stored by now."""
        if isinstance(value := self._values.get(node), Tensor):
            self._values[node] = self._calls.stored(value)

    def _lower(self, node: Node) -> None:
        if node.op == "get_attr":
            if isinstance(data := operator.attrgetter(node.target)(self._module), torch.Tensor):
                self._constants[node] = data
        elif node in self._unsafe:
            raise Unsupported(self._unsafe[node])
        elif node in self._layers:
            if node is self._layers[node].nodes[-1] and node not in self._values:
                self._lower_layer(node, self._layers[node])
        elif node.target is branches.enter_branch:
            self._enter_branch(*node.args)
        elif node.target is branches.leave_branch:
            self._calls.conditions.pop()
        elif node.target in checks.ASSERTIONS:
            checks.require_assertion(self._calls, node, self._items.condition_of(node))
        elif node.op == "call_function" and not _tensors_in(example(node)):
            self._items.note(node)
        elif node.op == "call_function" and not self._fold(node):
            if node.target is operator.getitem:
                self._values[node] = self._in_limits(self.value(node.args[0])[node.args[1]], node)
            elif node.users:
                self._values[node] = self._in_limits(self._lower_operator(node), node)

    def _enter_branch(self, flag: Node, taken_if: bool) -> None:
        self._calls.conditions.append(terms.as_term(False))  # which stays if the flag is spoilt
        term = terms.to(terms.BOOL, self._calls.reusable(self.value(flag)).term)
        self._calls.conditions[-1] = term if taken_if else ~term

    def _stand_in(self, node: Node) -> None:
        """Lets the walk go on, so that it finds all that is unsupported at once."""
        if not _tensors_in(example(node)):
            return
        with suppress(Unsupported):
            results = self._site(node).results
            blanks = [in_memory(Memory(r.dtype, product(r.shape)), r.shape) for r in results]
            self._values[node] = blanks[0] if isinstance(example(node), torch.Tensor) else blanks

    def _site(self, node: Node, name: str = "") -> Site:
        value, results = example(node), []
        read = {
            user.args[1] for user in node.users if user.target is operator.getitem and user.users
        }
        for place, item in enumerate(value if isinstance(value, list | tuple) else [value]):
            is_read = item is value or place in read
            if item is None or (place and not is_read and item.dtype not in terms.TYPES):
                results.append(Result((), torch.float32, is_read=False))
                continue
            if item.dtype not in terms.TYPES or item.layout != torch.strided:
                raise Unsupported(f"its result is {type_name(item.dtype)}, or is not dense")
            shape = tuple(read_size(size, self._symbols) for size in item.shape)
            for size in shape:
                postfix(size)  # which refuses what a kernel cannot work out
                self._calls.dimensions.require_natural(size - 1)
            results.append(Result(shape, item.dtype, is_read))
        return Site(self._calls, name, tuple(results), node)

    def _lower_layer(self, node: Node, layer: Product) -> None:
        site = self._site(node)
        _refuse_empty([self.value(layer.x), self.value(layer.weight)])
        if group := self._siblings.get(node):
            self._calls.nodes = tuple(item.name for each in group for item in each.nodes)
            results = layers.lower_siblings(site, group, self.value)
            self._values |= {each.nodes[-1]: y for each, y in zip(group, results, strict=True)}
        else:
            self._values[node] = layers.lower_layer(site, layer, self.value)

    def _fold(self, node: Node) -> bool:
        """Works the node out with torch, if every call would find the same."""
        is_item = node.target is operator.getitem
        if not is_item and (not _is_aten(node.target) or _reads_outside(node.target)):
            return False
        if not is_item and "empty" in node.target.name():  # whose rule gives zeros in every build
            return False
        known = {}
        for item in node.all_input_nodes:
            known[item] = self._constants.get(item, example(item))
            if item not in self._constants and not isinstance(known[item], int | float):
                return False
        counts = [item.numel() for item in _tensors_in(example(node))]
        room = _MOST_FOLDED + sum(item.numel() for item in _tensors_in(list(known.values())))
        if not all(isinstance(count, int) for count in counts) or sum(counts) > room:
            return False

        def real(item: Any) -> Any:
            if not isinstance(item, Node):
                return self._value_of(item)
            return known[item].clone() if written_by(node) and item is node.args[0] else known[item]

        arguments, keywords = map_aggregate((node.args, node.kwargs), real)
        try:
            self._constants[node] = node.target(*arguments, **keywords)
        except (RuntimeError, IndexError) as error:
            cause = str(error).partition("\n")[0]
            raise Unsupported(f"torch cannot work it out from its constants: {cause}") from None
        return True

    def _lower_operator(self, node: Node) -> Any:
        target = node.target
        if not _is_aten(target) and target is not torch.ops.prims.convert_element_type.default:
            raise Unsupported("it is a custom operator, a loop, or a cond whose shapes differ")
        name = target._schema.name.partition("::")[2]
        name = name.removesuffix("_") if written_by(node) and not name.endswith("__") else name
        site = self._site(node, name)
        if 0 in site.shape and len(site.results) == 1:
            return site.computed(lambda *_: terms.rounded(site.dtype, 0))
        arguments, keywords = self._items.arguments_of(node, name), dict(self.value(node.kwargs))
        if name not in ("cat", "concat", "concatenate", "slice_scatter"):
            _refuse_empty(arguments)
        found = self._by_rule(site, target, arguments, keywords)
        if found is None:
            if written_by(node):
                target = _out_of_place(target, name)
            found = self._by_definition(site, target, arguments, keywords)
        if found is None:
            if _reads_outside(target):
                raise Unsupported("its result is random, or comes from outside the model")
            found = imported(site, target, arguments, keywords)
        if isinstance(example(node), torch.Tensor):
            return (found[0] if isinstance(found, list) else found).cast(site.dtype)
        return found

    def _by_rule(self, site: Site, target: Any, arguments: Any, keywords: Any) -> Any:
        rule = RULES.get(f"{site.name}.{target._overloadname}") or RULES.get(site.name)
        if rule is None or "out" in keywords:
            return None
        others = target._schema.arguments[len(arguments) :]
        rest = (keywords.get(item.name, item.default_value) for item in others)
        try:
            return rule(site, *arguments, *rest)
        except Declined:
            return None

    def _by_definition(self, site: Site, target: Any, arguments: Any, keywords: Any) -> Any:
        if self._depth == _DEEPEST:
            return None
        for definition in definitions_of(target, arguments, keywords, self._calls.dimensions):
            placeholders = definition.module.graph.find_nodes(op="placeholder")
            inputs = {
                node: item if getattr(item, "data", None) is None else item.data
                for node, item in zip(placeholders, definition.inputs, strict=True)
            }
            walk = Walk(self._calls, definition.module, inputs, definition.symbols, self._depth + 1)
            # Only integers that it is given can be out of range. Its own need no checks.
            self._calls.conditions.append(terms.as_term(any(map(_has_integers, definition.inputs))))
            walk.lower(walk.analysis.nodes)
            self._calls.conditions.pop()
            if not walk.refused:
                for symbol, least in definition.leasts:
                    self._calls.dimensions.raise_least(symbol, least)
                return walk.results()
        return None

    def _in_limits(self, value: Any, node: Node) -> Any:
        """Stores a tensor whose term is long, or that several nodes would each work out."""
        if not isinstance(value, Tensor):
            return value
        parts = list(terms.parts_of(value.term))
        loads = sum(part.operation == "load" for part in parts)
        readers = [user for user in node.users if _tensors_in(example(user)) or user.op == "output"]
        is_shared = len(readers) > 1 and (loads > 1 or not value.is_cheap)
        if 0 not in value.shape and (is_shared or len(parts) > _MOST_PARTS or loads > _MOST_LOADS):
            return self._calls.stored(value)
        return value


def _as_tensor(data: torch.Tensor) -> Tensor:
    return constant(data) if data.numel() else computed(tuple(data.shape), data.dtype, lambda *_: 0)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    return [item for item in leaves if isinstance(item, torch.Tensor)]


def _has_integers(value: Any) -> bool:
    return isinstance(value, Tensor) and terms.TYPES[value.dtype] == terms.INTEGER


def _refuse_empty(arguments: Sequence[Any]) -> None:
    if any(isinstance(item, Tensor) and 0 in item.shape for item in arguments):
        raise Unsupported("one of its operands is empty")


def _is_aten(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"


def _reads_outside(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in target.tags or "from_file" in target.name()


def _out_of_place(target: Any, name: str) -> Any:
    found = getattr(getattr(torch.ops.aten, name, None), target._overloadname, None)
    if found is None:
        raise Unsupported("it updates a tensor in place, and has no form that does not")
    return found
