"""A call is pure: the caller's stream, no shared state, the same bits every time."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import precast
from precast import _driver
from precast._spec.dtypes import DTYPE_CODES
from support.epilogues import FUNCTIONS, keywords
from support.gpu import (
    assert_product,
    assert_same,
    bits_that_differ,
    on_gpu,
    random_weight,
    random_x,
    require,
    torch,
)
from support.layers import Layer, one_format_for_each_narrow_activation

pytestmark = pytest.mark.usefixtures("plain_format")

BATCHES = [1, 16, 64, 300]


@pytest.mark.parametrize("m", BATCHES)
@pytest.mark.parametrize("k", [1024, 1001])
@pytest.mark.parametrize("dependent", [False, True])
def test_the_first_call_can_be_captured(m, k, dependent):
    weight, x, graph = random_weight(520 + m, k), random_x(m, k), torch.cuda.CUDAGraph()
    ready = precast.prepare(weight, dependent_launch=dependent)
    with torch.cuda.graph(graph):
        y = precast.matmul(x, ready)
    for seed in (1, 2, 3):
        x.copy_(random_x(m, k, seed=seed))
        graph.replay()
        assert not bits_that_differ(y, precast.matmul(x, ready))
    assert_product(y, x, weight)


@pytest.mark.parametrize("format", one_format_for_each_narrow_activation())
@pytest.mark.parametrize("dependent", [False, True])
def test_a_call_that_quantises_x_can_be_captured(format, dependent):
    layer, graph = (
        Layer.of_format(format, 520, 1024, dependent_launch=dependent),
        torch.cuda.CUDAGraph(),
    )
    inputs = [random_x(m, 1024) for m in BATCHES]
    with torch.cuda.graph(graph):
        outputs = [precast.matmul(x, layer.ready) for x in inputs]
    for seed in (1, 2):
        for x in inputs:
            x.copy_(random_x(*x.shape, seed=seed) * seed)
        graph.replay()
        for x, y in zip(inputs, outputs, strict=True):
            assert_same(y, layer.multiply(layer.quantized(x)))


def test_freeing_a_weight_does_not_break_a_capture():
    weight, x, graph = random_weight(64, 256), random_x(2, 256), torch.cuda.CUDAGraph()
    ready, doomed = precast.prepare(weight), precast.prepare(random_weight(4096, 2048))
    gc.collect()  # Other tests leave torch's own graphs, which do break one.
    with torch.cuda.graph(graph):
        del doomed
        gc.collect()
        y = precast.matmul(x, ready)
    graph.replay()
    assert_product(y, x, weight)


def test_freeing_a_generators_graph_does_not_break_a_capture():
    device, ones, graph = _driver.device(0), torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    stream, buffer = _driver.stream_of(device), _driver.Buffer(device, 64)
    doomed = [stream.capture(lambda: stream.fill(buffer.address, 0, 64))]
    doomed.append(_driver.pinned_bytes(device, 64))
    doomed[0].microseconds()
    with torch.cuda.graph(graph):
        doomed.clear()
        y = ones * 2
    graph.replay()
    assert y.tolist() == [2] * 8


def test_a_side_stream_waits_for_its_slow_producer():
    weight, source = random_weight(512, 1024), random_x(8, 1024)
    ready, x = precast.prepare(weight), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = precast.matmul(x.copy_(source), ready)
    torch.cuda.synchronize()
    assert_product(y, source, weight)


def test_one_layer_on_many_threads_and_streams():
    ready = precast.prepare(random_weight(512, 8192))
    inputs = [random_x(m, 8192, seed=m) for m in BATCHES * 2]
    expected = [precast.matmul(x, ready) for x in inputs]
    torch.cuda.synchronize()

    def differences(x, y):
        with torch.cuda.stream(torch.cuda.Stream()):
            return int(sum(bits_that_differ(precast.matmul(x, ready), y) for _ in range(100)))

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert list(pool.map(differences, inputs, expected)) == [0] * len(inputs)


@pytest.mark.parametrize(("n", "k"), [(512, 8192), (4096, 4096), (28672, 4096)])
def test_results_repeat_bit_for_bit(n, k):
    ready = precast.prepare(random_weight(n, k))
    for m in BATCHES:
        x = random_x(m, k)
        first = precast.matmul(x, ready)
        assert int(sum(bits_that_differ(precast.matmul(x, ready), first) for _ in range(200))) == 0


def assert_batch_invariant(layer):
    x = random_x(4100, layer.k, dtype=layer.float_type)
    whole = precast.matmul(x, layer.ready)
    assert int(layer.wrong(whole[:8], layer.quantized(x[:8]))) == 0
    for m in (1, 7, 16, 17, 33, 64, 100, 200, 1000):
        slices = [slice(first, first + m) for first in (0, 5, 3001)]
        differences = [
            bits_that_differ(precast.matmul(x[r], layer.ready), whole[r]) for r in slices
        ]
        assert int(sum(differences)) == 0


@pytest.mark.parametrize(("n", "k"), [(512, 8192), (4096, 4096), (28672, 4096), (1000, 1056)])
def test_batch_invariance_at_many_shapes(n, k):
    assert_batch_invariant(Layer.of_format("int4_g128_bfloat16", n, k, batch_invariant=True))


@pytest.mark.parametrize(
    "format",
    [
        "uint4_g128_float16",
        "uint4_g32_bfloat16",
        "dense_channel_bfloat16",
        "nvfp4_g16_bfloat16",
        *one_format_for_each_narrow_activation(),
    ],
)
@pytest.mark.parametrize(("n", "k"), [(512, 8192), (1000, 1056)])
def test_batch_invariance_in_other_formats(format, n, k):
    assert_batch_invariant(Layer.of_format(format, n, k, batch_invariant=True))


@pytest.mark.parametrize("format", ["uint4_g32_float16", "int4_g128_bfloat16", "int8_channel_int8"])
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("role", ["none", "residual", "gate"])
def test_batch_invariance_with_every_epilogue(format, function, role):
    """Large batches apply an epilogue in another way, and even the sign of a zero must agree."""
    layer = Layer.of_format(format, 13324, 256, batch_invariant=True)
    x = random_x(2000, layer.k, dtype=layer.float_type) * 16
    bias = random_x(layer.n, dtype=layer.float_type, seed=1)
    operand = random_x(len(x), layer.n, dtype=layer.float_type, seed=2) * 8

    def product(rows):
        epilogue = keywords(function, role, operand[rows])
        return precast.matmul(x[rows], layer.ready, bias, **epilogue)

    whole = product(slice(None))
    batches = [slice(5, 5 + m) for m in (1, 7, 33, 100, 345)]
    assert int(sum(bits_that_differ(product(rows), whole[rows]) for rows in batches)) == 0


@pytest.mark.parametrize("m", BATCHES)
def test_a_chain_of_dependent_launches(m):
    weight, results = precast.quantize(random_x(4096, 4096).float() / 64, "int4"), []
    for dependent in (False, True):
        ready, graph = precast.prepare(weight, dependent_launch=dependent), torch.cuda.CUDAGraph()
        start, pair = random_x(m, 4096), [random_x(m, 4096), random_x(m, 4096)]
        with torch.cuda.graph(graph):
            pair[0].copy_(start)
            for index in range(12):
                precast.matmul(pair[index % 2], ready, out=pair[1 - index % 2])
        for _ in range(20):
            graph.replay()
            results.append(pair[0].clone())
    assert results[0].isfinite().all()
    assert not any(bits_that_differ(result, results[0]) for result in results)


@pytest.mark.parametrize("m", BATCHES)
def test_a_dependent_launch_sees_weights_that_were_just_written(m):
    weights, x = [random_weight(4096, 1024, seed=seed) for seed in (1, 2)], random_x(m, 1024)
    expected = [precast.matmul(x, precast.prepare(weight)) for weight in weights]
    ready = precast.prepare(weights[0], dependent_launch=True)
    sources = [
        {"codes": on_gpu(w._parts.packed), "scales": on_gpu(w._parts.scales)} for w in weights
    ]
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream().cuda_stream
        for turn in range(20):
            addresses = {name: part.data_ptr() for name, part in sources[turn % 2].items()}
            ready._site.plan.prepare(addresses, DTYPE_CODES["float32"], ready._address, stream)
            results.append(precast.matmul(x, ready))
    graph.replay()
    assert not any(bits_that_differ(y, expected[turn % 2]) for turn, y in enumerate(results))


FORK_AFTER_IMPORT = """
import os, sys, torch, precast
weight = precast.quantize(torch.ones(32, 128), "int4")
if os.fork() == 0:
    y = precast.matmul(torch.ones(1, 128, device="cuda").bfloat16(), precast.prepare(weight))
    os._exit(0 if (y == 128).all() else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_fork_after_import_with_no_compiler_no_home_and_no_ptx(monkeypatch, tmp_path):
    for name, value in {"HOME": tmp_path, "PATH": tmp_path, "CUDA_DISABLE_PTX_JIT": 1}.items():
        monkeypatch.setenv(name, str(value))
    subprocess.run([sys.executable, "-c", FORK_AFTER_IMPORT], check=True)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_the_weights_device_need_not_be_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    require("int4_g64_bfloat16")
    weight, x = random_weight(4096, 4096, group_size=64), random_x(4, 4096)
    precast.matmul(x, precast.prepare(weight))
    second = precast.prepare(weight, device="cuda:1")
    assert_product(precast.matmul(x.to("cuda:1"), second).to("cuda:0"), x, weight)
    with pytest.raises(precast.InputError, match="x is on cuda:0, but the weight is on cuda:1"):
        precast.matmul(x, second)
