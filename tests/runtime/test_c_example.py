"""examples/c, built with the wheel's CMake package. The fake driver shows what it asks for."""

import subprocess

import numpy as np
import pytest
from ml_dtypes import bfloat16

from precast import QuantizedWeight
from support import c_example
from support.c_example import GROUP_SIZE, K, M, N
from support.launches import Launched


@pytest.fixture(scope="module")
def example(clean_python, fake_driver, tmp_path_factory):
    return c_example.build(clean_python, fake_driver / "libcuda.so.1", tmp_path_factory.mktemp("c"))


def test_its_launches_stand_for_the_expected_product(machine, example):
    result = machine.run(example)
    assert (result.returncode, result.stderr) == (0, "")
    assert np.loadtxt(result.stdout.splitlines()).shape == (M, N)
    calls = machine.calls()
    memory = {call["address"]: np.uint8(call["data"]) for call in calls if "data" in call}
    terms, codes, gather, product = launches = [Launched(**c) for c in calls if "kernel" in c]
    (stream,) = {launch.stream for launch in launches}
    assert stream != 0
    assert product.values("weight", "x") == (*codes.values("weight"), *gather.values("y"))

    packed = memory[codes.values("codes")[0]].reshape(N, -1)
    scales = memory[terms.values("scales")[0]].view(np.float32).reshape(N, -1)
    x = memory[gather.values("x")[0]].view(bfloat16).reshape(M, K).astype(np.float32)
    weight = QuantizedWeight._from_packed(
        packed, scales, None, dtype="int4", k=K, group_size=GROUP_SIZE
    )
    np.testing.assert_array_equal(x @ weight.dequantize().T, c_example.expected_product())
    names = [call["call"] for call in calls]
    assert names.count("cuMemAlloc_v2") == names.count("cuMemFree_v2")


def test_no_python_is_in_its_process(example, package):
    loaded = subprocess.check_output(["ldd", example], text=True)
    assert f"=> {package / 'lib' / 'libprecast.so'} " in loaded
    assert [line for line in loaded.splitlines() if "python" in line.split()[0]] == []


def test_finding_the_package_needs_no_driver(machine, package):
    result = machine.precast("info", "--cmake-dir")
    assert result.stdout == f"{package / 'lib' / 'cmake' / 'precast'}\n"
    assert machine.calls() == []
