"""Tests of a layer's attention over vLLM's cache, for any device and without vLLM.

A module imports them, and provides `device`.
"""

import itertools

import pytest
import torch

import precast
from precast.integrations.vllm._attention.layer import Batch, Cache, LayerAttention, Rotation
from precast.integrations.vllm._attention.tables import table_of
from support.attention_oracle import assert_attention, assert_same_bits, raw, store

HEADS, KV_HEADS, SIZE, PAGE, PAGES, WIDTH = 8, 2, 128, 16, 40, 12
DTYPE = torch.bfloat16
DECODING, MIXED = ((150, 1), (17, 1), (32, 1)), ((150, 1), (90, 70), (5, 5))  # lengths and queries


class Step:
    """Random tokens, of which the last three are padding, and a cache with axes in that order."""

    def __init__(self, device, sizes, order=(0, 2, 1), cache_type=DTYPE):
        torch.manual_seed(0)
        lengths, counts = torch.tensor(sizes, dtype=torch.int32).T.contiguous().to(device)
        table = torch.randperm(PAGES)[: 3 * WIDTH].view(3, WIDTH).to(device, torch.int32)
        places = [torch.arange(length - count, length).to(device) for length, count in sizes]
        slots = [row[at // PAGE] * PAGE + at % PAGE for row, at in zip(table, places, strict=True)]
        self.batch = Batch(
            query_starts=torch.cat([counts[:1] * 0, counts.cumsum(0)]).int(),
            lengths=lengths,
            page_table=table,
            slots=torch.cat(slots),
            positions=torch.cat([*places, places[0].new_zeros(3)]),
            max_queries=int(counts.max()),
        )
        qkv = torch.randn(len(self.batch.positions), HEADS + 2 * KV_HEADS, SIZE).to(device, DTYPE)
        self.q, self.k, self.v = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        self.out = torch.full(self.q.shape, torch.nan, dtype=DTYPE, device=device)
        sizes = [(PAGES, KV_HEADS, PAGE)[axis] for axis in order]
        pages = torch.randn(*sizes, 2 * SIZE).to(device, cache_type).movedim((0, 1, 2), order)
        scales = torch.tensor([0.5, 2.0], device=device), torch.tensor(0.25, device=device)
        self.cache = Cache.of(pages, *(scales if cache_type != DTYPE else (None, None)))
        self._before = [raw(half).clone() for half in self.cache[:2]]

    def arguments(self):
        return self.q, self.k, self.v, self.out, self.cache, self.batch

    def check(self, layer, q, k):
        """With the q and k that attention should have used."""
        batch, cache = self.batch, self.cache
        for half, before, rows, scale in zip(
            cache[:2], self._before, (k, self.v), cache[2:], strict=True
        ):
            store(before.view(half.dtype), batch.slots, rows[: len(batch.slots)], scale)
            assert_same_bits(half, before.view(half.dtype), "the cache")
        call = dict(zip(("q", "k", "v", "k_scale", "v_scale"), (q, *cache), strict=True))
        assert_attention(self.out, call | vars(batch) | vars(layer))


def rotation_of(step, positions):
    speeds = 1e4 ** -(torch.arange(0, SIZE, 2, device=positions.device) / SIZE)
    rotary = precast.Rotary(table_of(speeds, 1.25, 200))
    q, k = step.q.clone(), step.k.clone()
    precast.rope(q, k, positions, rotary)
    return Rotation(rotary, positions), q, k


@pytest.mark.parametrize("sizes", [DECODING, MIXED])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_every_layout_of_the_cache(device, order, sizes):
    step, layer = Step(device, sizes, order), LayerAttention(0.1)
    layer.append(*step.arguments())
    step.check(layer, step.q, step.k)


@pytest.mark.parametrize("sizes", [DECODING, MIXED])
@pytest.mark.parametrize("cache_type", [DTYPE, torch.float8_e4m3fn])
@pytest.mark.parametrize("way", ["append", "store_and_read"])
def test_a_window_a_cap_and_sinks(device, way, cache_type, sizes):
    sinks = torch.nn.Parameter(torch.linspace(-2, 4, HEADS).to(device, DTYPE))
    step = Step(device, sizes, cache_type=cache_type)
    layer = LayerAttention(0.1, window=20, soft_cap=2.0, sinks=sinks)
    q, k = step.q.clone(), step.k.clone()
    with torch.inference_mode():
        getattr(layer, way)(*step.arguments())
        step.check(layer, q, k)


@pytest.mark.parametrize("sizes", [DECODING, MIXED])
@pytest.mark.parametrize("shift", [0, 7])
def test_rope_takes_the_models_positions(device, shift, sizes):
    step, layer = Step(device, sizes), LayerAttention(0.1, read_ahead=True)
    positions = step.batch.positions + shift if shift else step.batch.positions
    rotation, q, k = rotation_of(step, positions)
    before = step.q.clone()
    layer.append(*step.arguments(), rotation)
    step.check(layer, q, k)
    assert_same_bits(step.q, before)


@pytest.mark.parametrize("queries", [1, 40, 171])
def test_a_prompt_sees_the_key_that_another_sequence_stores_in_the_same_step(device, queries):
    step = Step(device, ((16 + queries, queries), (16, 1), (32, 1)))
    step.batch.page_table[0, 0] = step.batch.page_table[1, 0]
    step.batch.shares_new_keys, layer = True, LayerAttention(0.1)
    step.v[queries] = 100.0
    layer.append(*step.arguments())
    step.check(layer, step.q, step.k)


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_an_encoders_sequences_see_only_themselves(device, batch_invariant, window):
    step = Step(device, ((70, 70), (3, 3), (131, 131)))
    layer = LayerAttention(0.1, window=window, batch_invariant=batch_invariant)
    step.batch.causal = False
    layer.encode(step.q, step.k, step.v, step.out, step.batch)
    for start, end in itertools.pairwise(step.batch.query_starts.tolist()):
        q, k, v, out = (t[None, start:end] for t in (step.q, step.k, step.v, step.out))
        assert_attention(out, {"q": q, "k": k, "v": v, "causal": False} | vars(layer))
        if batch_invariant:
            starts = step.batch.query_starts.new_tensor([0, end - start])
            alone = Batch(**vars(step.batch) | {"query_starts": starts, "max_queries": end - start})
            layer.encode(q[0], k[0], v[0], result := torch.empty_like(out[0]), alone)
            assert_same_bits(result, out[0])
    assert not step.out[-3:].any()
