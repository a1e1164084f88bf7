"""`attention`: from a call's arguments to a GPU's kernels or the CPU's."""

from __future__ import annotations

from typing import Any

from precast._arrays.libraries import library_of
from precast._operators.attention.arguments import check_arrays, read_settings
from precast._operators.attention.cpu import cpu_attention
from precast._operators.attention.gpu import gpu_attention
from precast._operators.operands import given_arrays, gpu_of, host_views, new_array, type_of
from precast._operators.rope.rotary import Rotary, rotary_arrays


def attention(
    q: Any,
    k: Any,
    v: Any,
    out: Any = None,
    *,
    page_table: Any = None,
    lengths: Any = None,
    query_starts: Any = None,
    key_starts: Any = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    new_k: Any = None,
    new_v: Any = None,
    rotary: Rotary | None = None,
    batch_invariant: bool = False,
    max_queries: int | None = None,
    dependent_launch: bool = True,
    read_ahead: bool = False,
) -> Any:
    """`softmax(q @ k.T * scale) @ v` for each of B sequences, with q's shape and type.

    q is [B, Q, heads, D], or [T, heads, D] with `query_starts` [B + 1]. k and v are
    [pages, page size, KV heads, D], with any strides. `page_table` [B, width] lists each
    sequence's pages, and without it sequence b is page b. `lengths` [B] counts its keys, the
    queries' own included, and the mask is aligned to that end. A query without keys gets zeros.

    With `new_k` and `new_v`, the call first stores the queries' own keys and values in k and v.
    With `rotary` too, it rotates q and `new_k` on the way, and leaves those arrays as they are.

    On a GPU, `batch_invariant` gives a token the same bits in any batch. `max_queries` is the
    most that any sequence has, and is only a hint for speed. With `dependent_launch`, the kernels
    may start while the one before them finishes. With `read_ahead` too, a call that appends may
    read all but q, `new_k` and `new_v` in that time, so that kernel must write none of the rest.
    """
    required = {"q": q, "k": k, "v": v} | ({} if rotary is None else rotary_arrays(rotary))
    optional = {
        "out": out,
        "page_table": page_table,
        "lengths": lengths,
        "query_starts": query_starts,
        "key_starts": key_starts,
        "sinks": sinks,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "new_k": new_k,
        "new_v": new_v,
    }
    arrays = given_arrays(required, optional)
    settings = read_settings(
        causal,
        scale,
        window,
        soft_cap,
        rotary,
        batch_invariant,
        max_queries,
        dependent_launch,
        read_ahead,
    )
    if (gpu := gpu_of(arrays)) is not None:
        return gpu_attention(arrays, gpu, settings)
    check_arrays(arrays)
    if out is None:
        arrays["out"] = new_array(q, q.shape, type_of(q))
    written = ("out",) if new_k is None else ("out", "k", "v")
    cpu_attention(host_views(arrays, written), settings, library_of(q))
    return arrays["out"]
