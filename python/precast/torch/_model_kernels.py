"""Finds, in the installed packs, the kernels that the backend shares with model files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from precast import _driver
from precast._operators.matmul import preparation
from precast._operators.routines.binding import Bound
from precast._packs.installed import known_packs
from precast._packs.operators import Binding, Decision, PackedOperator, all_operators, operators_for
from precast._spec.cpu import CAPABILITIES
from precast.torch._preparing import resolve_device
from precast.torch._routines import Call


class Wanted(NamedTuple):
    """An operator's name and attributes, which say all that it computes."""

    name: str
    attributes: Mapping[str, Any]

    def matches(self, operator: PackedOperator) -> bool:
        signature = operator.signature
        return signature.name == self.name and signature.attribute_values() == self.attributes


def bind(wanted: Wanted, sizes: Mapping[str, int], device: torch.device) -> Call | None:
    """None unless the device is a GPU for which some pack has it."""
    if device.type != "cuda":
        return None
    place = resolve_device(device)
    gpu = _driver.device(place.index)
    for pack in preparation.packs_in_use():
        for operator in filter(wanted.matches, operators_for(pack, gpu)):
            binding, signature = Binding(operator, gpu, sizes, is_flat=True), operator.signature
            # There is nothing to choose, and to ask attention would take a call's strides.
            (variant,) = operator.row.variants
            decision = Decision(variant, "modelled", record=None, workspace_bytes=0)
            names = [item.name for item in signature.operands]
            names += [item.name for item in signature.scalars]
            return Call(Bound(binding, decision, tuple(names)), place)
    return None


def pack_for_any_gpu(wanted: Wanted) -> str | None:
    for pack in known_packs():
        operators = filter(wanted.matches, all_operators(pack))
        if any(operator.row.architecture not in CAPABILITIES for operator in operators):
            return pack.name
    return None
