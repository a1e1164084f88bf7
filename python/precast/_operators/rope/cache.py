"""A cache of keys or values, [pages, page size, KV heads, D]: its rules, and its rounding."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from precast._operators.operands import Arrays, check_array, type_of
from precast._spec.errors import InputError

_FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")


def check_caches(arrays: Arrays, keys: str, values: str, kv_heads: int | str) -> None:
    """`keys` and `values` are the names of the two caches, which must suit q."""
    q = arrays["q"]
    for name in (keys, values):
        if type_of(arrays[name]) == "uint8":  # Converting it would turn codes into numbers.
            raise InputError(
                f"{name} is uint8: if it holds FP8 codes, pass a view of it as "
                f"{' or '.join(_FP8_TYPES)}"
            )
    shape = ("pages", "page size", kv_heads, q.shape[-1])
    check_array(arrays, keys, (type_of(q), *_FP8_TYPES), shape)
    check_array(arrays, values, (type_of(arrays[keys]),), arrays[keys].shape)
    for name in ("k_scale", "v_scale"):
        if name in arrays and type_of(arrays[keys]) not in _FP8_TYPES:
            raise InputError(f"{name} is for FP8, but {keys} is {type_of(q)}: leave it out")
        check_array(arrays, name, ("float32",), (), (1,), (arrays[keys].shape[2],))


def write_cache(
    cache: NDArray[Any], slots: NDArray[Any], rows: NDArray[Any], scale: NDArray[Any] | None
) -> None:
    """Stores rows [T, KV heads, D]. A slot outside the cache, as -1 is, stores nothing."""
    pages, page_size = cache.shape[:2]
    slots = slots.astype(np.int64)
    is_inside = (slots >= 0) & (slots < pages * page_size)
    slots, rows = slots[is_inside], rows[is_inside]
    if cache.dtype.name in _FP8_TYPES:
        values = rows.astype(np.float32)
        if scale is not None:
            values *= np.float32(1) / scale.reshape(-1, 1)
        largest = float(ml_dtypes.finfo(cache.dtype).max)
        rows = np.clip(values, -largest, largest).astype(cache.dtype)
    cache[np.divmod(slots, page_size)] = rows


def read_cache(
    cache: NDArray[Any], slots: NDArray[Any], scale: NDArray[Any] | None
) -> NDArray[np.float64]:
    """The values [T, KV heads, D] that some slots stand for."""
    values = cache[np.divmod(slots, cache.shape[1])].astype(np.float64)
    if scale is not None:
        values *= scale.reshape(-1, 1)
    return values
