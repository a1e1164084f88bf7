"""What each node of a graph reads, writes and shares, which decides what may be fused or moved."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from precast.torch._graph.operators import (
    ATTENTION,
    BINARY,
    NORMS,
    QUANTIZED,
    REDUCTIONS,
    UNARY,
    read_operator,
)
from precast.torch._graph.values import FLOATS, example, is_tensor, type_name

# These return new memory, and the same values whatever the strides of their inputs.
ANY_LAYOUT = frozenset(
    (
        *(*UNARY, *BINARY, *REDUCTIONS, *NORMS, "pow", "clamp", "cast", "cat", "clone"),
        *("linear", "matmul", "addmm", "conv2d", "conv_transpose2d", QUANTIZED, "batch_norm"),
        *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate", "pad"),
        *("upsample_nearest2d", "upsample_bilinear2d"),
        *("leaky_relu", "hardsigmoid", "elu", "mish", "prelu", "softplus"),
    )
)
_NEW_MEMORY = ANY_LAYOUT | {ATTENTION, "embedding"}
SAME_VALUES = ("identity", "contiguous", "clone")


def _memory_of(node: Node) -> StorageWeakRef:
    return StorageWeakRef(example(node).untyped_storage())


class Analysis:
    """Simplifies the graph a little too, without changing what it does."""

    def __init__(self, graph: Graph, weights: Collection[Node], *, inference: bool = False) -> None:
        """`weights` are the inputs that are parameters or buffers."""
        self.operators = {node: read_operator(node) for node in graph.nodes}
        for node, found in list(self.operators.items()):
            if found.name == "_assert_tensor_metadata":  # tracing has checked it
                graph.erase_node(node)
                del self.operators[node]
        self.nodes = list(self.operators)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self._inference = inference
        self._read_updates_through_their_results()
        # A node may move within its stretch, since nothing there has an effect that others see.
        self.stretch, count = {}, 0
        for node in self.nodes:
            count += self.has_effect(node)
            self.stretch[node] = count
        self.written: set[Node] = set()  # whose memory may be changed later
        self.returned: set[Node] = set()  # whose memory may leave the graph
        self._follow_memory()
        self.constants = set(weights) - self.written
        # Dynamo's nodes share one example with such an update, so it shows only the last shape.
        self._reshaped = {id(example(node)) for node in self.nodes if self.operators[node].reshapes}

    def has_effect(self, node: Node) -> bool:
        found = self.operators[node]
        return found.has_other_effects or (found.in_place and not self._is_private(found.input))

    def is_described(self, node: Node) -> bool:
        """Whether its example is a plain tensor with the shape and strides that it will have."""
        value = example(node)
        return (
            type(value) is FakeTensor
            and value.layout == torch.strided
            and id(value) not in self._reshaped
        )

    def may_change(self, node: Node) -> bool:
        """Whether the graph may write to its memory, under this name or any other."""
        return not self.is_described(node) or _memory_of(node) in self._changing_memory

    @functools.cached_property
    def _changing_memory(self) -> set[StorageWeakRef]:
        def memory_of(nodes: Iterable[Node]) -> set[StorageWeakRef]:
            plain = (node for node in nodes if type(example(node)) is FakeTensor)
            return {_memory_of(node) for node in plain if example(node).layout == torch.strided}

        written = memory_of(self.written)
        inputs = memory_of(node for node in self.nodes if node.op == "placeholder")
        # A later call may pass views of one tensor, though the traced one did not.
        return written if written.isdisjoint(inputs) else written | inputs

    def obstacle(self, node: Node, *, any_dtype: bool = False) -> str | None:
        """Why no partition may hold this node, whatever its operator."""
        if self.operators[node].has_other_effects:
            return "it is unknown, or changes state as modules in training mode do"
        if self.has_effect(node):
            return "it updates a tensor that is read elsewhere"
        tensors = [node, *filter(is_tensor, node.all_input_nodes)]
        if not all(map(self.is_described, tensors)):
            return "it works on a tensor that is not plain, or that is reshaped in place"
        result = example(node)
        if result.requires_grad and not self._inference:
            return "its result needs a gradient: call it under torch.no_grad()"
        for value in map(example, tensors):
            if value.device != result.device:
                return "its tensors are on several devices"
            if value.dtype not in FLOATS and not any_dtype:
                return f"it works on {type_name(value.dtype)}"
        return None

    def _read_updates_through_their_results(self) -> None:
        """After a bare `y.relu_()`, Dynamo goes on reading `y`, and torch.export the result."""
        for node in self.nodes:
            found = self.operators[node]
            if found.in_place and found.name in ANY_LAYOUT:
                for user in list(found.input.users):
                    if self.position[user] > self.position[node]:
                        user.replace_input_with(found.input, node)
                        self.operators[user] = read_operator(user)

    def _is_private(self, node: Node) -> bool:
        """Whether its one user is the only way to reach its memory."""
        found = self.operators[node]
        if len(node.users) != 1 or found.has_other_effects:
            return False
        if found.in_place or found.name == "identity":
            return self._is_private(found.input)
        return found.name in _NEW_MEMORY

    def _follow_memory(self) -> None:
        for node in reversed(self.nodes):
            found = self.operators[node]
            shared = node.all_input_nodes
            if found.has_other_effects:
                self.written.update(shared)
            elif found.in_place:
                shared = [found.input]
                if self.has_effect(node):
                    self.written.update(shared)
            elif found.name in _NEW_MEMORY:
                continue
            if node in self.written:
                self.written.update(shared)
            if node in self.returned or node.op == "output":
                self.returned.update(shared)
