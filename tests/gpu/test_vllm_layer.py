"""The vLLM plug-in's weight processing and `apply`, without vLLM."""

import pytest

from support import gpu
from support.device_weight_cases import *  # noqa: F403
from support.rank_cases import *  # noqa: F403


@pytest.fixture
def require():
    return gpu.require
