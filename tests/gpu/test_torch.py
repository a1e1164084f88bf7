"""`precast.torch` on a GPU. The cases that the CPU runs too are in support/torch_cases.py."""

import gc
import io

import pytest

from support.gpu import skipping_unlisted, torch  # skips without a GPU

# isort: split
import precast
import precast.torch
from precast.torch import Linear, quantize_model
from support import gpu
from support.torch_cases import *  # noqa: F403
from support.torch_cases import BF16, PLAIN, Case, K, assert_same, layer_of, small_model, x_for

pytestmark = pytest.mark.usefixtures("plain_format")


@pytest.fixture
def supported():
    def check(weight, **options):
        with skipping_unlisted(weight, **options):
            precast.prepare(weight, "cuda", **options)

    return check


def captured(call, x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call(x)
    return graph, y


def test_a_captured_graph_sees_new_inputs_and_reloaded_weights(case):
    layer, other = layer_of(case, "cuda"), layer_of(case, "cuda", seed=1)
    graph, y = captured(layer, x := x_for(layer))  # its very first call
    x.neg_()
    graph.replay()
    assert_same(y, layer(x))
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same(y, other(x))


def test_a_reload_waits_for_the_work_before_it():
    layer, state = layer_of(PLAIN, "cuda"), layer_of(PLAIN, "cuda", seed=1).state_dict()
    expected = layer(x := x_for(layer))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = layer(x)
        layer.load_state_dict(state)
    torch.cuda.synchronize()
    assert_same(y, expected)


def test_inductors_own_graphs():
    model = quantize_model(small_model("cuda")[1:])
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # a warm-up, the capture, and replays
        model.load_state_dict(quantize_model(small_model("cuda", seed)[1:]).state_dict())
        x = gpu.random_x(3, K, seed=seed)
        assert_same(compiled(x).clone(), model(x))


def test_a_weight_of_several_pieces_is_held_once_by_torchs_allocator():
    weight, x = gpu.random_weight(4352, 8192), gpu.random_x(3, 8192)
    gc.collect()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    layer = Linear.from_weight(weight, device="cuda", dtype=BF16)
    state = layer.state_dict()
    assert [name for name, tensor in state.items() if tensor.is_cuda] == ["format"]
    del state
    taken = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
    assert taken == layer.prepared.nbytes < 1.02 * weight.nbytes
    gpu.assert_product(layer(x), x, weight)


def test_another_format_needs_assign():
    gpu.require("int4_channel_bfloat16")
    layer, other = layer_of(PLAIN, "cuda"), layer_of(Case("int4", None), "cuda", seed=1)
    expected = layer(x := x_for(layer))
    with pytest.raises(RuntimeError, match="assign=True"):
        layer.load_state_dict(other.state_dict())
    assert_same(layer(x), expected)
    layer.load_state_dict(other.state_dict(), assign=True)
    assert_same(layer(x), other(x))


def test_a_layout_is_read_only_by_the_kernels_that_wrote_it():
    tensor, layout = precast.torch.prepare(PLAIN.weight())
    x = gpu.random_x(1, K)
    with pytest.raises(precast.UnsupportedError, match="prepare it again"):
        precast.torch.matmul(x, tensor, layout.replace("of pack ", "of pack 1"))
    tensor, layout = precast.torch.prepare(PLAIN.weight(), "cpu")
    with pytest.raises(precast.InputError, match="prepared for the CPU"):
        precast.torch.matmul(x, tensor.cuda(), layout)


def test_preparing_during_a_capture_is_refused():
    precast.torch.prepare(weight := PLAIN.weight())

    def call(x):
        with pytest.raises(precast.InputError, match="being captured"):
            precast.torch.prepare(weight)
        return x + 1

    captured(call, gpu.random_x(1))


def test_map_location_moves_a_pickled_layer():
    torch.save(layer_of(PLAIN, "cuda"), file := io.BytesIO())
    file.seek(0)
    layer = torch.load(file, map_location="cpu", weights_only=False)
    assert_same(layer(x := x_for(layer)), layer_of(PLAIN, "cpu")(x))
