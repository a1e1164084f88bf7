"""A number from `tensor.item()` stays on the device, as a tensor without axes.

It may be an operand of arithmetic, but no size or index, since those are known before a call runs.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from precast.torch._graph.lowering import checks, terms
from precast.torch._graph.lowering.calls import Calls
from precast.torch._graph.lowering.sizes import Unsupported
from precast.torch._graph.lowering.tensors import Tensor

_READERS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **{item: item for item in (operator.add, operator.sub, operator.mul, operator.truediv)},
    **{item: item for item in _ORDERS},
    **{item: item for item in (operator.and_, operator.or_)},
    operator.eq: lambda left, right: terms.apply("equal", left, right),
    operator.ne: lambda left, right: ~terms.apply("equal", left, right),
    torch.sym_ite: terms.where,
    torch.sym_not: operator.invert,
    operator.neg: lambda term: term * -1,
    torch.sym_float: lambda term: terms.to(terms.FLOAT, term),
}
_DTYPES = {terms.FLOAT: torch.float32, terms.BOOL: torch.bool}
# The places among an operator's arguments where its rule takes a tensor for a number.
_OPERANDS = {
    **dict.fromkeys(("add", "sub", "rsub", "mul", "div", "pow"), (0, 1)),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "clamp_min", "clamp_max"), (1,)),
    **dict.fromkeys(("fill", "full", "full_like"), (1,)),
    **dict.fromkeys(("clamp", "where", "masked_fill"), (1, 2)),
    "scalar_tensor": (0,),
}


class Items:
    def __init__(self, calls: Calls, read: Callable[[Any], Any]) -> None:
        """`read` gives the value of any other argument."""
        self._calls, self._read = calls, read
        self._known: dict[Node, Tensor] = {}
        self._of_items: set[Node] = set()  # those, and any number that is worked out from them

    def note(self, node: Node) -> None:
        """Takes the node's value, if that is such a number."""
        if node.target in _READERS or self._of_items.intersection(node.all_input_nodes):
            self._of_items.add(node)
        if node.target in _READERS:
            self._known[node] = self._calls.reshaped(self._read(node.args[0]), ())
        elif node.target in _ARITHMETIC and any(n in self._known for n in node.all_input_nodes):
            if node.target is operator.truediv and node.args[1] in self._known:
                checks.require_divisor(self._calls, self._known[node.args[1]])
            values = (
                _in_float32(self._value(item), node.target, place)
                for place, item in enumerate(node.args)
            )
            term = _ARITHMETIC[node.target](
                *(item.term if isinstance(item, Tensor) else terms.as_term(item) for item in values)
            )
            self._known[node] = Tensor(_DTYPES.get(term.type, torch.int64), (), term)

    def arguments_of(self, node: Node, name: str) -> tuple[Any, ...]:
        places = _OPERANDS.get(name, ())
        return tuple(
            self._value(item) if place in places else self._read(item)
            for place, item in enumerate(node.args)
        )

    def condition_of(self, assertion: Node) -> Any:
        condition = assertion.args[0]
        if condition in self._known:
            return self._known[condition]
        # Tracing took the assertion for granted, so the condition's own example may be True.
        if condition in self._of_items:
            raise Unsupported("no kernel can work out its condition: assert that of a tensor")
        try:
            return self._read(condition)
        except Unsupported:  # The operator whose size depends on values is refused already.
            return True

    def _value(self, item: Any) -> Any:
        is_known = isinstance(item, Node) and item in self._known
        return self._known[item] if is_known else self._read(item)


def _in_float32(value: Any, function: Any, place: int) -> Any:
    """Python compares in float64. So a bound is rounded to the side that keeps every answer."""
    if not isinstance(value, float) or function not in _ORDERS:
        return value
    rounds_up = (function in (operator.lt, operator.ge)) == (place == 1)
    near = torch.tensor(value, dtype=torch.float32)
    if near.item() != value and (near.item() < value) == rounds_up:
        near = near.nextafter(torch.tensor(math.inf if rounds_up else -math.inf))
    return near.item()
