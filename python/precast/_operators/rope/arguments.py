"""The rules for the arguments of `rope`, which are the same on every device."""

from __future__ import annotations

from precast._operators.operands import INDEX_TYPES, Arrays, check_array, check_together, type_of
from precast._operators.rope.cache import check_caches
from precast._operators.rope.rotary import check_rotary
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import InputError


def check_arrays(arrays: Arrays) -> None:
    check_array(arrays, "q", HALF_TYPES, ("T", "heads", "D"))
    dtype, (tokens, _, size) = type_of(arrays["q"]), arrays["q"].shape
    check_array(arrays, "k", (dtype,), (tokens, "KV heads", size))
    check_array(arrays, "positions", INDEX_TYPES, (tokens,))
    kv_heads = arrays["k"].shape[1]
    check_rotary(arrays, kv_heads)
    check_together(arrays, "v", "k_cache", "v_cache", "slots")
    if "slots" in arrays:
        check_array(arrays, "v", (dtype,), arrays["k"].shape)
        check_array(arrays, "slots", INDEX_TYPES, (tokens,))
        check_caches(arrays, "k_cache", "v_cache", kv_heads)
    elif "k_scale" in arrays or "v_scale" in arrays:
        raise InputError("k_scale and v_scale are for an FP8 cache: leave them out, or pass one")
