"""RoPE's kernels, against float64. The cases that need no GPU come from support/."""

import pytest

import precast
from support.decoder_kernels import formats_of, needs_a_large_gpu, write_late
from support.gpu import torch

# isort: split
from support.attention_batches import TURNS
from support.attention_oracle import assert_same_bits, checked_rope
from support.rope_cases import *  # noqa: F403
from support.rope_cases import rope_call

FORMATS = formats_of("rope")
WRITTEN = ("q", "k", "k_cache", "v_cache")


@pytest.fixture(params=FORMATS, ids=str)
def rope_format(request):
    return request.param


@pytest.mark.parametrize("tokens", [1, 4099, 70_000])
def test_numbers_of_tokens(device, rope_format, tokens):
    checked_rope(**rope_call(device, rope_format, tokens, heads=2, kv_heads=1))


@needs_a_large_gpu
@pytest.mark.parametrize("rope_format", FORMATS[:1], ids=str)
def test_slots_and_rows_beyond_what_int32_can_count(device, rope_format):
    near, far = (rope_call(device, rope_format) for _ in range(2))
    checked_rope(**near)
    q, cache = far["q"], far["k_cache"]
    memory = torch.empty(2**31 + 2**20, dtype=q.dtype, device=device)
    far["q"] = memory.as_strided(q.shape, (2**29, *q.stride()[1:])).copy_(q)
    pages = 2**31 // cache.stride(0) + len(cache)
    caches = torch.empty(pages, *cache.shape[1:3], 2, 128, dtype=cache.dtype, device=device)
    far["k_cache"], far["v_cache"] = caches.unbind(3)
    caches[-len(cache) :].view(torch.uint8).fill_(0xFF)
    far["slots"] += (pages - len(cache)) * cache.shape[1]
    precast.rope(**far)
    for name in WRITTEN:
        assert_same_bits(far[name][-len(near[name]) :], near[name], name)
    del memory, caches, far
    torch.cuda.empty_cache()


def test_a_first_call_in_a_graph(device, rope_format):
    expected, call = (rope_call(device, rope_format, heads=11) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        precast.rope(**call)
    graph.replay()
    checked_rope(**expected, dependent_launch=False)
    for name in WRITTEN:
        assert_same_bits(call[name], expected[name], name)


@pytest.mark.parametrize("rope_format", FORMATS[-1:], ids=str)
def test_nothing_is_touched_before_the_previous_kernel_ends(device, rope_format):
    expected = rope_call(device, rope_format, turn=TURNS[5])
    checked_rope(**expected)
    for late, tensor in (expected | vars(expected["rotary"])).items():
        if torch.is_tensor(tensor):
            call = rope_call(device, rope_format, turn=TURNS[5])
            write_late((call | vars(call["rotary"]))[late])
            precast.rope(**call)
            for name in WRITTEN:
                assert_same_bits(call[name], expected[name], f"{name}, when {late} came late")
