"""`rope`: from a call's arguments to the CPU's reference."""

from __future__ import annotations

from typing import Any

from precast._operators.operands import host_arrays, host_views
from precast._operators.rope.arguments import check_arguments
from precast._operators.rope.reference import reference_rope
from precast._operators.rope.rotary import Rotary, rotary_arrays


def rope(
    q: Any,
    k: Any,
    positions: Any,
    rotary: Rotary,
    *,
    v: Any = None,
    k_cache: Any = None,
    v_cache: Any = None,
    slots: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    """Rotates q [T, heads, D] and k [T, KV heads, D] in place, by each token's position.

    With `v`, both caches [pages, page size, KV heads, D] and `slots` [T], it also stores the
    rotated k and v. A slot is `page * page size + offset`, and -1 stores nothing. An FP8 cache
    holds its values divided by `k_scale` or `v_scale`.

    In this release it runs only on the CPU.
    """
    required = {"q": q, "k": k, "positions": positions} | rotary_arrays(rotary)
    optional = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    optional |= {"k_scale": k_scale, "v_scale": v_scale}
    arrays = host_arrays("rope", required, optional)
    check_arguments(arrays, rotary)
    reference_rope(host_views(arrays, written=("q", "k", "k_cache", "v_cache")), rotary)
