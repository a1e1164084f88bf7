"""Opens torch's attention layers, which Dynamo records as one node and torch.export as their parts.

The matcher would otherwise find their linear layers in a program, and none of them when compiling.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from precast.torch._graph.values import example, is_tensor

_KEY_PADDING = 1  # the fused layer's `mask_type` for a mask of [batch, keys]


def expand_layers(graph: Graph) -> None:
    # The parts are traced under the caller's autocast, which such a region would change.
    if any(node.target is torch.amp.autocast_mode._enter_autocast for node in graph.nodes):
        return
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target in _DEFINITIONS and _is_plain(node):
            _expand(node, _DEFINITIONS[node.target])


def _is_plain(node: Node) -> bool:
    result = example(node)
    inputs = [example(item) for item in node.all_input_nodes if is_tensor(item)]
    return not (result[0] if isinstance(result, tuple) else result).requires_grad and all(
        type(value) is FakeTensor and not value.is_nested for value in inputs
    )


def _expand(node: Node, definition: Callable[..., Any]) -> None:
    graph, inputs = node.graph, node.all_input_nodes

    def call(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        return definition(*arguments, **keywords)

    with example(next(filter(is_tensor, inputs))).fake_mode, torch.no_grad():
        parts = make_fx(call, pre_dispatch=True)(*map(example, inputs)).graph
    copies = dict(zip(parts.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(node):
        results: Any = graph.graph_copy(parts, copies)
    if isinstance(results, Node):
        node.replace_all_uses_with(results)
    for user in list(node.users):  # each takes one of a pair
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(node)


def _encoder_layer(x: Tensor, width: int, heads: int, *parameters: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`, in the steps of its ordinary path."""
    qkv, projection = parameters[0:2], parameters[2:4]
    uses_gelu, norms_first, eps = parameters[4:7]
    first_norm, second_norm, up, down = (parameters[at : at + 2] for at in range(7, 15, 2))
    mask, mask_type = parameters[15:]
    options: dict[str, Any] = {"training": False, "need_weights": False}
    if mask is not None:  # the fast path takes any number but 0 as a ban
        mask = mask.bool()
        name = "key_padding_mask" if mask_type == _KEY_PADDING else "attn_mask"
        options[name] = mask.flatten(0, 1) if mask.ndim == 4 else mask

    def attend(h: Tensor) -> Tensor:
        h = h.transpose(0, 1)
        arguments: Any = (h, h, h, width, heads, *qkv, None, None, False, 0.0, *projection)
        return functional.multi_head_attention_forward(*arguments, **options)[0].transpose(0, 1)

    def feed_forward(h: Tensor) -> Tensor:
        function = functional.gelu if uses_gelu else functional.relu
        return functional.linear(function(functional.linear(h, *up)), *down)

    for block, (scale, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, eps)
    return x.contiguous()


_DEFINITIONS: dict[Any, Callable[..., Any]] = {
    functional.multi_head_attention_forward: functional.multi_head_attention_forward,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
}
