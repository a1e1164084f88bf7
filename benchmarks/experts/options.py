"""What batch invariance costs a layer of experts."""

from __future__ import annotations

from collections.abc import Iterator

from experts import heats
from experts.cases import LAYERS, LOADS
from records import ExpertsCase, Outcome

FORMAT = "w4a16"
NAMES = ("precast", "precast_batch_invariant")


def measure() -> Iterator[Outcome]:
    for layer in LAYERS:
        heat = [ExpertsCase(name, FORMAT, layer, *load) for load in LOADS for name in NAMES]
        yield from (message for message in heats.run(heat) if isinstance(message, Outcome))
