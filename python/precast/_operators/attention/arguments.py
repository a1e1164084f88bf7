"""The rules for the arguments of `attention`, which are the same on every device."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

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

_FLOAT32_EXPONENT = 100  # Kernels multiply a scale and a cap by small constants, and invert them.
_LARGEST_CAP = 1000  # A capped score's error in float32 is about 2e-7 times the cap.


class Settings(NamedTuple):
    """A call's arguments that are not arrays. The last four change only how a GPU runs it."""

    causal: bool = True
    scale: float | None = None
    window: int | None = None
    soft_cap: float | None = None
    rotary: Rotary | None = None
    batch_invariant: bool = False
    max_queries: int | None = None
    dependent_launch: bool = True
    read_ahead: bool = False

    def scale_for(self, head_size: int) -> float:
        return self.scale or head_size**-0.5


def read_settings(
    causal: object,
    scale: object,
    window: object,
    soft_cap: object,
    rotary: Rotary | None,
    batch_invariant: object,
    max_queries: object,
    dependent_launch: object,
    read_ahead: object,
) -> Settings:
    return Settings(
        causal=bool(causal),
        scale=None if scale is None else _as_factor(scale, "scale"),
        window=None if window is None else _as_count(window, "window", least=1),
        soft_cap=None if soft_cap is None else _as_cap(soft_cap),
        rotary=rotary,
        batch_invariant=bool(batch_invariant),
        max_queries=None if max_queries is None else _as_count(max_queries, "max_queries", least=0),
        dependent_launch=bool(dependent_launch),
        read_ahead=bool(read_ahead),
    )


def _as_count(value: object, name: str, least: int) -> int:
    if (count := as_int(value, name)) < least:
        raise InputError(f"{name} is {count}: pass {least} or more, or leave it out")
    return count


def _as_factor(value: object, name: str) -> float:
    factor = as_positive(value, name)
    if abs(math.log2(factor)) > _FLOAT32_EXPONENT:
        raise InputError(
            f"{name} is {value!r}: pass a number from 2**-{_FLOAT32_EXPONENT} to "
            f"2**{_FLOAT32_EXPONENT}, or leave it out"
        )
    return factor


def _as_cap(value: object) -> float:
    if (cap := _as_factor(value, "soft_cap")) > _LARGEST_CAP:
        raise InputError(
            f"soft_cap is {value!r}, and under so large a cap scores lose their precision: pass at "
            f"most {_LARGEST_CAP}, or leave it out for no cap"
        )
    return cap


def check_arrays(arrays: Arrays) -> None:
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
    if "page_table" in arrays and sequences and arrays["page_table"].shape[1] == 0:
        raise InputError("page_table has no columns: pass at least one page for each sequence")
    check_array(arrays, "lengths", INDEX_TYPES, (sequences,))
    check_array(arrays, "key_starts", INDEX_TYPES, (sequences,))
    check_array(arrays, "sinks", (dtype, "float32"), (heads,))
    check_together(arrays, "new_k", "new_v")
    for name in ("new_k", "new_v"):
        check_array(arrays, name, (dtype,), (*tokens, kv_heads, size))
    if "table" in arrays:
        if "new_k" not in arrays:
            raise InputError("rotary is given without new_k and new_v: pass them, or call rope")
        check_rotary(arrays, kv_heads)


def _check_queries(arrays: Arrays) -> Any:
    """Gives the number of sequences, which is symbolic while torch traces."""
    if "query_starts" not in arrays:
        if len(arrays["q"].shape) == 3:
            raise InputError(
                "q has three axes: pass query_starts with it, or a q of shape [B, Q, heads, D]"
            )
        check_array(arrays, "q", HALF_TYPES, ("B", "Q", "heads", "D"))
        return arrays["q"].shape[0]
    check_array(arrays, "q", HALF_TYPES, ("T", "heads", "D"))
    check_array(arrays, "query_starts", INDEX_TYPES, ("B + 1",))
    if arrays["query_starts"].shape[0] == 0:
        raise InputError("query_starts is empty: pass each sequence's first row, and then the end")
    return arrays["query_starts"].shape[0] - 1
