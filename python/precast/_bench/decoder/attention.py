"""The trials of attention and of RoPE."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from precast._bench.decoder.trial import Array, Right, Trial, poison, within_a_step
from precast._operators.attention.arguments import Settings
from precast._operators.attention.gpu import scalars_of
from precast._operators.attention.reference import reference_attention
from precast._operators.matmul.bounds import UNIT_ROUNDOFF
from precast._operators.rope.gpu import rotary_scalars
from precast._operators.rope.reference import reference_rope
from precast._operators.rope.rotary import Rotary
from precast._spec.dtypes import ACTIVATION_TYPES

_HEADS, _KV_HEADS, _PAGE_SIZE = 10, 2, 16
_FLOAT32_ERROR = 2.0**-16  # of a weight, from its score and the exponential
# Each sequence's queries and keys. No tile divides them, and the longest is cut into parts.
_DECODING = (1, 700), (3, 41), (1, 0), (2, 2)
_MIXED = (1, 700), (3, 41), (0, 9), (70, 150), (1, 0)
_BATCHES = {
    "decode": (_DECODING, Settings(max_queries=3)),
    "mixed": (_MIXED, Settings(window=300, soft_cap=5.0)),
    "prompt": (_MIXED, Settings(batch_invariant=True)),
}


def attention_trials(appends: bool, cache: str, dtype: str, head_size: int) -> Iterator[Trial]:
    random = np.random.default_rng(head_size)
    for variant, (sizes, settings) in _BATCHES.items():
        arrays = _paged_batch(sizes, cache, dtype, head_size, random)
        if appends:
            shape = (2, len(arrays["q"]), _KV_HEADS, head_size)
            arrays["new_k"], arrays["new_v"] = random.standard_normal(shape).astype(dtype)
            arrays["table"] = _quarter_turns(max(length for _, length in sizes), head_size, random)
            settings = settings._replace(rotary=Rotary(arrays["table"]))
        right = _right_attention(arrays, settings)
        arrays["out"] = poison(arrays["q"].shape, dtype)
        text = "appending" if appends else "reading"
        yield Trial(variant, text, arrays, scalars_of(settings, head_size), right)


def _paged_batch(
    sizes: Sequence[tuple[int, int]], cache: str, dtype: str, size: int, random: np.random.Generator
) -> dict[str, Array]:
    """The pages are shuffled, and every slot beyond a sequence's length holds NaN."""
    queries, lengths = np.array(sizes, np.int32).T
    counts = -(-lengths // _PAGE_SIZE)
    table = np.zeros((len(sizes), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = 1 + random.permutation(counts.sum())
    sequences, places = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
    arrays = _caches(int(counts.sum()) + 1, cache, dtype, size, ("k", "v"), random)
    for name in "kv":
        rows = random.standard_normal((len(places), _KV_HEADS, size), np.float32)
        arrays[name][table[sequences, places // _PAGE_SIZE], places % _PAGE_SIZE] = rows
    return arrays | {
        "q": random.normal(0, 2, (queries.sum(), _HEADS, size)).astype(dtype),
        "page_table": table,
        "lengths": lengths.copy(),
        "query_starts": np.cumsum([0, *queries], dtype=np.int32),
        "sinks": random.standard_normal(_HEADS, np.float32),
    }


def _caches(
    pages: int, cache: str, dtype: str, size: int, names: Sequence[str], random: np.random.Generator
) -> dict[str, Array]:
    shape = (pages, _PAGE_SIZE, _KV_HEADS, size)
    arrays = {name: poison(shape, ACTIVATION_TYPES[cache].storage) for name in names}
    if cache != dtype:
        scales = random.uniform(0.5, 1.5, (2, _KV_HEADS)).astype(np.float32)
        arrays["k_scale"], arrays["v_scale"] = scales
    return arrays


def _table_of(angles: Array) -> Array:
    return np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)


def _quarter_turns(positions: int, size: int, random: np.random.Generator) -> Array:
    """Such a rotation rounds nothing, so every right kernel attends to the very same values."""
    angles = random.integers(4, size=(positions, size // 2)) * np.pi / 2
    return _table_of(angles).round()


def _right_attention(arrays: dict[str, Array], settings: Settings) -> dict[str, Right]:
    """A kernel rounds each weight to 16 bits, may divide by their sum, and rounds the result."""

    def attend(**changes: Any) -> dict[str, Array]:
        views = arrays | changes | {"out": np.empty(arrays["q"].shape)}
        views |= {name: views[name].copy() for name in "kv"}
        reference_attention(views, settings)
        return views

    exact = attend()
    sizes = attend(**{name: np.abs(arrays[name]) for name in ("v", "new_v") if name in arrays})
    dtype = arrays["q"].dtype
    roundoff = UNIT_ROUNDOFF[dtype.name] + _FLOAT32_ERROR
    slack = roundoff * (sizes["out"] + 2 * np.abs(exact["out"]))
    slack += float(ml_dtypes.finfo(dtype).smallest_subnormal)  # The least results are coarser.
    return {"out": Right(exact["out"], slack), "k": Right(exact["k"]), "v": Right(exact["v"])}


def rope_trials(cache: str, dtype: str) -> Iterator[Trial]:
    random, tokens, pages = np.random.default_rng(0), 37, 3
    for size, turned, is_interleaved in ((128, 128, False), (80, 32, True)):
        arrays = _caches(pages, cache, dtype, size, ("k_cache", "v_cache"), random)
        for name, heads in (("q", _HEADS), ("k", _KV_HEADS), ("v", _KV_HEADS)):
            arrays[name] = random.standard_normal((tokens, heads, size)).astype(dtype)
        angles = random.uniform(0, 2 * np.pi, (tokens, turned // 2))
        arrays["table"] = _table_of(angles)
        arrays["positions"] = random.permutation(tokens)
        arrays["slots"] = random.permutation(pages * _PAGE_SIZE)[:tokens] - 1
        if is_interleaved:
            arrays["q_norm"] = random.uniform(0.5, 1.5, size).astype(dtype)
            arrays["k_norm"] = random.uniform(0.5, 1.5, _KV_HEADS * size).astype(np.float32)
        rotary = Rotary(arrays["table"], interleaved=is_interleaved)
        after = {name: array.copy() for name, array in arrays.items()}
        reference_rope(after, rotary)
        right = {name: within_a_step(after[name]) for name in ("q", "k", "k_cache")}
        right["v_cache"] = Right(after["v_cache"])
        yield Trial("rope", f"heads of {size}", arrays, rotary_scalars(rotary), right)
