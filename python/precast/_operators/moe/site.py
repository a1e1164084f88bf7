"""Chooses a layer's kernels on one GPU, and lays its weights out for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from precast import _driver
from precast._operators.matmul.kernel_weight import lay_out
from precast._operators.matmul.preparation import packs_in_use
from precast._operators.moe.layer import Layer, Projection, Settings
from precast._operators.moe.stacks import Stack, Traits, can_hold, coding_of
from precast._operators.named.call import Operator, operator_in
from precast._packs.installed import precedence
from precast._packs.operators import PackedOperator, operators_for
from precast._packs.pack import Pack, WeightKind, shared_site
from precast._spec.errors import UnsupportedError
from precast._spec.experts import KIND, MATRIX_ALIGNMENT
from precast._spec.expression import round_up
from precast._spec.weight_types import KERNEL_WEIGHT_TYPES

STORED = ("gate_up", "down", "gate_up_bias", "down_bias")  # the operands that a layer holds
_SCALE_BITS, _ZERO_BITS = 16, 8  # about what a group's terms take, once prepared


class Offer(NamedTuple):
    """One format of one pack's experts."""

    pack: Pack
    format: str

    @property
    def kernels(self) -> WeightKind:
        return self.pack.kind(self.format, 1, 1)

    def rows(self, device: _driver.Device) -> list[PackedOperator]:
        """One for each type of x."""
        rows = _rows_of(self.pack, device)
        return [row for row in rows if row.identity["format"] == self.format]


class Site:
    """A layer's kernels on one GPU. It holds no weights.

    A caller that lays the weights out itself may give projections that hold only their samples.
    """

    def __init__(self, layer: Layer, ordinal: int, offer: Offer | None = None) -> None:
        self.settings, self.ordinal = layer.settings, ordinal
        samples = {item.name: item.samples() for item in (layer.gate_up, layer.down)}
        traits = {Traits.of(m) for experts in samples.values() for item in experts for m in item}
        self.offer = offer or best_offer(layer.settings, traits, _driver.device(ordinal))
        self.stacks = {name: Stack(self.offer.kernels, samples[name]) for name in samples}
        self.plans = {
            name: shared_site(self.offer.pack, stack.kind, ordinal).plan
            for name, stack in self.stacks.items()
        }
        # The type and the shape of each operand that the layer holds.
        self.layouts = {name: ("float32", bias.shape) for name, bias in layer.biases().items()}
        for projection in (layer.gate_up, layer.down):
            count = layer.settings.experts * (1 + projection.is_gated)
            size = round_up(self.plans[projection.name].prepared_bytes(), MATRIX_ALIGNMENT)
            self.layouts[projection.name] = ("uint8", (count, size))

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """Those of the operator's that no call changes."""
        settings = self.settings
        sizes = _listed_sizes(settings) | {"invariant": int(settings.batch_invariant)}
        for columns, stack in zip(("hidden", "inner"), self.stacks.values(), strict=True):
            sizes[f"{columns}_padding"] = stack.positions - stack.kind.k
            sizes[f"{columns}_ordered"] = int(stack.kind.ordered_columns > 0)
        return sizes

    @functools.cached_property
    def operator(self) -> Operator:
        return operator_in(self.offer.pack, KIND, {"format": self.offer.format, **self.sizes})

    def lay_out(self, layer: Layer, addresses: Mapping[str, int], stream: _driver.Stream) -> None:
        """Fills the memory of each of `layouts`, and waits for that."""
        for name, bias in layer.biases().items():
            stream.upload(addresses[name], bias)
        for projection in (layer.gate_up, layer.down):
            self._lay_out_stack(projection, addresses[projection.name], stream)

    def _lay_out_stack(self, projection: Projection, target: int, stream: _driver.Stream) -> None:
        """One matrix after another passes through the same buffers, in the stream's order."""
        name, device = projection.name, _driver.device(self.ordinal)
        staging: dict[tuple[str, int], _driver.Buffer] = {}
        try:
            for expert in range(projection.count):
                for matrix in projection.of_expert(expert):
                    arrays, addresses = self.stacks[name].arrays_of(matrix), {}
                    for part, array in arrays.items():
                        if (part, array.nbytes) not in staging:
                            staging[part, array.nbytes] = _driver.Buffer(device, array.nbytes)
                        addresses[part] = staging[part, array.nbytes].address
                        stream.upload(addresses[part], array)
                    lay_out(self.plans[name], arrays, addresses, target, stream.handle)
                    target += self.layouts[name][1][1]
        finally:
            stream.synchronize()


def _rows_of(pack: Pack, device: _driver.Device) -> list[PackedOperator]:
    return [row for row in operators_for(pack, device) if row.signature.kind == KIND]


def _listed_sizes(settings: Settings) -> dict[str, int]:
    sizes = {"experts": settings.experts, "hidden": settings.hidden, "inner": settings.inner}
    return sizes | {"gated": int(settings.is_gated)}


def best_offer(settings: Settings, traits: set[Traits], device: _driver.Device) -> Offer:
    """Of the formats that hold the weights in the least memory, the first in precedence."""
    packs = packs_in_use()
    offers = [Offer(p, row.identity["format"]) for p in packs for row in _rows_of(p, device)]
    able = [offer for offer in dict.fromkeys(offers) if _serves(offer.kernels, settings, traits)]
    if not able:
        raise UnsupportedError(_refusal(settings, traits, offers, device))
    least = min(_waste(offer.kernels) for offer in able)
    leanest = {offer.pack: offer for offer in able if _waste(offer.kernels) == least}

    def distance(pack: Pack) -> float:
        rows = leanest[pack].rows(device) if pack in leanest else []
        sizes = _listed_sizes(settings)
        return min((row.distance_to_catalog(sizes) for row in rows), default=math.inf)

    return next(leanest[pack] for pack in precedence(packs, distance) if pack in leanest)


def _serves(kernels: WeightKind, settings: Settings, traits: set[Traits]) -> bool:
    activation = settings.activation, settings.activation_group_size
    if (kernels.activation, kernels.activation_group_size) != activation:
        return False
    return all(can_hold(kernels, matrix) for matrix in traits)


def _waste(kernels: WeightKind) -> float:
    """The bits of terms for each weight."""
    bits = _SCALE_BITS + _ZERO_BITS * KERNEL_WEIGHT_TYPES[kernels.dtype].zeros
    return bits / (kernels.group_size or 2**20) / kernels.block_rows


def _refusal(
    settings: Settings, traits: set[Traits], offers: list[Offer], device: _driver.Device
) -> str:
    def text(matrix: Traits) -> str:
        return f"{matrix.dtype}_{f'g{matrix.group_size}' if matrix.group_size else 'channel'}"

    weights = " and ".join(sorted(set(map(text, traits))))
    if len({coding_of(matrix.dtype) for matrix in traits}) > 1:
        return (
            f"a layer's experts mix {weights}, but its kernels read codes of one width and kind: "
            "quantise them alike"
        )
    group_size = settings.activation_group_size
    activation = settings.activation + (f"_g{group_size}" if group_size else "")
    formats = ", ".join(sorted({offer.format for offer in offers})) or "none"
    return (
        f"there are no kernels for experts of {weights} with {activation} activations on "
        f"{device.name}, where the formats of experts are {formats}: use one of those, or build "
        'a pack from a catalog with a table of `kind = "moe"` for this format'
    )
