"""Finds the kernel that does a matmul and its gated activation in one launch.

Such a kernel is the twin of one schedule of the matmul. It runs where the matmul would choose that
schedule, so it follows the matmul's tuning and gives the bits of the two launches.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from precast import _driver
from precast._arrays.capsules import Described
from precast._operators.named.call import Operator
from precast._operators.operands import Arrays, type_of
from precast._operators.rope.vectors import vector_fault
from precast._packs.operators import operators_for
from precast._packs.pack import Site, WeightKind
from precast._spec.epilogues import FUNCTION_CODES

_FUNCTIONS = ("silu", "gelu_tanh", "sigmoid")
_RUN = 8  # the columns of x in 16 bytes


def fused_operator(site: Site, kind: WeightKind, tokens: int, function: str) -> Operator | None:
    twins = _twins(site, kind)
    if not twins or tokens == 0 or function not in _FUNCTIONS:
        return None
    choice = site.plan.explain(tokens)
    return twins.get(choice["schedule"]) if choice["split"] == 1 else None


@functools.lru_cache(maxsize=1024)
def _twins(site: Site, kind: WeightKind) -> Mapping[str, Operator]:
    """By schedule. Only the pack that has laid a weight out can read it."""
    if kind.ordered_columns or kind.group_offset or kind.k % _RUN:
        return {}
    wanted = "gated_matmul", {"format": site.pack.family(kind, site.ordinal)["format"]}
    twins = {}
    for row in operators_for(site.pack, _driver.device(site.ordinal)):
        if (row.signature.kind, row.signature.attribute_values()) != wanted:
            continue
        for variant in row.row.variants:
            sizes = {"inner": kind.n // 2, "tile": tile_of(variant.name)}
            twins[variant.name] = Operator(row.signature.name, site.pack.name, [row], sizes)
    return twins


def tile_of(schedule: str) -> int:
    """Its tokens."""
    return int(re.findall(r"_m(\d+)_", schedule)[0])


def can_take(kind: WeightKind, arrays: Arrays) -> bool:
    """The two launches copy what this kernel cannot read, and say what is wrong with a call."""
    x, bias = arrays["x"], arrays.get("bias")
    if x.shape[1] != kind.k or any(type_of(array) != kind.activation for array in arrays.values()):
        return False
    if bias is not None and tuple(bias.shape) != (kind.n,):
        return False
    return not any(vector_fault(arrays[name], name) for name in ("x", "out") if name in arrays)


def run_fused(
    operator: Operator, site: Site, kind: WeightKind, address: int, arrays: Arrays, function: str
) -> Any:
    weight = Described(address, site.ordinal, "uint8", (site.plan.prepared_bytes(),))
    operands = [arrays["x"], weight, arrays.get("bias"), arrays.get("out")]
    return operator._call_with([*operands, FUNCTION_CODES[function], int(kind.dependent_launch)])
