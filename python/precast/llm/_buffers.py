"""All the memory that a generation uses, allocated before its first step."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._spec.dtypes import ACTIVATION_TYPES
from precast._spec.errors import InputError
from precast.llm._description import Decoder
from precast.llm._layers import Weights

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Capacity:
    tokens: int  # in one step
    sequences: int  # in one step
    length: int  # of one sequence
    pages: int


class Buffers:
    def __init__(self, decoder: Decoder, weights: Weights, capacity: Capacity) -> None:
        self.capacity = capacity
        tokens, rows, dtype = capacity.tokens, capacity.sequences, weights.dtype
        self.cache = _new_cache(decoder, weights, capacity.pages)
        ropes = {block.rope for block in decoder.blocks}
        self.angles = {rope: rope.table(capacity.length) for rope in ropes}

        # The host fills these before a step.
        self.tokens = _filled(tokens, "int32")
        self.query_starts = _filled(rows + 1, "int32")
        self.lengths = _filled(rows, "int32")
        self.page_table = _filled((rows, pages_for(capacity.length)), "int32")
        self.last_tokens = _filled(rows, "int32")  # those whose logits are wanted
        self.seeds = _filled(rows, "int64")
        self.counters = _filled(rows, "int64")
        self.seen = _filled((rows, decoder.vocabulary), "bool")

        # A step's operators pass their results on in these.
        self.residual = _filled((tokens, decoder.hidden), dtype)
        self.normed = _filled((tokens, decoder.hidden), dtype)
        self.update = _filled((tokens, decoder.hidden), dtype)  # which the next norm adds
        self.q = _filled((tokens, decoder.heads, decoder.head_size), dtype)
        self.k = _filled((tokens, decoder.kv_heads, decoder.head_size), dtype)
        self.v = _filled(self.k.shape, dtype)
        self.mixed = _filled(self.q.shape, dtype)
        self.inner = _filled((tokens, decoder.inner), dtype)
        if (mixture := decoder.mixture) is not None:
            self.router_logits = _filled((tokens, mixture.experts), "float32")
            self.expert_ids = _filled((tokens, mixture.top_k), "int32")
            self.expert_weights = _filled((tokens, mixture.top_k), "float32")
        self.last = _filled((rows, decoder.hidden), dtype)

        # The host reads these after a step.
        self.logits = _filled((rows, decoder.vocabulary), "float32")
        self.chosen = _filled(rows, "int32")


def _new_cache(decoder: Decoder, weights: Weights, pages: int) -> NDArray[Any]:
    """[layers, keys and values, pages, page size, KV heads, D]."""
    shape = (len(decoder.blocks), 2, pages, PAGE_SIZE, decoder.kv_heads, decoder.head_size)
    dtype = ACTIVATION_TYPES[weights.cache_dtype].storage
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise InputError(
            f"a cache of {pages * PAGE_SIZE} tokens takes {size / 2**30:.1f} GiB, and this machine "
            f"has {memory / 2**30:.1f}: lower max_tokens or cache_tokens, or shorten the prompts"
        )
    return _filled(shape, dtype)


def _filled(shape: int | tuple[int, ...], dtype: str) -> NDArray[Any]:
    """Zeros whose memory is taken now. That of `np.zeros` is taken as the steps first use it."""
    return np.full(shape, 0, dtype)
