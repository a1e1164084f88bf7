"""Attention and its neighbours with torch's tensors, against torch's own operators."""

import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

import precast
from support import fake_cupy
from support.pages import python_blocks

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_tensors_with_their_heads_first(causal):
    q, k, v = torch.randn(2, 10, 9, 16).bfloat16().split([6, 2, 2], dim=1)
    y = precast.attention(*(t.transpose(1, 2) for t in (q, k, v)), causal=causal)
    right = functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=causal, enable_gqa=True
    )
    torch.testing.assert_close(y.double(), right.transpose(1, 2), rtol=2**-8, atol=1e-9)


def test_a_norm_writes_into_tensors():
    x, residual = torch.randn(2, 3, 32).bfloat16()
    weight, total = torch.randn(32), x + residual
    codes, scales = precast.rms_norm(x, weight, residual=residual, out_dtype=torch.float8_e4m3fn)
    assert torch.equal(residual, total)
    right = functional.rms_norm(total.float(), (32,), weight, 1e-6)
    torch.testing.assert_close(codes.float() * scales, right, rtol=2**-4 + 2**-8, atol=1e-4)


def test_rope_writes_an_fp8_tensor_and_tells_autograd():
    q, k, v = (torch.randn(1, 2, 2).half() for _ in range(3))
    k_cache, v_cache = (torch.zeros(1, 1, 2, 2).to(torch.float8_e4m3fn) for _ in range(2))
    right, zero = torch.stack([-k[..., 1], k[..., 0]], dim=2), torch.zeros(1, dtype=torch.int64)
    quarter_turn = precast.Rotary(torch.tensor([[0.0, 1.0]]))
    precast.rope(q, k, zero, quarter_turn, v=v, k_cache=k_cache, v_cache=v_cache, slots=zero)
    assert torch.equal(k, right) and k._version == 1
    assert torch.equal(k_cache[0].float(), right.to(k_cache.dtype).float())


def test_greedy_sampling():
    logits = torch.randn(4, 50)
    assert torch.equal(precast.sample(logits), logits.argmax(1).int())


def test_a_first_argument_that_is_no_array_is_blamed_and_not_the_next():
    with pytest.raises(precast.InputError, match=r"^x is a list"):
        precast.rms_norm([1.0], torch.ones(1))


def test_libraries_do_not_mix():
    with pytest.raises(precast.InputError, match="pass a torch array, like x"):
        precast.rms_norm(torch.ones(4).half(), np.ones(4, np.float16))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: precast.attention(x, x, x),
        lambda x: precast.rope(x, x, x, precast.Rotary(x)),
        lambda x: precast.rms_norm(x, x),
        lambda x: precast.sample(x),
        lambda x: precast.sample(torch.ones(2, 8), temperature=x),
    ],
)
def test_an_array_on_another_kind_of_device_is_refused(call):
    with pytest.raises(precast.InputError, match="is on meta: move all arrays to the CPU"):
        call(torch.empty(2, 8, device="meta"))


def test_arrays_of_two_libraries_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    with pytest.raises(precast.InputError, match="weight is a ndarray: pass a torch array, like x"):
        precast.rms_norm(torch.ones(2, 8), fake_cupy.ndarray(2**40, (8,)))


def test_the_programs_of_the_manual():
    exec("\n".join(python_blocks("attention.md")), names := {})
    assert names["y"].isfinite().all()
    assert names["tokens"].shape == (2,)
