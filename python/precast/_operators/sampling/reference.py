"""Plain NumPy sampling: the path for CPU arrays, and the oracle for kernels.

A draw is the largest of the scaled logits plus Gumbel noise. That needs no running sum, so a
kernel can divide the vocabulary between its blocks.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._operators.matmul.epilogues import Floats
from precast._operators.operands import Views
from precast._operators.sampling.philox import gumbel_noise


class _Row(NamedTuple):
    """A row's settings. Those from arrays are unchecked, so every value has a meaning."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    repetition_penalty: float = 1
    seed: int = 0
    counter: int = 0


def reference_sample(views: Views, numbers: Mapping[str, Any]) -> None:
    with np.errstate(all="ignore"):
        for number, stored in enumerate(views["logits"]):
            own = {name: views[name][number].item() for name in _Row._fields if name in views}
            row, logits = _Row(**numbers, **own), stored.astype(np.float64)
            if "seen" in views:
                penalty = row.repetition_penalty
                lowered = np.where(logits > 0, logits / penalty, logits * penalty)
                logits = np.where(views["seen"][number], lowered, logits)
            logits[np.isnan(logits)] = -np.inf
            # Rows that share one seed get a stream each.
            views["out"][number] = _choose(logits, row, stream=0 if "seed" in views else number)


def _choose(logits: Floats, row: _Row, stream: int) -> int:
    best = int(logits.argmax())
    if not row.temperature > 0 or not np.isfinite(logits[best]):
        return best
    tokens = np.flatnonzero(logits > -np.inf)
    scores = (logits[tokens] - logits[best]) / row.temperature
    if 0 < row.top_k < len(tokens) or row.top_p < 1:
        kept = _likeliest(logits[tokens], scores, row)
        tokens, scores = tokens[kept], scores[kept]
    return int(tokens[np.argmax(scores + gumbel_noise(tokens, row.seed, stream, row.counter))])


def _likeliest(logits: Floats, scores: Floats, row: _Row) -> NDArray[np.intp]:
    """The places that top-k and then top-p keep. Of equal logits, the lower id comes first."""
    kept: NDArray[np.intp] = np.arange(len(logits))
    if 0 < row.top_k < len(logits):
        floor = np.partition(logits, -row.top_k)[-row.top_k]
        kept = _descending(np.flatnonzero(logits >= floor), logits)[: row.top_k]
    if row.top_p < 1:
        chances = np.exp(scores[kept])
        total = chances.sum()
        # All the chances below this come to less than top-p leaves out, and so need no sorting.
        floor = min((1 - row.top_p) * total / len(kept), 1)
        kept = _descending(kept[~(chances < floor)], logits)
        kept = kept[: np.searchsorted(np.cumsum(np.exp(scores[kept])), row.top_p * total) + 1]
    return kept


def _descending(places: NDArray[np.intp], logits: Floats) -> NDArray[np.intp]:
    return places[np.argsort(-logits[places], kind="stable")]
