"""Lowers the products that the backend's matcher finds, with their norms and epilogues."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from precast.torch._graph.analysis import Analysis
from precast.torch._graph.lowering import products
from precast.torch._graph.lowering.reductions import folded_norm
from precast.torch._graph.lowering.rules import Site
from precast.torch._graph.lowering.tensors import Tensor, constant
from precast.torch._graph.product_tasks import BatchProduct, Convolution, Linear, Product
from precast.torch._graph.products import match_product
from precast.torch._graph.tasks import Unfit

Read = Callable[[Any], Any]  # gives the value of a node, or of an argument with nodes in it

_DENSE = (Linear, Convolution, BatchProduct)  # The rules fuse more around a grouped convolution.
_ALIGNED_ROWS = 8  # of a weight, so that its part of a joint result is aligned


def find_layers(analysis: Analysis, nodes: Sequence[Node], others: Set[Node]) -> list[Product]:
    """Among `nodes`. An epilogue takes none of the `others`."""
    layers: list[Product] = []
    taken = set(others)
    for node in nodes:
        with suppress(Unfit):  # A rule then lowers the product by itself.
            layer = None if node in taken else match_product(node, analysis, taken)
            if layer and type(layer) in _DENSE and _has_known_norm(layer):
                layers.append(layer)
                taken.update(layer.nodes)
    return layers


def _has_known_norm(layer: Product) -> bool:
    return layer.norm is None or layer.bias is None or layer.bias in layer.constants


def siblings_among(layers: Sequence[Product]) -> list[list[Product]]:
    """Plain linear layers with one input, such as those for q, k and v. One call serves them."""
    groups: dict[Any, list[Product]] = defaultdict(list)
    for layer in layers:
        if not isinstance(layer, Linear) or layer.norm:
            continue
        is_plain = layer.function == layer.role == "none"
        is_known = all(item in layer.constants for item in (layer.weight, layer.bias) if item)
        rows = layer.weight.meta["val"].shape[layer.is_transposed]
        if is_plain and is_known and rows % _ALIGNED_ROWS == 0:
            groups[layer.x, layer.dtype].append(layer)
    return [group for group in groups.values() if len(group) > 1]


def _weight_of(layer: Product, read: Read) -> Tensor:
    weight: Tensor = read(layer.weight)
    return weight.transposed() if isinstance(layer, Linear) and layer.is_transposed else weight


def lower_siblings(site: Site, layers: Sequence[Product], read: Read) -> list[Tensor]:
    weights: list[Any] = [_weight_of(layer, read).data for layer in layers]
    biases = [
        read(layer.bias).data.float() if layer.bias else torch.zeros(len(weight))
        for layer, weight in zip(layers, weights, strict=True)
    ]
    bias = constant(torch.cat(biases)) if any(layer.bias for layer in layers) else None
    weight = constant(torch.cat(weights))
    site = products.resized(site, (*site.shape[:-1], weight.shape[0]))
    joint = products.linear(site, read(layers[0].x), weight, products.Epilogue(bias))
    counts = [len(item) for item in weights]
    return [joint.sliced(-1, sum(counts[:place]), count) for place, count in enumerate(counts)]


def lower_layer(site: Site, layer: Product, read: Read) -> Tensor:
    x, weight = read(layer.x), _weight_of(layer, read)
    epilogue = products.Epilogue(read(layer.bias), layer.function, layer.role, read(layer.operand))
    if layer.norm:
        parts = [item and item.data for item in read(layer.norm.tensors)]
        factor, addend = folded_norm(parts, layer.norm.eps)
        if epilogue.bias:
            addend = addend + factor * epilogue.bias.data
        scaled = weight.data * factor.view(-1, *[1] * (weight.rank - 1))
        weight, epilogue = constant(scaled.to(site.dtype)), replace(epilogue, bias=constant(addend))
    if isinstance(layer, Convolution):
        sizes = {key: read(value) for key, value in layer.window.items()}
        return products.convolve(site, x, weight, products.window_of(weight, **sizes), epilogue)
    if isinstance(layer, Linear):
        return products.linear(site, x, weight, epilogue)
    return products.matmul(site, x, weight, epilogue)
