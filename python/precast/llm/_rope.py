"""A config's RoPE, with its scaling, as frequencies and as the table that `Rotary` takes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import row_chunks
from precast._operators.matmul.epilogues import Floats
from precast._spec.errors import InputError, UnsupportedError
from precast.llm._config import Config

_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float
    context: int  # the tokens that it is meant for
    is_interleaved: bool = False

    def table(self, positions: int) -> NDArray[np.float32]:
        """Angles are float64, since float32 is off by a hundredth at position 131,071."""
        table = np.empty((positions, 2 * len(self.frequencies)), np.float32)
        for rows in row_chunks(*table.shape):
            angles = np.outer(np.arange(rows.start, rows.stop), self.frequencies)
            table[rows] = self.amplitude * np.hstack([np.cos(angles), np.sin(angles)])
        return table


def read_rope(rope: Config, model: Config, base: float, head_size: int) -> Rope:
    """`base` serves where `rope` has none of its own."""
    kind = str(rope.get("rope_type") or rope.get("type") or "default")
    if kind not in _TYPES:
        raise UnsupportedError(f"rope_type {kind!r} is not supported, only {', '.join(_TYPES)}")
    advice = "run the model with transformers"
    rope.refuse(
        {"partial_rotary_factor": 1, "mrope_section": None, "llama_4_scaling_beta": 0}, advice
    )
    base = rope.positive("rope_theta", base)
    if base <= 1:
        raise InputError(f"rope_theta is {base}, but must be above 1: correct it")
    frequencies = base ** (-np.arange(0, head_size, 2) / head_size)
    amplitude, context = 1.0, model.size("max_position_embeddings")
    original = model.size(_ORIGINAL, default=rope.size(_ORIGINAL, default=context))
    # "dynamic" changes nothing within the context, and nothing runs beyond that.
    if kind == "linear":
        frequencies = frequencies / rope.positive("factor")
    elif kind == "llama3":
        frequencies = _slowed(
            frequencies, rope.positive("factor"), _llama3(rope, frequencies, original)
        )
    elif kind == "yarn":
        factor = rope.positive("factor", context / original)
        frequencies = _slowed(frequencies, factor, _yarn(rope, base, head_size, original))
        amplitude = rope.positive("attention_factor", _yarn_amplitude(rope, factor))
        context = max(context, int(min(factor * original, 2**31 - 1)))
    return Rope(tuple(frequencies.tolist()), amplitude, context)


def _slowed(frequencies: Floats, factor: float, shares: Floats) -> Floats:
    """A share of 0 keeps a frequency, and one of 1 divides it by the factor."""
    shares = np.clip(shares, 0, 1)
    slowed: Floats = frequencies * (1 - shares + shares / factor)
    return slowed


def _llama3(rope: Config, frequencies: Floats, original: int) -> Floats:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = frequencies * original / math.tau
    if high <= low:
        return (turns < low).astype(np.float64)
    return (high - turns) / (high - low)


def _yarn(rope: Config, base: float, head_size: int, original: int) -> Floats:
    def pair_that_makes(turns: float) -> float:
        return head_size / 2 * math.log(original / (turns * math.tau), base)

    first = pair_that_makes(rope.positive("beta_fast", 32))
    last = pair_that_makes(rope.positive("beta_slow", 1))
    if rope.flag("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return (np.arange(head_size // 2, dtype=np.float64) - first) / (last - first or 0.001)


def _yarn_amplitude(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope.positive("mscale")) / (
            1 + growth * rope.positive("mscale_all_dim")
        )
    return 1 + growth
