"""The cases of experts that a GPU runs too, on the CPU's reference path."""

import pytest

from support.torch_expert_cases import *  # noqa: F403


@pytest.fixture
def require():
    return lambda format: None
