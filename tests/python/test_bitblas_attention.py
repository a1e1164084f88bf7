"""`FlashAtten` on the CPU."""

import pytest

from support.bitblas_attention_cases import *  # noqa: F403


@pytest.fixture
def device():
    return "cpu"
