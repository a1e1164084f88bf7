"""Plain NumPy attention: the path for CPU arrays, and the oracle for kernels."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import row_chunks
from precast._operators.attention.arguments import Settings
from precast._operators.attention.sequences import Sequence, sequences_of
from precast._operators.matmul.epilogues import Floats
from precast._operators.operands import Views
from precast._operators.rope.cache import read_cache, write_cache
from precast._operators.rope.reference import reference_rope

_SCORES_AT_ONCE = 2**22  # 32 MiB in float64


def reference_attention(views: Views, settings: Settings) -> None:
    """It works in float64, and rounds the result once."""
    sequences = sequences_of(views)
    views["out"][...] = 0
    with np.errstate(all="ignore"):  # As in a kernel, NaN and infinity pass without a warning.
        # All writes come first, since sequences may share a page.
        queries = [_append(views, settings, sequence) for sequence in sequences]
        for sequence, q in zip(sequences, queries, strict=True):
            _attend(views, settings, sequence, q)


def _append(views: Views, settings: Settings, sequence: Sequence) -> NDArray[Any]:
    """Stores a sequence's new keys and values, if there are any, and gives its queries."""
    q = views["q"][sequence.rows]
    if "new_k" not in views:
        return q
    k, v = views["new_k"][sequence.rows], views["new_v"][sequence.rows]
    places = sequence.query_places
    if settings.rotary is not None:
        q, k = q.copy(), k.copy()
        terms = {name: views[name] for name in ("table", "q_norm", "k_norm") if name in views}
        positions = np.maximum(places - sequence.start, 0)
        reference_rope({"q": q, "k": k, "positions": positions} | terms, settings.rotary)
    slots = sequence.slots(places)
    write_cache(views["k"], slots, k, views.get("k_scale"))
    write_cache(views["v"], slots, v, views.get("v_scale"))
    return q


def _attend(views: Views, settings: Settings, sequence: Sequence, q: NDArray[Any]) -> None:
    """Slots that none of the sequence's queries sees are never read, so they may hold NaN."""
    firsts, stops = _reach(settings, sequence)
    places = np.arange(firsts[0], stops[-1], dtype=np.int64)
    slots = sequence.slots(places)
    places, slots = places[slots >= 0], slots[slots >= 0]
    if len(slots) == 0:
        return
    keys = read_cache(views["k"], slots, views.get("k_scale")).swapaxes(0, 1)
    values = read_cache(views["v"], slots, views.get("v_scale")).swapaxes(0, 1)
    out = views["out"][sequence.rows]
    for rows in row_chunks(len(q), q.shape[1] * len(slots), _SCORES_AT_ONCE):
        near = slice(*np.searchsorted(places, [firsts[rows][0], stops[rows][-1]]))
        is_seen = (places[near] >= firsts[rows, None]) & (places[near] < stops[rows, None])
        weights = _weights(q[rows], keys[:, near], is_seen, views.get("sinks"), settings)
        mixed = (weights @ values[:, None, near]).transpose(2, 0, 1, 3).reshape(q[rows].shape)
        mixed[~is_seen.any(axis=1)] = 0
        out[rows] = mixed.astype(out.dtype)


def _reach(settings: Settings, sequence: Sequence) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each query, the place of the first key that it sees, and the place after its last."""
    own = sequence.query_places
    firsts, stops = np.full_like(own, sequence.start), np.full_like(own, sequence.stop)
    if settings.causal:
        stops = np.minimum(stops, own + 1)
    if settings.window is not None:
        window = min(settings.window, sequence.length + sequence.queries)
        firsts, stops = np.maximum(firsts, own - window + 1), np.minimum(stops, own + window)
    return firsts, stops


def _weights(
    q: NDArray[Any],
    keys: Floats,
    is_seen: NDArray[np.bool_],
    sinks: NDArray[Any] | None,
    settings: Settings,
) -> Floats:
    """The softmax, as [KV heads, group, queries, keys]."""
    kv_heads, _, size = keys.shape
    grouped = q.astype(np.float64).reshape(len(q), kv_heads, -1, size).transpose(1, 2, 0, 3)
    scores = grouped @ keys[:, None].swapaxes(2, 3) * settings.scale_for(size)
    if settings.soft_cap is not None:
        scores = np.tanh(scores / settings.soft_cap) * settings.soft_cap
    scores = np.where(is_seen, scores, -np.inf)
    sink = -np.inf if sinks is None else sinks.astype(np.float64).reshape(kv_heads, -1, 1, 1)
    peaks = np.maximum(scores.max(axis=3, keepdims=True, initial=-np.inf), sink)
    powers = np.exp(scores - peaks)
    weights: Floats = powers / (powers.sum(axis=3, keepdims=True) + np.exp(sink - peaks))
    return weights
