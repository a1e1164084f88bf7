"""A decoder's operators under Inductor, with their kernels."""

import pytest

from support.decoder_kernels import formats_of

# isort: split
from support.attention_batches import Format
from support.torch_decoder_cases import *  # noqa: F403

NEEDED = {Format("bfloat16", cache, 128) for cache in ("bfloat16", "fp8_e4m3")}
pytestmark = pytest.mark.skipif(
    not NEEDED.issubset(formats_of("attention")), reason="the pack lacks a decoder's kernels"
)
