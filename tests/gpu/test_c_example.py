"""examples/c, built from the installed wheel."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import c_example
from support.decoder_kernels import formats_of
from support.experts import USUAL, require_experts
from support.gpu import pack_under_test, torch


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    torch.cuda.init()
    mapped = Path("/proc/self/maps").read_text().split()
    driver = next(path for path in mapped if "/libcuda.so" in path)
    return c_example.build(sys.executable, driver, tmp_path_factory.mktemp("c"))


def test_it_prints_the_exact_product(example):
    printed = subprocess.check_output([example], text=True)
    np.testing.assert_array_equal(np.loadtxt(printed.splitlines()), c_example.expected_product())


def test_the_experts_give_what_it_works_out_on_the_host(example):
    require_experts(USUAL)
    command = [example.with_name("experts"), *filter(None, [pack_under_test().path])]
    *rows, verdict = subprocess.check_output(command, text=True).splitlines()
    found, expected = np.loadtxt(rows).T
    assert verdict == "right"
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.02 * np.abs(expected).max())


def test_the_decoders_steps_give_what_it_works_out_on_the_host(example):
    if ("bfloat16", "bfloat16", 64) not in formats_of("attention"):
        pytest.skip("the pack lacks their kernels")
    command = [example.with_name("decoder"), *filter(None, [pack_under_test().path])]
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "right"
