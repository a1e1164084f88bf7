"""All the memory that a generation uses, allocated before its first step."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from precast._spec.dtypes import ACTIVATION_GROUP_SIZE, ACTIVATION_TYPES
from precast._spec.expression import ceil_div, round_up
from precast.llm._description import Decoder
from precast.llm._layers import Weights
from precast.llm._place import Array, Place

PAGE_SIZE = 16
_RUN = 4  # words, so that every part of a block is aligned to 16 bytes

Form = tuple[tuple[int, ...], str]  # a shape and a type


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def rounded(count: int) -> int:
    """One of 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192 and so on."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 32 < count <= power * 3 // 4 else power


@dataclass(frozen=True)
class Capacity:
    tokens: int  # in one step
    sequences: int  # in one step
    width: int  # the pages of one sequence
    pages: int

    def __or__(self, other: Capacity) -> Capacity:
        return Capacity(*map(max, astuple(self), astuple(other)))

    def holds(self, other: Capacity) -> bool:
        return self | other == self

    def rounded(self, with_pages: bool) -> Capacity:
        pages = rounded(self.pages) if with_pages else self.pages
        return Capacity(rounded(self.tokens), rounded(self.sequences), rounded(self.width), pages)


class Size(NamedTuple):
    """All that a step's calls depend on. Each number is rounded up, so there are few sizes."""

    tokens: int
    sequences: int
    queries: int  # the most tokens of one sequence
    width: int


class Inputs(NamedTuple):
    """What the host tells a step. These are views of one block, which crosses in one copy.

    Rows beyond the batch are zeros, apart from `query_starts`, which goes on with its last value.
    """

    fresh: Array  # tokens of prompts
    sources: Array  # each token's place in `Buffers.known`
    query_starts: Array
    lengths: Array
    last_tokens: Array  # those whose logits are wanted
    seeds: Array
    counters: Array
    page_table: Array

    @staticmethod
    def words(size: Size) -> list[int]:
        tokens, rows, _, width = size
        return [tokens, tokens, rows + 1, rows, rows, 2 * rows, rows, rows * width]

    @classmethod
    def block_words(cls, size: Size) -> int:
        return sum(round_up(count, _RUN) for count in cls.words(size))

    @classmethod
    def within(cls, block: Array, size: Size) -> Inputs:
        parts, start = [], 0
        for count in cls.words(size):
            parts.append(block[start : start + count])
            start += round_up(count, _RUN)
        plain = cls(*parts)
        table = plain.page_table.reshape(size.sequences, size.width)
        return plain._replace(seeds=plain.seeds.view("int64"), page_table=table)


def forms_for(decoder: Decoder, weights: Weights, capacity: Capacity) -> dict[str, Form]:
    tokens, rows, dtype = capacity.tokens, capacity.sequences, weights.dtype
    hidden, heads, size = decoder.hidden, decoder.heads, decoder.head_size
    cache_shape = (len(decoder.blocks), 2, capacity.pages, PAGE_SIZE, decoder.kv_heads, size)
    largest = Size(tokens, rows, tokens, capacity.width)
    forms: dict[str, Form] = {
        "cache": (cache_shape, ACTIVATION_TYPES[weights.cache_dtype].storage),
        "words": ((2 * round_up(rows, _RUN) + Inputs.block_words(largest),), "int32"),
        "tokens": ((tokens,), "int32"),
        **dict.fromkeys(("residual", "normed", "update"), ((tokens, hidden), dtype)),
        "codes": ((tokens, hidden), "uint8"),
        "scales": ((tokens * ceil_div(hidden, ACTIVATION_GROUP_SIZE),), "float32"),
        "qkv": ((tokens, (heads + 2 * decoder.kv_heads) * size), dtype),
        "mixed": ((tokens, heads, size), dtype),
        "last": ((rows, hidden), dtype),
        "logits": ((rows, decoder.vocabulary), "float32"),
        "seen": ((rows, decoder.vocabulary), "bool"),
    }
    if not all(block.has_experts for block in decoder.blocks):
        forms["gate_up"] = (tokens, 2 * decoder.inner), dtype
        forms["inner"] = (tokens, decoder.inner), dtype
    if (mixture := decoder.mixture) is not None:
        forms["router_logits"] = (tokens, mixture.experts), "float32"
        forms["expert_ids"] = (tokens, mixture.top_k), "int32"
        forms["expert_weights"] = (tokens, mixture.top_k), "float32"
    return forms


def bytes_for(decoder: Decoder, weights: Weights, capacity: Capacity) -> int:
    forms = forms_for(decoder, weights, capacity).values()
    angles = len({block.rope for block in decoder.blocks}) * capacity.width * PAGE_SIZE
    arrays = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in forms)
    return arrays + angles * decoder.head_size * 4


class Buffers:
    cache: Array  # [layers, keys and values, pages, page size, KV heads, D]
    words: Array  # a step's outputs, and then its inputs

    # A step's operators pass their results on in these.
    tokens: Array
    residual: Array
    normed: Array
    codes: Array  # with the next, `normed` for products that take 8 bits
    scales: Array
    update: Array  # which the next norm adds
    qkv: Array
    mixed: Array
    gate_up: Array
    inner: Array
    router_logits: Array
    expert_ids: Array
    expert_weights: Array
    last: Array
    logits: Array
    seen: Array

    def __init__(self, decoder: Decoder, weights: Weights, place: Place, room: Capacity) -> None:
        self.capacity = room
        for name, form in forms_for(decoder, weights, room).items():
            setattr(self, name, place.zeros(*form))
        ropes = {block.rope for block in decoder.blocks}
        self.angles = {rope: place.constant(rope.table(room.width * PAGE_SIZE)) for rope in ropes}
        self.row_numbers = place.constant(np.arange(room.sequences, dtype=np.int32))

        # The outputs are the bits of each row's first logit, and then each row's new token.
        self.output_rows = rows = round_up(room.sequences, _RUN)
        self.outputs, self.inputs = self.words[: 2 * rows], self.words[2 * rows :]
        self.known = self.words[rows:]  # the last step's new tokens, and then the fresh ones
