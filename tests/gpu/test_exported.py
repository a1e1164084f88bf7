"""Model files from exported programs, on a GPU.

`python -m support.exported_files FOLDER`, in tests/, compiles them. PRECAST_TEST_MODELS names that
folder, since a machine with a GPU need not have TVM.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.gpu import torch  # first, because it skips this module where there is no GPU

# isort: split
import precast
from precast import _cli
from precast._operators.matmul import preparation
from precast._packs.pack import Pack
from precast.torch import coverage
from support import check_cases
from support import exported_cases as cases
from support.compiling import taken
from support.shared_kernel_cases import CASES, compiled_and_right, in_type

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


def checked_file(name):
    if not (FOLDER and (path := Path(FOLDER, "checked", f"{name}.precast")).exists()):
        pytest.skip(f"PRECAST_TEST_MODELS names no folder with checked/{name}.precast")
    return path


@pytest.mark.parametrize("name", check_cases.USUAL)
def test_bad_values_raise_and_the_model_goes_on(name):
    model = precast.load_model(checked_file(name), "cuda:0")
    _, refused, words = check_cases.USUAL[name]
    for ids in map(torch.tensor, refused):
        for device in ("cuda", "cpu"):
            with pytest.raises(precast.InputError, match=re.escape(words)):
                model(ids.to(device))
    for ids in map(torch.tensor, [check_cases.GOOD, *check_cases.ALSO_GOOD.get(name, ())]):
        there, graph = ids.cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = model(there)
        graph.replay()
        for result in (replayed, model(there)):
            assert torch.equal(result.cpu(), check_cases.Checked(name)(ids))


def test_a_bad_id_in_a_replay_is_a_device_side_assertion():
    """That ends the process's use of the GPU, so it needs one of its own."""
    program = """
import sys, torch, precast
model, ids = precast.load_model(sys.argv[1]), torch.tensor([1, 2], device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    model(ids)
for _ in range(2):
    graph.replay()
    torch.cuda.synchronize()
    print("replayed", flush=True)
    ids[1] = 5
"""
    command = [sys.executable, "-c", program, checked_file("embedding")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.count("replayed") == 1 and result.returncode
    assert "call the model outside the graph" in result.stdout + result.stderr


@pytest.fixture
def backend_pack():
    if not (FOLDER and (path := Path(FOLDER, "backend.pack")).exists()):
        pytest.skip("PRECAST_TEST_MODELS names no folder with backend.pack")
    return path


def test_check_covers_the_kernels_of_the_backend(backend_pack, capsys):
    status, printed = _cli.main(["check", "--pack", str(backend_pack)]), capsys.readouterr().out
    assert status == 0 and "not checked" not in printed, printed
    assert "dense_attention d24_float16: 1 kernels ok\nformula: " in printed


@pytest.mark.parametrize("name", CASES)
def test_the_backend_runs_the_kernels_of_model_files(name, backend_pack, monkeypatch):
    packs = (Pack(backend_pack),)
    monkeypatch.setattr(preparation, "packs_in_use", lambda: packs)
    for batch, options in ((2, {}), (5, {"freeze": True})):
        compiled = compiled_and_right(name, batch, "cuda", options=options)
        assert set(taken(coverage(compiled))) >= CASES[name].operators, str(coverage(compiled))
    inputs = in_type(compiled.inputs(5), torch.float16, "cuda")
    first, graph = compiled(*inputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = compiled(*inputs)
    graph.replay()
    assert all(map(torch.equal, first, replayed))
