"""`rope`: from a call's arguments to a GPU's kernels or the CPU's."""

from __future__ import annotations

from typing import Any

from precast._arrays.libraries import library_of
from precast._operators.operands import given_arrays, gpu_of, host_views
from precast._operators.rope.arguments import check_arrays
from precast._operators.rope.cpu import cpu_rope
from precast._operators.rope.gpu import gpu_rope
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
    dependent_launch: bool = True,
) -> None:
    """Rotates q [T, heads, D] and k [T, KV heads, D] in place, by each token's position.

    With `v`, both caches [pages, page size, KV heads, D] and `slots` [T], it also stores the
    rotated k and v. A slot is `page * page size + offset`, and -1 stores nothing. An FP8 cache
    holds its values divided by `k_scale` or `v_scale`.

    With `dependent_launch`, a GPU may start the kernel while the one before it finishes.
    """
    required = {"q": q, "k": k, "positions": positions} | rotary_arrays(rotary)
    optional = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    optional |= {"k_scale": k_scale, "v_scale": v_scale}
    arrays = given_arrays(required, optional)
    if (gpu := gpu_of(arrays)) is not None:
        gpu_rope(arrays, gpu, rotary, dependent_launch)
        return
    check_arrays(arrays)
    cpu_rope(host_views(arrays, written=("q", "k", "k_cache", "v_cache")), rotary, library_of(q))
