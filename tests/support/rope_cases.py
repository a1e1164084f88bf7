"""Cases of RoPE that every device runs. They use the fixtures `device` and `rope_format`."""

import dataclasses

import pytest
import torch

import precast
from support.attention_batches import LAYOUTS, TURNS, Turn, nan_caches
from support.attention_oracle import assert_same_bits, checked_rope


def rope_call(device, format, tokens=5, heads=6, kv_heads=2, turn=TURNS[0], layout=LAYOUTS[0]):
    """q, k and v are views of a fused projection, and the tokens go to shuffled slots."""
    torch.manual_seed(tokens)
    dtype, cache_type = format.types
    fused = torch.randn(tokens, heads + 2 * kv_heads, format.head_size, device=device).to(dtype)
    q, k, v = fused.split([heads, kv_heads, kv_heads], dim=1)
    shape = (tokens // 5 + 2, 5, kv_heads, format.head_size)
    call = {"q": q, "k": k, "v": v, "rotary": turn.rotary(300, q, k)}
    call["k_cache"], call["v_cache"] = nan_caches(shape, cache_type, device, layout)
    call["positions"] = torch.randint(300, (tokens,), device=device, dtype=torch.int32)
    call["slots"] = torch.randperm(5 * shape[0], device=device, dtype=torch.int32)[:tokens]
    if format.has_fp8_cache:
        call["k_scale"] = torch.rand(kv_heads, device=device) + 0.01
        call["v_scale"] = torch.rand((), device=device) + 0.01
    return call


def without_cache(call):
    return {name: call[name] for name in ("q", "k", "positions", "rotary")}


@pytest.mark.parametrize("turn", TURNS, ids=lambda turn: "-".join(map(str, turn)))
def test_every_rotation_of_every_head_size(device, rope_format, turn):
    sizes = (16, 48, 64, 80, 96, 128, 256, *(() if rope_format.has_fp8_cache else (24, 248)))
    for size in sizes:
        call = rope_call(device, rope_format._replace(head_size=size), turn=turn)
        checked_rope(**call, what=f"heads of {size}")


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (7, 1), (32, 8), (40, 40), (128, 3)])
def test_numbers_of_heads(device, rope_format, heads, kv_heads):
    for turn in (Turn(), Turn(q_norm="all", k_norm="all")):
        checked_rope(**rope_call(device, rope_format, 3, heads, kv_heads, turn), what=str(turn))


@pytest.mark.parametrize("norm", ["head", "all"])
def test_norms_of_the_largest_and_smallest_values(device, rope_format, norm):
    call = rope_call(device, rope_format, turn=Turn(q_norm=norm, k_norm=norm))
    call["rotary"] = dataclasses.replace(call["rotary"], eps=0)
    limits = torch.finfo(call["q"].dtype)
    for heads in (call["q"], call["k"]):
        heads[1] *= limits.max / 8
        heads[2] *= limits.tiny
        heads[3, 0, :8] *= limits.max**0.5
    checked_rope(**call)


def test_only_queries_only_keys_or_no_tokens(device, rope_format):
    call = rope_call(device, rope_format)
    checked_rope(**without_cache(call) | {"k": call["k"][:, :0]})
    checked_rope(**call | {"q": call["q"][:, :0]})
    checked_rope(**call | {name: call[name][:0] for name in ("q", "k", "v", "positions", "slots")})


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts_of_the_cache(device, rope_format, layout):
    checked_rope(**rope_call(device, rope_format, 33, layout=layout))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slots_and_positions_out_of_range(device, rope_format, dtype):
    call, far = rope_call(device, rope_format), 2**31 - 1 if dtype == torch.int32 else 2**32 + 1
    call["slots"] = torch.tensor([-1, 14, 15, far, 0], dtype=dtype, device=device)
    call["positions"] = torch.tensor([-1, 299, 300, far, 0], dtype=dtype, device=device)
    checked_rope(**call)
    assert call["q"].isnan().flatten(1).all(1).tolist() == [True, False, True, True, False]


def test_values_beyond_an_fp8_cache_saturate(device, rope_format):
    call = rope_call(device, rope_format)
    call["v"][0, 0, :4] = torch.tensor([60_000, -torch.inf, 1e-6, -0.0])
    call["k"][1] *= 5000
    checked_rope(**call)


def test_position_131071(device, rope_format):
    call = rope_call(device, rope_format)
    call["rotary"], call["positions"][0] = (
        Turn(share=0.125).rotary(2**17, *[call["q"]] * 2),
        131_071,
    )
    checked_rope(**call)


def test_a_token_has_the_same_bits_among_any_others(device, rope_format):
    def turned(tokens):
        call = without_cache(rope_call(device, rope_format, 257, turn=TURNS[5]))
        call |= {name: call[name][-tokens:] for name in ("q", "k", "positions")}
        precast.rope(**call)
        return torch.cat([call["q"], call["k"]], dim=1)

    for tokens in (1, 255):
        assert_same_bits(turned(tokens), turned(257)[-tokens:])
