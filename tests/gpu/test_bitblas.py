"""`precast.bitblas` on a GPU. The cases that the CPU runs too are in support/bitblas_cases.py."""

import subprocess
import sys

import pytest

from support.gpu import skipping_unlisted, torch  # first, since it skips without a GPU

# isort: split
import precast
from precast.bitblas import _matmul, _refreshing
from precast.bitblas._profile import sample_arguments
from support import ROOT
from support.bitblas_cases import *  # noqa: F403
from support.bitblas_cases import GROUPED, PROFILED, Grouped, assert_equal, operator


@pytest.fixture(autouse=True)
def skip_formats_that_the_pack_lacks(monkeypatch):
    def prepare(weight, device, activation):
        precast.prepare(weight, "cpu", activation)  # a pair that exists nowhere is a failure
        with skipping_unlisted(weight, activation):
            return precast.prepare(weight, device, activation)

    def refresher_for(config, stored, needs_float_zeros):
        parts = _refreshing.blank_parts(
            config, has_float_zeros=needs_float_zeros, has_own_table=False
        )
        with skipping_unlisted(precast.QuantizedWeight._of(parts), config._activation):
            return _refreshing.refresher_for(config, stored, needs_float_zeros)

    monkeypatch.setattr(_matmul, "prepare", prepare)
    monkeypatch.setattr(_matmul, "refresher_for", refresher_for)


@pytest.mark.parametrize("options", PROFILED)
def test_a_latency_is_in_milliseconds(options):
    assert 1e-4 < operator(**options).profile_latency() < 1


def test_more_rows_take_longer():
    matmul = operator(M=None, N=4096, K=4096, W_dtype="int4", group_size=128, with_scaling=True)
    matmul.freeze()  # or else laying the weight out would count for both
    assert matmul.profile_latency({"m": 4096}) > 3 * matmul.profile_latency({"m": 1})


@pytest.mark.parametrize("inference", [False, True])
def test_a_replay_follows_every_write(inference):
    with torch.inference_mode(inference):
        layer, graph = Grouped("cuda"), torch.cuda.CUDAGraph()
        layer.check()
        with torch.cuda.graph(graph):
            y = layer.matmul(layer.x, layer.w, layer.scale * 1, layer.zeros)
        layer.scale.data.mul_(2)
        layer.zeros.data.add_(1)
        layer.codes[0] = layer.w.data[0] = 0
        graph.replay()
        assert_equal(y, layer.exact(), "cuda")


def test_a_call_with_packed_zero_points_never_waits():
    matmul = operator(**GROUPED, zeros_mode="quantized")
    given = sample_arguments(matmul.config, 1, "cuda")
    expected = matmul(**given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = matmul(**given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(y, expected)


def test_a_zero_point_that_stops_being_whole_gives_no_wrong_number(monkeypatch):
    layer = Grouped("cuda")
    layer.check()
    layer.zeros.data[0] += 0.5
    monkeypatch.undo()  # so that a refusal is not taken for a reason to skip
    try:
        layer.check()  # which passes if the pack has kernels for float zero points
    except precast.UnsupportedError as error:
        assert "uint4f" in str(error)


REPLAY_WITH_A_FRACTION = """
import torch
from precast.bitblas._profile import sample_arguments
from support.bitblas_cases import operator

matmul = operator(A_dtype="int8", W_dtype="uint4", out_dtype="int32", with_zeros=True)
given, graph = sample_arguments(matmul.config, 1, "cuda"), torch.cuda.CUDAGraph()
matmul(**given)
with torch.cuda.graph(graph):
    matmul(**given)
graph.replay()
torch.cuda.synchronize()
print("replayed", flush=True)
given["zeros"].data[0] = 0.5
graph.replay()
torch.cuda.synchronize()
"""


def test_a_replay_stops_at_a_zero_point_that_is_not_whole():
    """In a process of its own, since a device-side assertion ends all use of the GPU."""
    command = [sys.executable, "-c", REPLAY_WITH_A_FRACTION]
    result = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    if "no kernels" in result.stderr:
        pytest.skip("the pack has no kernels for uint4 weights with int8 activations")
    assert "replayed" in result.stdout
    assert "device-side assert" in result.stderr


@pytest.mark.parametrize("inference", [False, True])
def test_a_frozen_call_is_captured(inference):
    with torch.inference_mode(inference):
        layer, graph = Grouped("cuda", frozen=True), torch.cuda.CUDAGraph()
    layer.check()
    fresh = layer.w.clone()
    with torch.cuda.graph(graph):
        y = layer.matmul(layer.x, layer.w, layer.scale, layer.zeros)
        with pytest.raises(precast.InputError, match="once before the capture"):
            layer.matmul(layer.x, fresh, layer.scale, layer.zeros)
    graph.replay()
    assert_equal(y, layer.exact(), "cuda")
