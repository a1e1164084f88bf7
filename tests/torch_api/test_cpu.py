"""The cases that a GPU runs too, on the CPU's reference path."""

import pytest

from support import torch_cases
from support.torch_cases import *  # noqa: F403


@pytest.fixture
def supported():
    return lambda weight, **options: None


@pytest.mark.slow
def test_inductor():
    torch_cases.test_one_compiled_graph_serves_every_batch_and_a_reload("cpu", "inductor")
