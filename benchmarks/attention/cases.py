"""The workloads, who runs each of them, and their floors. All have Llama-3 8B's heads in bf16."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from floor import attention_floor_microseconds
from records import AttentionCase

HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 32, 8, 128, 16
CACHE_BYTES = {"bf16": 2, "fp8": 1}  # of an element
FLOOR = "floor"  # stands in the results as a contender does


class Workload(NamedTuple):
    queries: int  # of each sequence
    lengths: tuple[int, ...]  # which count those too


# 16x1024 decodes a token for each of 16 sequences of 1,024, and 16x1024+4 four tokens.
_BATCHES = {1: (128, 1024, 8192, 32768), 16: (128, 1024, 8192), 64: (128, 1024, 4096)}
DECODING = {f"{b}x{n}": Workload(1, (n,) * b) for b, lengths in _BATCHES.items() for n in lengths}
DECODING["ragged"] = Workload(1, tuple(int(20000 * 0.8 ** (13 * b % 32)) + 1 for b in range(32)))
PROMPTS = {
    "16x1024+4": Workload(4, (1024,) * 16),
    "16x8192+4": Workload(4, (8192,) * 16),
    "1x8192+512": Workload(512, (8192,)),
    **{f"prompt {tokens}": Workload(tokens, (tokens,)) for tokens in (512, 2048, 8192)},
}
ROPES = {f"rope {tokens}": Workload(tokens, (tokens,)) for tokens in (1, 64, 4096)}
WORKLOADS = DECODING | PROMPTS | ROPES

OURS = ["precast", "precast_dependent", "precast_unpacked"]
PAGED_PEERS = ["fa3", "xqa", "flashinfer", "triton"]
CONTENDERS = [*OURS, *PAGED_PEERS, "cudnn"]


def entrants(format: str, name: str) -> list[str]:
    """cuDNN has no pages, so it takes only sequences of one length, decoded or whole."""
    if format == "fp8":
        return [*OURS[:2], "fa3", "xqa"] if name in DECODING else []
    if name in ROPES:
        return OURS[:2]
    if name in DECODING:
        return [*OURS[:2], *PAGED_PEERS, *(() if name == "ragged" else ["cudnn"])]
    return [*OURS, "fa3", *(["cudnn"] if name.startswith("prompt") else ())]


def heats(contenders: Collection[str], workloads: Collection[str]) -> list[list[AttentionCase]]:
    every = (
        [AttentionCase(peer, format, name) for peer in entrants(format, name) if peer in contenders]
        for format in CACHE_BYTES
        for name in workloads
    )
    return [heat for heat in every if heat]


def floor_microseconds(format: str, name: str) -> float:
    """RoPE must read q, k and v and write q and the cache. Attention must read the cache."""
    queries, lengths = WORKLOADS[name]
    token_bytes = 2 * KV_HEADS * HEAD_SIZE * CACHE_BYTES[format]
    if name in ROPES:
        return attention_floor_microseconds(2 * queries * (token_bytes + 2 * HEADS * HEAD_SIZE), 0)
    scores = sum(queries * length - queries * (queries - 1) // 2 for length in lengths)
    return attention_floor_microseconds(sum(lengths) * token_bytes, 4 * HEADS * HEAD_SIZE * scores)
