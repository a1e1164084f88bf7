"""examples/c, built from the installed wheel."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from support import c_example
from support.gpu import torch


def test_it_prints_the_exact_product(tmp_path):
    torch.cuda.init()
    mapped = Path("/proc/self/maps").read_text().split()
    driver = next(path for path in mapped if "/libcuda.so" in path)
    printed = subprocess.check_output(
        [c_example.build(sys.executable, driver, tmp_path)], text=True
    )
    np.testing.assert_array_equal(np.loadtxt(printed.splitlines()), c_example.expected_product())
