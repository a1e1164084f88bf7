"""Model files from exported programs, on a GPU.

`python -m support.exported_files FOLDER`, in tests/, compiles them. PRECAST_TEST_MODELS names that
folder, since a machine with a GPU need not have TVM.
"""

import os
from pathlib import Path

import pytest

from support.gpu import torch  # first, because it skips this module where there is no GPU

# isort: split
import precast
from precast._operators.matmul import preparation
from precast._packs.pack import Pack
from precast.torch import coverage
from support import depthwise_cases
from support import exported_cases as cases
from support.compiling import compile_anew, error, taken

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


def test_the_backend_runs_depthwise_convolutions_from_a_pack(monkeypatch):
    if not (FOLDER and (path := Path(FOLDER, "depthwise.pack")).exists()):
        pytest.skip("PRECAST_TEST_MODELS names no folder with depthwise.pack")
    packs = (Pack(path),)
    monkeypatch.setattr(preparation, "packs_in_use", lambda: packs)
    model, exact = depthwise_cases.Layers().half().cuda(), depthwise_cases.Layers()
    exact.load_state_dict(model.state_dict())
    for batch in (1, 5):
        compiled, x = compile_anew(model), depthwise_cases.images(batch).half()
        wanted, found, eager = exact(x.float()), compiled(x.cuda()), model(x.cuda())
        assert error(found.cpu(), wanted) <= 2 * error(eager.cpu(), wanted)
        assert taken(coverage(compiled)) == depthwise_cases.OPERATORS
