"""Builds examples/c as its documentation says, and knows what it should print."""

import importlib.util
import subprocess
from pathlib import Path

import numpy as np

from support import ROOT

M, N, K, GROUP_SIZE = 2, 8, 250, 128


def build(python, driver, folder, source=ROOT / "examples" / "c", program="matmul"):
    """Against the wheel that `python` has, and the libcuda.so.1 at the path `driver`."""
    command = [python, "-m", "precast", "info", "--cmake-dir"]
    cmake_dir = subprocess.check_output(command, text=True).strip()
    cuda = Path(*importlib.util.find_spec("nvidia.cu13").submodule_search_locations)
    command = ["cmake", "-S", source, "-B", folder, "-G", "Ninja"]
    command += [f"-Dprecast_DIR={cmake_dir}", f"-DCUDA_DRIVER={driver}"]
    command += [f"-DCUDA_INCLUDE_DIR={cuda / 'include'}"]
    subprocess.run(
        [*command, "-DCMAKE_C_FLAGS=-std=c99 -pedantic -Wall -Wextra -Werror"], check=True
    )
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / program


def expected_product():
    """Every weight and every sum is exact in the kernels' types."""
    m, n, k = np.arange(M)[:, None], np.arange(N)[:, None], np.arange(K)
    weight = ((n + k * k // 7) % 16 - 8) * (n + k // GROUP_SIZE + 1) / 16
    return ((m + 3 * k) % 11 - 5) @ weight.T
