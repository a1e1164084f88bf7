"""What `precast.llm` asks of the driver."""

import re
import sys

import pytest

from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog
from support import ROOT
from support.language_models import write_tokenizer
from support.machine import Machine
from support.tiny_decoders import write_decoder

pytestmark = pytest.mark.slow

PROGRAM = """
import ctypes, sys
import precast
from support.child import use_pack

use_pack(sys.argv[1])
model = precast.llm.load(sys.argv[2], dtype="bfloat16")
for _ in range(2):
    ctypes.CDLL("libcuda.so.1").cuInit(0)  # which marks the place in the log
    model.generate([[3, 4, 5], [6]], max_tokens=9, stop_tokens=[])
"""
STEP = "cuMemcpyHtoDAsync_v2 cuGraphLaunch cuMemcpyDtoHAsync_v2 cuEventRecord"
WAIT = "cuEventSynchronize"


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    path = tmp_path_factory.mktemp("llm") / "llm.pack"
    path.write_bytes(build_pack(load_catalog(ROOT / "tests/catalogs/tiny_llm.toml"), []))
    return path


def calls_of_two_generations(kind, pack, fake_driver, folder):
    write_decoder(folder, "qwen2", kind)
    write_tokenizer(folder)
    with Machine(sys.executable, fake_driver, folder) as machine:
        result = machine.run(sys.executable, "-c", PROGRAM, pack, folder)
        assert result.returncode == 0, result.stderr
        calls = [call for call in machine.calls() if not call["call"].startswith("cuCtx")]
    *_, first, second = (at for at, call in enumerate(calls) if call["call"] == "cuInit")
    return calls[first + 1 : second], calls[second + 1 :]


def kernels_of_the_last_graph(calls):
    *_, start = (at for at, call in enumerate(calls) if call["call"] == "cuStreamBeginCapture_v2")
    return [call for call in calls[start:] if call["call"] == "cuLaunchKernelEx"]


def test_a_step_is_one_graph_of_dependent_launches_and_is_queued_ahead(pack, fake_driver, tmp_path):
    first, second = calls_of_two_generations("gptq", pack, fake_driver, tmp_path)
    launches = kernels_of_the_last_graph(first)
    assert all(launch["overlaps"] for launch in launches)
    assert sum(launch["kernel"].startswith("matmul") for launch in launches) == 4 + 1
    asked = " ".join(call["call"] for call in second)
    assert re.match(f"{STEP}( {STEP} {WAIT}){{8}} {WAIT}", asked)
    assert "cuMemAlloc" not in asked and asked.count("cuGraphLaunch") == 9


def test_norms_quantise_for_the_products_that_follow_them(pack, fake_driver, tmp_path):
    first, _ = calls_of_two_generations("compressed int8", pack, fake_driver, tmp_path)
    names = [launch["kernel"] for launch in kernels_of_the_last_graph(first)]
    assert sum(name.startswith("quantize") for name in names) == 2  # ahead of o_proj and down_proj
