"""Attention's kernels on the cards that cannot run its GPU tests here."""

import pytest

from precast_build.core.compiler import compile_all
from precast_build.core.errors import BuildError
from precast_build.operators.attention.operator import Attention
from precast_build.operators.attention.programs import Attending, Storing
from precast_build.operators.attention.signature import FP8_CACHES, HEAD_SIZES, Format
from precast_build.targets.cuda.architectures import ARCHITECTURES, SMALLEST_SHARED_MEMORY

EVERY_FORMAT = [
    Format(dtype, cache, size)
    for size in HEAD_SIZES
    for dtype in ("float16", "bfloat16")
    for cache in (dtype, *FP8_CACHES)
]
LARGEST = Format("float16", "fp8_e4m3", 256)


def launches_on(architecture, program):
    unit = program, ARCHITECTURES[architecture]
    return compile_all([unit], set()).compiled[unit].module.launches


@pytest.mark.parametrize(
    "format",
    [f if f == LARGEST else pytest.param(f, marks=pytest.mark.slow) for f in EVERY_FORMAT],
    ids=lambda format: format.name,
)
def test_the_portable_kernels_compile_for_an_a100_and_fit_a_geforce(format):
    decoding, prompts = launches_on("sm_80", Attending(format, is_hopper=False))
    assert 0 < decoding.shared_bytes <= SMALLEST_SHARED_MEMORY
    assert 0 < prompts.shared_bytes <= SMALLEST_SHARED_MEMORY


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_storing_kernels_compile_for_every_card(architecture):
    assert [launch.shared_bytes for launch in launches_on(architecture, Storing())] == [0] * 4


def test_a_head_size_without_kernels_is_refused_with_the_choices():
    with pytest.raises(BuildError, match=r"head_sizes\[1\]: 80 is no head size; use one of 64, 96"):
        Attention().read_table({"kind": "attention", "head_sizes": [64, 80]}, "operator")
