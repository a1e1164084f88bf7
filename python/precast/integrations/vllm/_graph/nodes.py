"""Reads and edits Dynamo's graph. Each reader takes any argument of a node, tensor or not."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from precast.torch._graph.values import example, is_tensor, shape_of

PRODUCT = "precast::matmul"
LINEAR_LAYERS = (PRODUCT, "linear", "vllm::cuda_skinny_unquantized_gemm")
HALVES = (torch.float16, torch.bfloat16)
_RESHAPES = ("view", "reshape", "flatten", "contiguous", "_get_data_attr")


def name_of(node: Any) -> str:
    """A function's or a method's name, such as "add", or an operator's, with its namespace."""
    if not isinstance(node, Node):
        return ""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return str(node.op)
    if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(_schema_of(node).name)
    return str(getattr(node.target, "__name__", ""))


def _schema_of(node: Node) -> Any:
    return getattr(node.target, "default", node.target)._schema


def arguments_of(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, in order and with the defaults."""
    parameters = _schema_of(node).arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def operands_of(node: Any, name: str) -> tuple[Any, ...]:
    """The two operands of such a call, or else nothing."""
    is_plain = name_of(node) == name and len(node.args) == 2 and not node.kwargs
    return tuple(node.args) if is_plain else ()


def is_reshape(node: Any) -> bool:
    """Outside training, dropout counts as one too."""
    if name_of(node) == "dropout":
        return node.args[2:3] == (False,) or node.kwargs.get("training") is False
    return name_of(node) in _RESHAPES and example(node).dtype == example(node.args[0]).dtype


def unshaped(node: Any) -> Any:
    """The tensor of which `node` is at most another shape."""
    while is_reshape(node):
        node = node.args[0]
    return node


def owned(node: Any) -> Any:
    """The same, but None unless one node alone reads that tensor, in any of those shapes."""
    while is_tensor(node) and len(node.users) == 1:
        if not is_reshape(node):
            return node
        node = node.args[0]
    return None


def parameter(node: Any) -> Node | None:
    """The graph's input, if `node` is one. A weight that the graph computes is not."""
    found = unshaped(node)
    is_input = name_of(found) == "placeholder" and shape_of(found) == shape_of(node)
    return found if is_input else None


def has_rows(node: Any) -> bool:
    """Whether it is a 16-bit tensor with a fixed last axis, and at most one that varies."""
    if not is_tensor(node) or example(node).dtype not in HALVES or not shape_of(node):
        return False
    varying = [size for size in shape_of(node) if not isinstance(size, int)]
    return isinstance(shape_of(node)[-1], int) and len(varying) <= 1


class Editor:
    """Adds nodes in front of `place`, each with the example value that vLLM needs of it."""

    def __init__(self, place: Node) -> None:
        inputs = filter(is_tensor, place.all_input_nodes)
        self._place, self._fake_mode = place, example(next(inputs)).fake_mode

    def call(self, target: Any, *arguments: Any) -> Node:
        values = map_arg(arguments, example)
        with self._place.graph.inserting_before(self._place), self._fake_mode:
            if isinstance(target, str):
                node = self._place.graph.call_method(target, arguments)
                node.meta["example_value"] = getattr(values[0], target)(*values[1:])
            else:
                node = self._place.graph.call_function(target, arguments)
                node.meta["example_value"] = target(*values)
        return node

    def reshaped(self, node: Node, like: Node) -> Node:
        if shape_of(node) == shape_of(like):
            return node
        sizes = (size if isinstance(size, int) else -1 for size in shape_of(like))
        return self.call("reshape", node, *sizes)

    def rows(self, node: Node) -> Node:
        """As a matrix."""
        shape = shape_of(node)
        return node if len(shape) == 2 else self.call("reshape", node, -1, shape[-1])

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(self.reshaped(new, old))


def erase(*nodes: Node) -> None:
    """Removes those that are unused, and all that only they used, which must have no effects.

    fx's own search for dead code would take vLLM's attention too, since that returns nothing.
    """
    for node in nodes:
        if not node.users and not node._erased and node.op != "placeholder":
            inputs = node.all_input_nodes
            node.graph.erase_node(node)
            erase(*inputs)
