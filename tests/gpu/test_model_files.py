"""The stored model file on a GPU, with each library's arrays."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import precast
from precast import _driver
from support.gpu import torch
from support.small_classifier import STORED, assert_classifies, images

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="module")
def model():
    if _driver.device(0).capability // 10 not in (8, 9):
        pytest.skip("the stored model has kernels for sm_80 and sm_90a")
    return precast.load_model(STORED, "cuda:0")


def on_host(result):
    return {name: tensor.cpu() for name, tensor in result.items()}


def test_numpy_arrays_go_there_and_back(model):
    batches = [images(1 + 13 * seed, seed) for seed in range(16)]
    assert_classifies(model(batches[5]), batches[5])
    for result, batch in zip(model.map(batches), batches, strict=True):
        assert_classifies(result, batch)


def test_torch_tensors_of_every_size_and_layout(model):
    for batch in (1, 2, 7, 8, 33, 200):
        x = torch.from_numpy(images(batch)).cuda()
        unaligned = torch.empty(x.numel() + 1, device="cuda")[1:].view_as(x).copy_(x)
        for given in (x, x.contiguous(memory_format=torch.channels_last), unaligned):
            result = model(given)
            assert all(tensor.device == x.device for tensor in result.values())
            assert_classifies(on_host(result), images(batch))
    with pytest.raises(precast.InputError, match="exported for 1 to 200"):
        model(torch.zeros(201, 3, 2, 4, device="cuda"))


def test_a_graph_captures_a_call_at_sizes_that_are_new(model):
    x, graph = torch.zeros(77, 3, 2, 4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model(x)
    for seed in range(3):
        x.copy_(torch.from_numpy(images(77, seed)))
        graph.replay()
        assert_classifies(on_host(result), images(77, seed))


def test_threads_share_it_on_streams_of_their_own(model):
    def classify(seed):
        image = images(1 + seed % 50, seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_classifies(on_host(model(torch.from_numpy(image).cuda())), image)
        assert_classifies(model(image), image)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(classify, range(200)))


def test_cupy_arrays(model):
    cupy = pytest.importorskip("cupy")
    result = model(cupy.asfortranarray(cupy.asarray(images(9))))
    assert_classifies({name: array.get() for name, array in result.items()}, images(9))


def test_jax_arrays(model):
    jax = pytest.importorskip("jax")
    result = model(x := jax.numpy.asarray(images(9)))
    assert all(array.device == x.device for array in result.values())
    assert_classifies({name: np.asarray(array) for name, array in result.items()}, images(9))
