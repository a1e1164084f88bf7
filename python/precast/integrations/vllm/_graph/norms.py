"""Replaces a residual sum and its RMSNorm, where they follow a linear layer.

The kernel leaves the sum in place of one of its terms. That term is the linear layer's result,
which nothing else holds, so no input of the graph or of one of its pieces is ever changed.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from precast._packs.pack import WeightKind
from precast._spec.dtypes import ACTIVATION_TYPES
from precast.integrations.vllm._graph.nodes import (
    LINEAR_LAYERS,
    PRODUCT,
    Editor,
    arguments_of,
    erase,
    has_rows,
    is_reshape,
    name_of,
    operands_of,
    owned,
    parameter,
)
from precast.integrations.vllm._graph.operators import NARROW_NORM, NORM
from precast.torch._graph.values import example, shape_of
from precast.torch._layout import parse_layout

NORMS = ("vllm_ir::rms_norm", "vllm_ir::fused_add_rms_norm")


class _Norm(NamedTuple):
    terms: tuple[Any, ...]
    place: Node  # in front of all that reads either result
    normed: list[Node]
    sums: list[Node]


def replace_norm(node: Node) -> bool:
    """Whether the kernel could take its place."""
    given = arguments_of(node)
    norm, weight = _read(node, given), parameter(given["weight"])
    if norm is None or weight is None or given["variance_size"] is not None:
        return False
    first, second = norm.terms
    if first is second or not (has_rows(first) and has_rows(second)):
        return False
    if shape_of(first) != shape_of(second):
        return False
    dtype = example(first).dtype
    if example(second).dtype != dtype or example(weight).dtype not in (dtype, torch.float32):
        return False
    if name_of(owned(first)) not in LINEAR_LAYERS:
        first, second = second, first
    product = owned(first)
    if name_of(product) not in LINEAR_LAYERS or shape_of(product)[-1:] != shape_of(weight):
        return False
    editor = Editor(norm.place)
    arguments = editor.rows(second), editor.rows(product), weight, given["epsilon"]
    if (reader := _narrow_reader(norm.normed)) is None:
        normed = editor.call(NORM, *arguments)
        for old in norm.normed:
            editor.replace(old, normed)
    else:
        kind = _kind_of(reader)
        results = editor.call(NARROW_NORM, *arguments, kind.activation, kind.activation_group_size)
        codes, scales = (editor.call(operator.getitem, results, index) for index in (0, 1))
        _feed(reader, x=codes, x_scale=scales, out_dtype=example(reader).dtype)
    for old in norm.sums:
        editor.replace(old, product)
    erase(*norm.normed, *norm.sums, node)
    return True


def _read(node: Node, given: dict[str, Any]) -> _Norm | None:
    if "x_residual" in given:
        if any(name_of(user) != "getitem" for user in node.users):
            return None
        normed, sums = ([u for u in node.users if u.args[1] == index] for index in (0, 1))
        return _Norm((given["x"], given["x_residual"]), node, normed, sums)
    total = given["x"]
    terms = operands_of(total, "add")
    if not terms or min(total.users) is not node:
        return None  # An earlier reader might change the sum in place.
    return _Norm(terms, total, [node], [total])


def _kind_of(product: Node) -> WeightKind:
    return parse_layout(arguments_of(product)["layout"]).kind


def _narrow_reader(normed: list[Node]) -> Node | None:
    """The matmul that alone reads the norm's result, if it would first round that to 8 bits."""
    readers = [reader for node in normed for reader in node.users]
    while len(readers) == 1 and is_reshape(readers[0]):
        readers = list(readers[0].users)
    if len(readers) != 1 or name_of(readers[0]) != PRODUCT:
        return None
    given, kind = arguments_of(readers[0]), _kind_of(readers[0])
    is_suitable = (
        ACTIVATION_TYPES[kind.activation].bits == 8
        and not (kind.group_offset or kind.ordered_columns)
        and given["x_scale"] is None
        and owned(given["x"]) is normed[0]
        and shape_of(given["x"])[1:] == shape_of(normed[0])[-1:]
    )
    return readers[0] if is_suitable else None


def _feed(product: Node, **changes: Any) -> None:
    given = arguments_of(product)
    product.args, product.kwargs = tuple((given | changes).values()), {}
    erase(given["x"])
