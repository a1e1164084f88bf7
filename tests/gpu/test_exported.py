"""Model files from exported programs, on a GPU.

`python -m support.exported_files FOLDER`, in tests/, compiles them. PRECAST_TEST_MODELS names that
folder, since a machine with a GPU need not have TVM.
"""

import os
from pathlib import Path

import pytest

import precast
from support import exported_cases as cases
from support.gpu import torch

FOLDER = os.environ.get("PRECAST_TEST_MODELS")
FILES = sorted(Path(FOLDER).glob("*.precast")) if FOLDER else []

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_model_is_as_exact_as_eager_and_repeats_its_bits(path):
    name, dtype = path.stem.split("-")
    dtype, model = getattr(torch, dtype), precast.load_model(path, "cuda:0")
    for twin in (cases.made(name), cases.made(name, dtype)):
        twin.load_state_dict(torch.load(path.with_suffix(".pt")))

    def run(*inputs):
        inputs = [x.cuda() for x in inputs]
        first, graph = model(*inputs), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = model(*inputs)
        for _ in range(20):
            graph.replay()
        assert all(torch.equal(first[key], replayed[key]) for key in first)
        return first

    for sizes in cases.made(name).sizes:
        assert cases.faults_of(name, sizes, dtype, run) == {}, sizes
