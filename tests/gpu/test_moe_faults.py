"""The inputs on which users have seen other libraries' experts fail."""

import numpy as np
import pytest

import precast
from precast._operators.moe import gpu
from support.experts import USUAL, Twins, assert_same_bits, matrices, routing, rows
from support.gpu import torch

FORMATS = [USUAL, "fp8_e4m3_block_fp8_e4m3_g128"]
LARGE = 24 * 2**30  # the bytes of a GPU that has room for the largest cases


def poison_free_memory():
    """The next scratch comes from these blocks of torch's cache."""
    for size in (2**26, 2**19):
        torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [4, 200])
def test_padding_rows_of_nan_leave_the_other_rows_alone(format, tokens):
    layer = Twins.of(format)
    x, (ids, weights) = layer.x(tokens), routing(tokens, 3, 6)
    expected = precast.moe(x, layer.gpu, ids, weights)
    x[1::4], x[2::4, 7], weights[1::4], ids[1::4] = torch.nan, torch.inf, torch.nan, 0
    poison_free_memory()
    y = precast.moe(x, layer.gpu, ids, weights)
    assert_same_bits(y[0::4], expected[0::4])
    assert_same_bits(y[3::4], expected[3::4])
    assert y[1::4].isnan().all()


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_token_may_choose_one_expert_several_times(tokens):
    layer = Twins.of()
    x, (ids, weights) = layer.x(tokens), routing(tokens, 4, 6)
    ids[:] = 5
    layer.assert_close(precast.moe(x, layer.gpu, ids, weights), x, ids, weights)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("tokens", [3, 200])
def test_ids_without_an_expert_add_nothing(format, dtype, tokens):
    layer = Twins.of(format, down_bias=np.ones((6, 384)))
    x, (ids, weights) = layer.x(tokens), routing(tokens, 3, 6)
    ids[0], ids[1:, 0], ids[2, 1] = -1, 6, 2**31 - 1 if dtype == "int32" else 2**32 + 1
    ids, weights[0] = ids.to(getattr(torch, dtype)), torch.nan
    poison_free_memory()
    y = precast.moe(x, layer.gpu, ids, weights)
    layer.assert_close(y, x, ids, weights)
    assert not y[0].any()
    assert not precast.moe(x, layer.gpu, torch.full_like(ids, -1), weights).any()
    assert precast.moe(x[:0], layer.gpu, ids[:0], weights[:0]).shape == (0, 384)


@pytest.mark.parametrize("tokens", [2, 200])
def test_an_expert_map(tokens):
    layer = Twins.of()
    x, (ids, weights) = layer.x(tokens), routing(tokens, 8, 24)
    expert_map = torch.full((24,), -1, dtype=torch.int32, device="cuda")
    expert_map[3::4], expert_map[0], ids[0, :2] = torch.arange(5, -1, -1), 6, torch.tensor([-1, 24])
    y = precast.moe(x, layer.gpu, ids, weights, expert_map=expert_map)
    layer.assert_close(y, x, ids, weights, expert_map)


@pytest.mark.parametrize("format", FORMATS)
def test_a_hundred_runs_give_the_same_bits(format):
    layer = Twins.of(format, experts=16)
    x, routed = layer.x(2048), routing(2048, 4, 16)
    runs = torch.stack([precast.moe(x, layer.gpu, *routed) for _ in range(100)])
    assert_same_bits(runs, runs[:1].expand_as(runs))


@pytest.mark.parametrize("format", rows())
def test_batch_invariance(format):
    layer = Twins.of(format, hidden=640, inner=264, batch_invariant=True)
    x, (ids, weights) = layer.x(2000), routing(2000, 2, 6)
    whole = precast.moe(x, layer.gpu, ids, weights)
    layer.assert_close(whole[:9], x[:9], ids[:9], weights[:9])
    for tokens in (1, 64, 257):
        last = slice(-tokens, None)
        assert_same_bits(precast.moe(x[last], layer.gpu, ids[last], weights[last]), whole[last])


@pytest.mark.parametrize(("experts", "top_k"), [(60, 1), (60, 6), (60, 10), (1, 1), (1100, 40)])
def test_any_number_of_experts_and_of_slots(experts, top_k):
    Twins.of(experts=experts, hidden=128, inner=48).assert_right((1, 33), top_k)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 130])
def test_a_first_call_in_a_graph_replays_with_any_routing(format, tokens):
    layer = Twins.of(format, experts=7, inner=136 + tokens)
    x, (ids, weights) = layer.x(tokens), routing(tokens, 2, 7)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = precast.moe(x, layer.gpu, ids, weights)
    for new_ids in (routing(tokens, 2, 7, seed=1)[0], 3, -1, routing(tokens, 2, 7, seed=2)[0]):
        ids[:] = new_ids
        graph.replay()
        layer.assert_close(y, x, ids, weights)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 100])
def test_a_layer_may_read_the_result_of_the_one_before(format, tokens):
    layer, routed = Twins.of(format, limit=2.0), routing(tokens, 2, 6)

    def chain(wait):
        x = layer.x(tokens)
        for _ in range(6):
            x = precast.moe(x, layer.gpu, *routed)
            wait()
        return x

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(10**7)  # so that all the launches are queued before the first begins
    assert_same_bits(chain(lambda: None), expected)


def test_chunks_of_tokens_give_the_same_bits_and_bound_the_scratch(monkeypatch):
    layer = Twins.of(batch_invariant=True)
    x, routed = layer.x(5000), routing(5000, 4, 6)
    expected = precast.moe(x, layer.gpu, *routed)
    monkeypatch.setattr(gpu, "MOST_SCRATCH_BYTES", 2**21)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = precast.moe(x, layer.gpu, *routed)
    assert torch.cuda.max_memory_allocated() - before <= y.nbytes + 2**21
    assert_same_bits(y, expected)
    shared = torch.cat([x, x])  # An earlier chunk's results would land on a later one's x.
    with pytest.raises(precast.InputError, match="out overlaps x"):
        precast.moe(shared[:5000], layer.gpu, *routed, shared[2500:7500])
    precast.moe(shared[:5000], layer.gpu, *routed, shared[5000:])
    assert_same_bits(shared, torch.cat([x, expected]))


@pytest.mark.skipif(torch.cuda.mem_get_info()[1] < LARGE, reason="the GPU is too small")
@pytest.mark.parametrize("scratch_bytes", [gpu.MOST_SCRATCH_BYTES, 2**34])
def test_more_results_than_int32_can_count(scratch_bytes, monkeypatch):
    monkeypatch.setattr(gpu, "MOST_SCRATCH_BYTES", scratch_bytes)
    layer, tokens = Twins.of(experts=8, hidden=7168, inner=32), 56_000
    x, (ids, weights) = layer.x(100).repeat(tokens // 100, 1), routing(tokens, 8, 8)
    y, some = precast.moe(x, layer.gpu, ids, weights), slice(None, None, 5599)
    layer.assert_close(y[some], x[some], ids[some], weights[some])
    del x, y
    torch.cuda.empty_cache()


@pytest.mark.skipif(torch.cuda.mem_get_info()[1] < LARGE, reason="the GPU is too small")
def test_more_weights_than_int32_can_count():
    gate_up, down = matrices(USUAL, 3, 2 * 2048, 4096), matrices(USUAL, 3, 4096, 2048)
    layer = Twins(USUAL, (gate_up * 171)[:512], (down * 171)[:512])
    for tokens in (1, 600):
        x, (ids, weights) = layer.x(tokens), routing(tokens, 2, 512)
        ids[0] = torch.tensor([511, 300])
        y = precast.moe(x, layer.gpu, ids, weights)
        layer.assert_close(y[:1], x[:1], ids[:1], weights[:1])
