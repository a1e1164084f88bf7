"""`moe`: from a call's arguments to the CPU's call, or to the operator on a GPU."""

from __future__ import annotations

from typing import Any

from precast._operators.moe.cpu import cpu_moe
from precast._operators.moe.gpu import gpu_moe
from precast._operators.moe.preparation import PreparedExperts
from precast._spec.errors import InputError


def moe(
    x: Any,
    experts: PreparedExperts,
    ids: Any,
    weights: Any,
    out: Any = None,
    *,
    expert_map: Any = None,
) -> Any:
    """For each token of x [T, H], the weighted sum of its experts' results, on x's current stream.

    `ids` [T, k] is int32 or int64, and `weights` [T, k] is float32 or has x's type. `expert_map` is
    int32, and gives each id's place among `experts`. A slot whose id or place is out of range, as
    -1 is, adds nothing. The routing is never read on the host, so a call can be captured.
    """
    if type(experts) is not PreparedExperts:
        raise InputError(
            f"experts is a {type(experts).__name__}: pass the result of precast.prepare_experts"
        )
    if experts._on_cpu is not None:
        return cpu_moe(x, experts._on_cpu, ids, weights, out, expert_map)
    return gpu_moe(x, experts._site, experts._stored, ids, weights, out, expert_map)
