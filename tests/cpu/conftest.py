"""These tests need only NumPy and pytest, so that they also run under an emulator."""

import warnings

import pytest

import precast
from precast._packs.cpu import supported_instruction_sets


@pytest.fixture(params=supported_instruction_sets())
def instructions(request):
    """Each instruction set that this processor has. Falling back to the reference is a failure."""
    with warnings.catch_warnings(), precast.cpu_kernels(request.param):
        warnings.simplefilter("error")
        yield request.param
