"""The CPU's references of attention and RoPE, in the cases that a GPU's kernels must pass."""

import pytest

from support.attention_batches import Batch, Format, random_batch
from support.attention_cases import *  # noqa: F403
from support.attention_oracle import assert_attention
from support.rope_cases import *  # noqa: F403


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def format():
    return Format("bfloat16", "fp8_e4m3", 16)


@pytest.fixture
def rope_format(format):
    return format._replace(head_size=32)


@pytest.fixture(params=["decode", pytest.param("mixed", marks=pytest.mark.slow)])
def variant(request):
    return request.param


@pytest.mark.parametrize("seed", range(20))
def test_random_calls(device, variant, seed):
    random_batch(device, Format("float16", "float16", 32), variant, seed).check()


def test_the_bounds_notice_one_key_too_few(device):
    batch = Batch(device, Format("bfloat16", "bfloat16", 64), ((4, 2000),), window=1000)
    with pytest.raises(AssertionError, match=r"1 of 1 sequences are wrong.*\n0 has keys 0:2000"):
        assert_attention(batch.run(window=999), batch.call)
