"""The formats, schedules and sizes on which `precast check` runs the matmul."""

from __future__ import annotations

from typing import NamedTuple

from precast._driver import Device
from precast._packs.operators import operators_for
from precast._packs.pack import Family, Pack
from precast._spec.errors import UnsupportedError

# No tile divides these. K also has a short last group, and more steps than any ring has slots.
LARGE_N, LARGE_K, LARGE_M = 601, 4672, (1, 267)
SPLIT = 3
EPILOGUE = "gelu"
SMALL_N, SMALL_K, SMALL_M = 75, 331, 19  # an odd K takes x through the gather kernel


class Runnable(NamedTuple):
    format: str
    family: Family  # whose kernels run it on this GPU
    leads: bool  # one format stands for each family: its own, if it can


def runnable_formats(pack: Pack, device: Device) -> list[Runnable]:
    own_formats = {family["format"] for family in pack.description["families"]}
    found: list[Runnable] = []
    refusal = None
    for format in sorted(pack.description["formats"], key=lambda f: (f not in own_formats, f)):
        try:
            family = pack.family(pack.kind(format, 1, 1), device.ordinal)
        except UnsupportedError as error:
            refusal = error
        else:
            found.append(Runnable(format, family, all(family is not f.family for f in found)))
    if refusal and not found and not operators_for(pack, device):  # or those are to check
        raise refusal
    return found


def pinned_schedules(family: Family, split: int) -> list[tuple[str, int]]:
    """Every schedule by itself, and once more with `split` where it can split."""
    return [
        (name, size)
        for name, facts in family["schedules"].items()
        for size in sorted({1, min(split, facts["max_split"])})
    ]
