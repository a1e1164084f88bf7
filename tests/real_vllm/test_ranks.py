"""vLLM's own parallel layers and collectives, in four processes."""

import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from precast import load_checkpoint
from support import GOLDEN, ROOT
from support.expert_decoders import write_expert_decoder, write_gpt_oss
from support.expert_models import assert_close
from support.quantized_models import KINDS, Model, exact_x
from support.tiny_decoders import TOKENS, assert_logits, write_decoder

WORLD, PATIENCE = 4, 900
MAKERS = """
    awq gptq_int2 gptq_int3 gptq_int4 gptq_int8 gptq_v2_int4 fp8_block fp8_tensor ct_w4a16 ct_w8a16
    ct_w8a8_int ct_fp8_block ct_fp8_channel ct_fp8_tensor ct_mxfp4 ct_nvfp4
""".split()  # noqa: SIM905
# The first runs as a Transformers model. Each has two key heads for the four ranks.
DECODERS = [("llama", "gptq 3-bit"), ("mistral", "compressed act-order"), ("mistral", "awq g64")]
# A family, a kind of checkpoint, and whether the ranks split the experts or each of their matrices.
EXPERTS = [
    ("qwen3_moe", "gptq act-order", "tensors"),
    ("qwen3_moe", "awq g64", "tensors"),
    ("qwen3_moe", "fp8 blocks", "tensors"),
    ("qwen3_moe", "gptq", "experts"),
    ("gpt_oss", "mxfp4", "tensors"),
    ("gpt_oss", "mxfp4", "experts"),
]


def single_layers(folder):
    """Each one's checkpoint, and its values."""
    for kind in KINDS:
        model = Model(kind, {"layer": (160, 384)})
        model.tensors["layer.bias"] = exact_x(1, 160)[0].astype(np.float16)
        yield kind, model.save(folder / kind), torch.tensor(model.values["layer"])
    for name in MAKERS * GOLDEN.is_dir():
        yield name, GOLDEN / name, load_file(GOLDEN / name / "expected.safetensors")["weight"]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """By job: what is right, and what each rank got."""
    folder, jobs, right = tmp_path_factory.mktemp("ranks"), {}, {}
    for key, path, values in single_layers(folder):
        checkpoint = load_checkpoint(path)
        (name,) = checkpoint
        x, bias = torch.tensor(exact_x(5, values.shape[1])).half(), checkpoint.bias(name)
        jobs[key] = "layers", str(path), x
        inputs, declared = x.double(), checkpoint.activation(name)
        if declared and declared.scale is not None:
            scale = float(declared.scale)
            inputs = (inputs / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale
        right[key] = (
            inputs,
            values.double(),
            0 if bias is None else torch.tensor(bias.astype(float)),
        )
    for key in DECODERS:
        right[key] = write_decoder(path := folder / " ".join(key), *key)
        jobs[key] = "decoder", str(path), TOKENS
    for key in EXPERTS:
        (family, kind, split), path = key, folder / " ".join(key)
        case = write_gpt_oss(path) if kind == "mxfp4" else write_expert_decoder(path, family, kind)
        right[key], parallel = case, {"enable_expert_parallel": split == "experts"}
        jobs[key] = "experts", str(path), (case.call, parallel)
    torch.save(jobs, folder / "jobs.pt")
    run_ranks(folder)
    results = [torch.load(folder / f"{rank}.pt") for rank in range(WORLD)]
    return {key: (right[key], [result[key] for result in results]) for key in jobs}


def run_ranks(folder):
    """If one fails, the others would wait for it."""
    with ExitStack() as stack:
        ranks, deadline = [], time.monotonic() + PATIENCE
        for rank in range(WORLD):
            command = [sys.executable, "-m", "support.vllm_rank", str(rank), str(WORLD), folder]
            ranks.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT / "tests")))
            stack.callback(ranks[-1].kill)
        while (statuses := {rank.poll() for rank in ranks}) != {0}:
            assert statuses <= {0, None}, "a rank failed"
            assert time.monotonic() < deadline
            time.sleep(0.5)


@pytest.mark.parametrize("key", [*KINDS, *MAKERS])
def test_column_and_row_parallel_layers(outcome, key):
    if key in MAKERS and not GOLDEN.is_dir():
        pytest.skip("the makers' checkpoints are not beside this checkout")
    (x, values, bias), ranks = outcome[key]
    exact = x @ values.T + bias
    shares = [a @ b.T for a, b in zip(x.chunk(WORLD, 1), values.chunk(WORLD, 1), strict=True)]
    # Each rank's share is rounded to float16, and so is each sum of them.
    slack = WORLD * 2.0**-11 * (sum(map(abs, shares)) + abs(bias)) + 1e-5 * exact.std()
    for method, y in (result for results in ranks for result in results):
        assert method == "PrecastLinearMethod"
        assert y.shape == exact.shape
        assert ((y - exact).abs() <= slack).all()


@pytest.mark.parametrize("key", DECODERS, ids=" ".join)
def test_a_decoders_logits(outcome, key):
    right, ranks = outcome[key]
    assert_logits(ranks[0], right)


@pytest.mark.parametrize("key", EXPERTS, ids=" ".join)
def test_experts_over_ranks(outcome, key):
    case, ranks = outcome[key]
    held = [count for _, count, _ in ranks]
    assert sum(held) == case.count * (1 if key[2] == "experts" else WORLD)
    for method, _, y in ranks:
        assert method == "PrecastMoEMethod"
        assert_close(y, case.right, case.activation)
