"""The shapes of a model's linear layers and experts on each of several GPUs."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import LARGEST_SIZE
from precast_build.operators.moe.catalog import Layer, read_layer
from precast_build.spec.decoders import Experts, Shape, Uneven, share_of_experts

_MOST_SUGGESTED_GPUS = 1024


class Layers(Protocol):
    def shapes(self, world: int) -> list[Shape]:
        """Each linear layer's shape on one of `world` GPUs, or else it raises `Uneven`."""

    @property
    def experts(self) -> tuple[Experts, ...]:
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


def _cut(layers: Layers, world: int) -> Share:
    shapes = layers.shapes(world)
    return Share(shapes, [Layer(*share_of_experts(layer, world)) for layer in layers.experts])


def _splits(layers: Layers, world: int) -> bool:
    try:
        _cut(layers, world)
    except Uneven:
        return False
    return True
