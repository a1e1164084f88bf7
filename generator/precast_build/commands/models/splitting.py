"""The shapes of a model's linear layers and experts on each of several GPUs."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import LARGEST_SIZE
from precast_build.operators.moe.catalog import Layer, read_layer

_MOST_SUGGESTED_GPUS = 1024

Shape = tuple[int, int]  # (N, K)


class Uneven(Exception):
    """Why a number of GPUs cannot share a model, in words that follow the number."""


class Layers(Protocol):
    def shapes(self, world: int) -> list[Shape]:
        """Each linear layer's shape on one of `world` GPUs, or else it raises `Uneven`."""

    @property
    def experts(self) -> tuple[Layer, ...]:
        """Its distinct layers of experts, uncut."""


class Share(NamedTuple):
    """What one GPU holds of a model."""

    shapes: list[Shape]
    experts: list[Layer]


def share_on(layers: Layers, world: int) -> Share:
    try:
        own = _cut(layers, world)
    except Uneven as obstacle:
        valid = [str(n) for n in range(1, _MOST_SUGGESTED_GPUS + 1) if _splits(layers, n)]
        raise BuildError(f"--tp {world} {obstacle}. Valid: {', '.join(valid)}") from None
    for n, k in own.shapes:
        if max(n, k) > LARGEST_SIZE:
            raise BuildError(f"the layer [{n}, {k}] exceeds the largest size, {LARGEST_SIZE}")
    for layer in own.experts:
        read_layer(layer.written(), "the experts' layer")  # which refuses what a catalog would
    return own


def share(size: int, world: int, name: str) -> int:
    """One GPU's part of `size`, which an error calls `name`."""
    if size % world:
        raise Uneven(f"does not divide {name}")
    return size // world


def share_of_kv_heads(heads: int, world: int) -> int:
    """One GPU's key-value heads. A head is replicated, never cut."""
    if heads % world and world % heads:
        raise Uneven(f"neither divides nor is a multiple of the {heads} key-value heads")
    return max(heads // world, 1)


def _cut(layers: Layers, world: int) -> Share:
    """Every GPU holds a part of every expert."""
    shapes = layers.shapes(world)
    experts = [
        layer._replace(inner=share(layer.inner, world, f"the experts' inner size {layer.inner}"))
        for layer in layers.experts
    ]
    return Share(shapes, experts)


def _splits(layers: Layers, world: int) -> bool:
    try:
        _cut(layers, world)
    except Uneven:
        return False
    return True
