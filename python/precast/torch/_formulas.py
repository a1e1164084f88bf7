"""Finds the installed packs' kernels of the kind `formula`. A name says all that one computes."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from precast import _driver
from precast._operators.matmul import preparation
from precast._operators.routines.binding import Bound
from precast._packs.installed import known_packs
from precast._packs.operators import Binding, all_operators, operators_for
from precast._spec.cpu import CAPABILITIES
from precast.torch._preparing import resolve_device
from precast.torch._routines import Call


def bind(name: str, sizes: Mapping[str, int], device: torch.device) -> Call | None:
    """None unless the device is a GPU for which some pack has it."""
    if device.type != "cuda":
        return None
    place = resolve_device(device)
    gpu = _driver.device(place.index)
    for pack in preparation.packs_in_use():
        for operator in (item for item in operators_for(pack, gpu) if item.signature.name == name):
            binding = Binding(operator, gpu, sizes, is_flat=True)
            decision = binding.decision()
            assert decision is not None  # No formula is empty.
            names = tuple(operand.name for operand in operator.signature.operands)
            return Call(Bound(binding, decision, names), place)
    return None


def pack_for_any_gpu(name: str) -> str | None:
    for pack in known_packs():
        rows = (operator.row for operator in all_operators(pack))
        if any(row.signature.name == name and row.architecture not in CAPABILITIES for row in rows):
            return pack.name
    return None
