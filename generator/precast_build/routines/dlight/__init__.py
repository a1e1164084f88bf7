"""TVM's dlight as a source of variants: for chains, and as a rival for the other kinds."""

from __future__ import annotations

from precast_build.architectures import Architecture
from precast_build.routines.dlight import chains, products
from precast_build.routines.problem import Case, Routine
from precast_build.routines.variant import Variant


def candidates(routine: Routine, case: Case, architecture: Architecture) -> list[Variant]:
    offer = chains.candidates if routine.identity.kind == "chain" else products.candidates
    return offer(routine, case, architecture)


def general(routine: Routine, architecture: Architecture) -> list[Variant]:
    """The other kinds have none, since dlight needs their sizes to be constants."""
    return [chains.general(routine, architecture)] if routine.identity.kind == "chain" else []
