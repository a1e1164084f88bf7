"""Recognises RoPE as transformers writes it out: `x * cos + rotate_half(x) * sin`."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from precast.integrations.vllm._graph.nodes import name_of, operands_of
from precast.torch._graph.values import example, is_last_axis, is_tensor, shape_of

_ARRANGEMENTS = ("transpose", "unsqueeze", "expand", "getitem", "contiguous", "to", "float")


class Angles(NamedTuple):
    """The arguments of `table_of`, and the positions at which a model reads that table."""

    positions: Node
    source: Node
    factor: float = 1.0
    interleaved: bool = False


def read_written_rope(node: Any) -> tuple[Node, Angles] | None:
    """Of a rotated [1, tokens, heads, D], what it was before and how it was turned."""
    turned = _swapped(node)
    if turned is None or len(turned.users) != 1:
        return None
    whole, kept_from = None, None
    if parts := _joined(turned):  # Only a head's first elements turn.
        turned = parts[0]
        whole, kept_from, end = _sliced(parts[1])
        if end is not None or len(turned.users) != 1:
            return None
    if (terms := _terms_of(turned)) is None:
        return None
    x, cosines, sines = terms
    if whole is not None and _sliced(x) != (whole, None, kept_from):
        return None
    source, angles = _swapped(whole or x), _wave(cosines, "cos")
    if source is None or angles is None or angles != _wave(sines, "sin"):
        return None
    _, _, tokens, width = shape_of(x)
    is_by_token = shape_of(cosines) == shape_of(sines) == (1, 1, tokens, width)
    return (source, angles) if is_by_token and shape_of(x)[0] == 1 else None


def _swapped(node: Any) -> Any:
    """The tensor whose axes of tokens and heads `node` swaps."""
    is_swap = name_of(node) == "transpose" and node.args[1:] == (1, 2)
    return node.args[0] if is_swap and example(node).ndim == 4 else None


def _joined(node: Any) -> tuple[Any, ...]:
    """The two tensors that `node` joins along their last axis."""
    if name_of(node) != "cat" or len(node.args[0]) != 2:
        return ()
    axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    return tuple(node.args[0]) if is_last_axis(axis, node) else ()


def _sliced(node: Any) -> tuple[Any, Any, Any]:
    """The x, start and end of `x[..., start:end]`. Anything else gets an end that matches none."""
    match operands_of(node, "getitem"):
        case (x, (first, slice(step=None) as run)) if first is Ellipsis:
            return x, run.start, run.stop
    return None, None, node


def _terms_of(node: Any) -> tuple[Node, Any, Any] | None:
    """The x, cos and sin of the sum."""
    match [operands_of(term, "mul") for term in operands_of(node, "add")]:
        case [(x, cosines), (swapped, sines)] if is_tensor(x) and (halves := _joined(swapped)):
            half = shape_of(x)[-1] // 2
            is_swapped = (
                name_of(halves[0]) == "neg"
                and _sliced(halves[0].args[0]) == (x, half, None)
                and _sliced(halves[1]) == (x, None, half)
            )
            return (x, cosines, sines) if is_swapped else None
    return None


def _wave(node: Any, function: str) -> Angles | None:
    """Reads `function(cat([angles, angles])) * factor`, where the angles are an outer product."""
    factor, node = 1.0, _unarranged(node, may_round=True)
    match operands_of(node, "mul"):
        case (wave, int() | float() as number):
            factor, node = float(number), wave
    if name_of(node) != function:
        return None
    halves = _joined(_unarranged(node.args[0]))
    if not halves or halves[0] is not halves[1]:
        return None
    product = _unarranged(halves[0])
    factors = operands_of(product, "matmul") or operands_of(product, "mul")
    inputs = [x for x in map(_unarranged, factors) if name_of(x) == "placeholder" and is_tensor(x)]
    if len(inputs) != 2:
        return None
    positions, speeds = sorted(inputs, key=lambda x: example(x).is_floating_point())
    is_outer = (
        example(positions).dtype in (torch.int32, torch.int64)
        and example(product).dtype == torch.float32
        and shape_of(speeds) == shape_of(halves[0])[-1:]
        and _sizes(positions).total() == 1
        and _sizes(product) == _sizes(positions) + _sizes(speeds)
    )
    return Angles(positions, speeds, factor) if is_outer else None


def _unarranged(node: Any, may_round: bool = False) -> Any:
    """Skips all that moves axes, adds axes of size 1, or converts to a float.

    The number of tokens is a symbol, so a size tells which axis is which afterwards.
    """
    while name_of(node) in _ARRANGEMENTS and is_tensor(node) and is_tensor(node.args[0]):
        result, inner = example(node), node.args[0]
        is_exact = result.dtype in (torch.float32, example(inner).dtype)
        if not (is_exact or (may_round and result.is_floating_point())):
            break
        if _sizes(node) != _sizes(inner) or (name_of(node) == "getitem" and _picks(node.args[1])):
            break
        node = inner
    return node


def _picks(index: Any) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    return not all(entry in (None, Ellipsis, slice(None)) for entry in entries)


def _sizes(node: Node) -> Counter[Any]:
    return Counter(size for size in shape_of(node) if size != 1)
