"""Finds the packs' routines that compute an identity, however they spell it."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from precast._driver import Device
from precast._operators.routines.operands import Case, Identity, key_of
from precast._operators.routines.precision import Precision
from precast._packs.installed import precedence
from precast._packs.operators import PackedOperator, all_operators, operators_for
from precast._packs.pack import Pack
from precast._spec.chains import usual_spelling
from precast._spec.routines import KINDS


def routines_for(pack: Pack, device: Device | None) -> list[PackedOperator]:
    """Those that run on this GPU, or for None on any."""
    operators = all_operators(pack) if device is None else operators_for(pack, device)
    return [operator for operator in operators if operator.signature.kind in KINDS]


def usual_form(identity: Identity) -> tuple[str, list[int]]:
    """The key that all equal routines share, and the numbers of a chain's inputs in that form."""
    if identity["kind"] != "chain":
        return key_of(identity), []
    inputs, steps, order = usual_spelling(identity["inputs"], identity["steps"])
    return key_of(identity | {"inputs": inputs, "steps": steps}), order


@functools.cache
def equal_routines(pack: Pack, device: Device | None) -> dict[str, list[PackedOperator]]:
    """By the key of their usual form."""
    found = defaultdict(list)
    for routine in routines_for(pack, device):
        found[usual_form(routine.identity)[0]].append(routine)
    return dict(found)


def allowed_routines(
    packs: Sequence[Pack], usual_key: str, case: Case, device: Device | None, precision: Precision
) -> list[PackedOperator]:
    """The routines that are as exact as the caller demands, in order of precedence."""
    distances = {
        routine: routine.distance_to_catalog(routine.signature.sizes_of(case))
        for pack in packs
        for routine in equal_routines(pack, device).get(usual_key, ())
        if precision.allows(routine.signature)
    }
    nearest_first = sorted(distances, key=distances.__getitem__)

    def distance_of(pack: Pack) -> float:
        return next((distances[item] for item in nearest_first if item.pack is pack), math.inf)

    ordered = precedence(packs, distance_of)
    return [routine for pack in ordered for routine in nearest_first if routine.pack is pack]
