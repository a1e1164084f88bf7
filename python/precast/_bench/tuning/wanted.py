"""A layer that a user wants tuned, and the problems that it sets for the pack that would run it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from precast._driver import Device
from precast._operators.matmul.kernel_weight import for_kernels
from precast._operators.matmul.operands import random_weight
from precast._operators.matmul.preparation import packs_in_use
from precast._operators.moe.function import Function
from precast._operators.moe.layer import Settings
from precast._operators.moe.site import best_offer
from precast._operators.moe.stacks import Traits
from precast._packs.pack import Pack, WeightKind
from precast._packs.tuned import Line
from precast._spec.decoders import Experts, Shape
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.experts import MOST_EXPERTS
from precast._weights.parts import Parts

USUAL_M = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
USUAL_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)  # for experts
_MOST_SEQUENCES = 64  # The head sees one token of each.
_LONGEST_SIDE, _TALLEST_BLOCK = 2**20, 1024


class Layer(NamedTuple):
    # The first that has kernels is tuned. Their own N and K mean nothing.
    kinds: tuple[WeightKind, ...]
    shape: Shape | Experts
    dtype: str  # the model's float type
    is_head: bool = False


def kind_of(dtype: str, group_size: int | None, activation: str) -> WeightKind:
    return WeightKind(dtype, group_size, activation, n=1, k=1)


def dense(dtype: str) -> WeightKind:
    return kind_of("dense", None, dtype)


def problems_of(
    layer: Layer, batches: Sequence[int] | None, device: Device
) -> tuple[Pack, list[Line]]:
    """Each is the start of a line of results. Raises UnsupportedError if no pack can tune it."""
    if max(layer.shape) > _LONGEST_SIDE:
        raise InputError(
            f"a layer has the size {max(layer.shape)}, and the most that is tuned is "
            f"{_LONGEST_SIDE}: check the config or --shape"
        )
    problems = _expert_problems if isinstance(layer.shape, Experts) else _matmul_problems
    for kind in layer.kinds[:-1]:
        with suppress(UnsupportedError):
            return problems(layer, kind, batches, device)
    return problems(layer, layer.kinds[-1], batches, device)


def _sample(kind: WeightKind, k: int) -> Parts:
    """A few rows of such a weight, from which the loaders' own code can choose its kernels."""
    height = min(kind.block_rows, _TALLEST_BLOCK)
    rows = replace(kind, n=2 * height, k=k, block_rows=height)
    return random_weight(rows, np.random.default_rng(0))


def _matmul_problems(
    layer: Layer, kind: WeightKind, batches: Sequence[int] | None, device: Device
) -> tuple[Pack, list[Line]]:
    n, k = layer.shape[:2]
    request = replace(kind, n=n, k=k)
    pack, kind, _ = for_kernels(_sample(kind, k), request, packs_in_use(), device.ordinal)
    family = pack.family(kind, device.ordinal)
    if "sources" not in family:
        raise UnsupportedError(
            f"{pack.label} is from an earlier precast-build, and cannot be tuned: build it again"
        )
    weight = {name: family[name] for name in ("architecture", "format")}
    weight |= {"n": n, "k": kind.ordered_columns or k}
    sizes = (m for m in batches or USUAL_M if not layer.is_head or m <= _MOST_SEQUENCES)
    return pack, [weight | {"m": m} for m in sizes]


def _expert_problems(
    layer: Layer, kind: WeightKind, batches: Sequence[int] | None, device: Device
) -> tuple[Pack, list[Line]]:
    stack = Experts(*layer.shape)
    if not stack.top_k <= stack.experts <= MOST_EXPERTS:
        raise UnsupportedError(
            f"a layer takes {stack.top_k} of {stack.experts} experts for a token, and the kernels "
            f"take some or all of at most {MOST_EXPERTS}: check the config"
        )
    settings = Settings(
        experts=stack.experts,
        hidden=stack.hidden,
        inner=stack.inner,
        is_gated=stack.gated,
        function=Function(),
        weights_on_input=False,
        activation=kind.activation,
        activation_group_size=kind.activation_group_size,
        batch_invariant=False,
    )
    traits = Traits.of(_sample(kind, stack.hidden))
    if stack.inner % kind.block_rows:  # A cut inside a block needs a scale for each row.
        traits = traits._replace(block_rows=1)
    offer = best_offer(settings, {traits}, device)
    rows = offer.rows(device)
    dtype = kind.activation if kind.activation in HALF_TYPES else layer.dtype
    if (row := next((row for row in rows if row.identity["dtype"] == dtype), None)) is None:
        raise UnsupportedError(
            f"the experts of {offer.format} take no x of {dtype}: give --dtype "
            f"{rows[0].identity['dtype']}, or build a pack whose table of experts has that type"
        )
    common = {"architecture": row.row.architecture, "routine": row.identity}
    case = stack._asdict() | {"gated": int(stack.gated)}
    sizes = batches or USUAL_TOKENS
    return offer.pack, [common | {"case": case | {"tokens": tokens}} for tokens in sizes]
