"""examples/c, built with the wheel's CMake package. The fake driver shows what it asks for."""

import subprocess

import numpy as np
import pytest
from ml_dtypes import bfloat16

import precast
from precast import QuantizedWeight
from support import c_example
from support.c_example import GROUP_SIZE, K, M, N
from support.decoder_arrays import angle_table
from support.expert_launches import experts_launches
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


def test_the_experts_example_expects_what_its_launches_stand_for(machine, example, experts_pack):
    count, hidden, inner = 4, 48, 24
    result = machine.run(example.with_name("experts"), experts_pack)
    *rows, verdict = result.stdout.splitlines()
    assert (result.returncode, result.stderr, verdict) == (1, "", "wrong")  # as no kernel ran
    calls = machine.calls()
    memory = {call["address"]: np.uint8(call["data"]) for call in calls if "data" in call}
    preparing = [Launched(**c) for c in calls if c.get("kernel", "").startswith("prepare")]
    prepared = {
        codes.values("weight")[0]: (*codes.values("codes"), *terms.values("scales"))
        for terms, codes in zip(preparing[::2], preparing[1::2], strict=True)
    }

    def matrices(product, number, n, k):
        for place in range(number):
            packed, scales = map(
                memory.get, prepared[product.weight + place * product.matrix_bytes]
            )
            arrays = packed.reshape(n, -1), scales.view(np.float32).reshape(n, 1), None
            yield QuantizedWeight._from_packed(*arrays, dtype="int4", k=k, group_size=GROUP_SIZE)

    *_, add = launches = experts_launches(calls)
    first, second = (launch for launch in launches if launch.role == "product")
    halves = list(matrices(first, 2 * count, inner, hidden))
    pairs = list(zip(halves[::2], halves[1::2], strict=True))
    experts = precast.prepare_experts(pairs, list(matrices(second, count, hidden, inner)), "cpu")
    x = memory[first.x].view(bfloat16).reshape(-1, hidden)
    ids, weights = memory[add.ids].view(np.int32), memory[add.weights].view(np.float32)
    y = precast.moe(x, experts, ids.reshape(len(x), -1), weights.reshape(len(x), -1))
    expected = np.loadtxt(rows)[:, 1]
    # The example allows twice as much.
    assert np.abs(y.ravel().astype(float) - expected).max() < 0.01 * np.abs(expected).max()
    assert (first.function, first.gated) == (1, 1)


def test_the_decoder_example_expects_what_its_launches_stand_for(machine, example, attention_pack):
    result = machine.run(example.with_name("decoder"), attention_pack)
    *rows, verdict = result.stdout.splitlines()
    assert (result.returncode, result.stderr, verdict) == (1, "", "wrong")  # as no kernel ran
    calls = machine.calls()
    allocated = {call["address"] for call in calls if "data" in call}
    norm, rope, attention, summary, _ = (set(c["arguments"]) for c in calls if "kernel" in c)
    assert allocated <= norm | rope | attention
    for writer, reader in ((norm, rope), (rope, attention), (attention, summary)):
        assert [value for value in writer & reader if 2**32 < value < 2**48]  # an address

    token, column = np.ogrid[:5, :256]
    x = ((token * (column + 3) + column**2 // 5) % 9 - 4).astype(bfloat16)
    fused = precast.rms_norm(x, np.ones(256, np.float32)).reshape(5, 4, 64)
    precast.rope(fused[:, :2], fused[:, 2:3], np.arange(5), precast.Rotary(angle_table(5, 64)))
    y = precast.attention(*np.split(fused[None], [2, 3], axis=2))
    # The example allows twice as much.
    assert np.abs(y.ravel().astype(float) - np.loadtxt(rows)[:, 1]).max() < 0.02


def test_no_python_is_in_its_process(example, package):
    loaded = subprocess.check_output(["ldd", example], text=True)
    assert f"=> {package / 'lib' / 'libprecast.so'} " in loaded
    assert [line for line in loaded.splitlines() if "python" in line.split()[0]] == []


def test_finding_the_package_needs_no_driver(machine, package):
    result = machine.precast("info", "--cmake-dir")
    assert result.stdout == f"{package / 'lib' / 'cmake' / 'precast'}\n"
    assert machine.calls() == []
