"""Tests of `FlashAtten` for any device. A module imports them, and provides `device`."""

import pytest
import torch
from torch.nn import functional

from precast import InputError, UnsupportedError, bitblas

SIZES = {"batch": 2, "heads": 4, "seq_len": 70, "dim": 64}


def flash_atten(**options):
    return bitblas.FlashAtten(bitblas.FlashAttenConfig(**SIZES | options), enable_tuning=False)


def queries_keys_values(device, dtype=torch.float16, kv_heads=4):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 70, heads, 64) for heads in (4, kv_heads, kv_heads)]
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def assert_attention(found, q, k, v, is_causal):
    """The weights and the result are each rounded to 16 bits."""
    heads = [tensor.cpu().double().transpose(1, 2) for tensor in (q, k, v)]
    right = functional.scaled_dot_product_attention(*heads, is_causal=is_causal, enable_gqa=True)
    error = (found.cpu() - right.transpose(1, 2)).abs().max()
    assert error < torch.finfo(q.dtype).eps * v.abs().max().item()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("layout", ["nnn", "ntn"])
def test_flash_atten_fills_its_output(device, layout, is_causal):
    q, k, v = queries_keys_values(device)
    keys = k.permute(0, 3, 2, 1).contiguous() if layout == "ntn" else k
    output = torch.full_like(q, torch.nan)
    assert flash_atten(layout=layout, is_causal=is_causal)(q, keys, v, output=output) is output
    assert_attention(output, q, k, v, is_causal)


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_flash_atten_with_other_types_heads_and_sizes(device, kv_heads):
    types = dict.fromkeys(("Q_dtype", "K_dtype", "V_dtype"), "bfloat16")
    operator = flash_atten(**types, Out_dtype="float32", kv_heads=2, batch=1, seq_len=8)
    q, k, v = queries_keys_values(device, torch.bfloat16, kv_heads)
    found = operator(q, k, v)
    assert found.dtype == operator.torch_output_dtype == torch.float32
    assert_attention(found, q, k, v, False)
    assert torch.equal(operator.forward(q, k, v, torch.zeros_like(found)), found)
    assert (operator.heads, operator.source_format, operator.bit) == (4, "bf", 16)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layout": "ntn"}, InputError, r"K has shape \[2, 70, 4, 64\]: pass \[2, 64, 4, 70\]"),
        ({"dim": 128}, InputError, r"Q has shape .* pass \[2, 70, 4, 128\]"),
        ({"kv_heads": 3}, InputError, "a divisor of heads"),
        ({"Q_dtype": "int8"}, UnsupportedError, "Q_dtype 'int8' is not supported"),
        ({"K_dtype": "bfloat16"}, UnsupportedError, "give them all one type"),
        ({"layout": "tnn"}, UnsupportedError, "use nnn, ntn"),
    ],
)
def test_flash_atten_refuses(device, options, error, message):
    with pytest.raises(error, match=message):
        flash_atten(**options)(*queries_keys_values(device))
