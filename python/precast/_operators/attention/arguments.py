"""The rules for the arguments of `attention`, which are the same on every device."""

from __future__ import annotations

from dataclasses import dataclass

from precast._arrays.host import as_int
from precast._operators.operands import (
    INDEX_TYPES,
    Arrays,
    as_positive,
    check_array,
    check_together,
    type_of,
)
from precast._operators.rope.cache import check_caches
from precast._operators.rope.rotary import Rotary, check_rotary
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import InputError


@dataclass(frozen=True)
class Settings:
    causal: bool
    scale: float
    window: int | None
    soft_cap: float | None
    rotary: Rotary | None


def read_settings(
    head_size: int,
    causal: object,
    scale: object,
    window: object,
    soft_cap: object,
    rotary: Rotary | None,
) -> Settings:
    reach = None if window is None else as_int(window, "window")
    if reach is not None and reach < 1:
        raise InputError(f"window is {reach}: pass 1 or more, or None for no window")
    return Settings(
        causal=bool(causal),
        scale=head_size**-0.5 if scale is None else as_positive(scale, "scale"),
        window=reach,
        soft_cap=None if soft_cap is None else as_positive(soft_cap, "soft_cap"),
        rotary=rotary,
    )


def check_arrays(arrays: Arrays, rotary: Rotary | None) -> None:
    sequences = _check_queries(arrays)
    dtype, shape = type_of(arrays["q"]), tuple(arrays["q"].shape)
    *tokens, heads, size = shape
    check_array(arrays, "out", (dtype,), shape)
    check_caches(arrays, "k", "v", "KV heads")
    pages, _, kv_heads, _ = arrays["k"].shape
    if 0 in (heads, kv_heads, size) or heads % kv_heads:
        raise InputError(
            f"q has {heads} heads of size {size}, and k has {kv_heads}: give each of k's heads "
            "as many of q's, and put the axis of heads after that of tokens"
        )
    if "page_table" in arrays and "lengths" not in arrays:
        raise InputError("page_table is given without lengths: pass each sequence's count of keys")
    if "page_table" not in arrays and pages != sequences:
        raise InputError(
            f"q has {sequences} sequences, but k has {pages}: pass as many, or a page_table"
        )
    check_array(arrays, "page_table", INDEX_TYPES, (sequences, "width"))
    check_array(arrays, "lengths", INDEX_TYPES, (sequences,))
    check_array(arrays, "key_starts", INDEX_TYPES, (sequences,))
    check_array(arrays, "sinks", (dtype, "float32"), (heads,))
    check_together(arrays, "new_k", "new_v")
    for name in ("new_k", "new_v"):
        check_array(arrays, name, (dtype,), (*tokens, kv_heads, size))
    if rotary is not None:
        if "new_k" not in arrays:
            raise InputError("rotary is given without new_k and new_v: pass them, or call rope")
        check_rotary(arrays, rotary, kv_heads)


def _check_queries(arrays: Arrays) -> int:
    """Gives the number of sequences."""
    if "query_starts" not in arrays:
        if len(arrays["q"].shape) == 3:
            raise InputError(
                "q has three axes: pass query_starts with it, or a q of shape [B, Q, heads, D]"
            )
        check_array(arrays, "q", HALF_TYPES, ("B", "Q", "heads", "D"))
        return int(arrays["q"].shape[0])
    check_array(arrays, "q", HALF_TYPES, ("T", "heads", "D"))
    check_array(arrays, "query_starts", INDEX_TYPES, ("B + 1",))
    if arrays["query_starts"].shape[0] == 0:
        raise InputError("query_starts is empty: pass each sequence's first row, and then the end")
    return int(arrays["query_starts"].shape[0]) - 1
