"""The vLLM plug-in's experts without vLLM, on the reference path and on the fake driver."""

import ctypes
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from precast import InputError, UnsupportedError
from precast._operators.moe.stacks import Stack
from precast._packs.pack import built_in_pack
from precast._spec.dtypes import SCALE_CODES
from precast.integrations.vllm._experts import RankExperts
from precast.integrations.vllm._index import Index
from precast.torch._device_experts import lay_out_runs
from support import ROOT
from support.expert_models import Experts
from support.machine import driver_environment
from support.rank_expert_cases import *  # noqa: F403
from support.rank_expert_cases import check_ranks, empty_experts, load_experts


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def require_experts():
    return lambda format: None


@pytest.mark.parametrize(
    "kind", ["gptq", "awq g64", "compressed int8", "fp8 blocks", "fp8 static", "modelopt nvfp4"]
)
def test_the_reader_runs_once_for_each_projection(monkeypatch, kind):
    layers, read = [], Index.read_weight
    monkeypatch.setattr(Index, "read_weight", lambda *a: layers.append(a[1]) or read(*a))
    check_ranks(Experts(kind, count=6, hidden=128, inner=128), "cpu")
    assert len(layers) == 3


def test_experts_whose_rules_differ_are_read_by_their_own():
    model = Experts("gptq")
    rule = {r"+:experts\.[13]\..*": {"checkpoint_format": "gptq_v2"}}
    model.kind = model.kind._replace(config=model.kind.config | {"dynamic": rule})
    for name in model.tensors:
        if name.endswith("qzeros") and name.split(".")[1] in "13":
            model.tensors[name] = np.full_like(model.tensors[name], -0x77777778)  # eights
    check_ranks(model, "cpu")


def test_what_was_not_loaded_of_the_experts_is_named():
    model = Experts("gptq").add_biases()
    layer, _ = empty_experts(model, "cpu")
    with pytest.raises(InputError, match=r"not all of experts was loaded: .*load_format"):
        layer.check_loaded()
    del model.tensors["experts.1.up_proj.g_idx"], model.tensors["experts.3.down_proj.bias"]
    names = r"experts\.1\.up_proj\.g_idx, experts\.3\.down_proj\.bias"
    with pytest.raises(InputError, match=f"not all of {names} was loaded"):
        load_experts(layer, model)


def test_a_tensor_of_another_shape_is_not_broadcast():
    model = Experts("gptq")
    layer, _ = empty_experts(model, "cpu")
    layer.load(0, 0, "scales", torch.ones(2, 384).half())
    with pytest.raises(InputError, match=r"1\.gate_proj\.scales is .*\[1, 384\], but other"):
        layer.load(0, 1, "scales", torch.ones(1, 384).half())


def test_a_projection_that_arrives_twice_is_refused():
    model = Experts("compressed int8", count=1)
    layer, _ = empty_experts(model, "cpu")
    tensors = [(n, model.tensors[f"experts.0.up_proj.{n}"]) for n in ("weight", "weight_scale")]
    with pytest.raises(InputError, match=r"experts\.0\.up_proj arrived twice"):
        for name, array in tensors * 2:
            layer.load(1, 0, name, torch.tensor(array))


def test_experts_of_another_shape():
    model = Experts("awq g64")
    model.hidden = 128
    with pytest.raises(InputError, match=r"_proj' is \[.*256.*\], but the model needs \[.*128"):
        load_experts(empty_experts(model, "cpu")[0], model)


def test_experts_that_are_not_all_quantised():
    model = Experts("gptq")
    model.tensors = {n: t for n, t in model.tensors.items() if ".2.down_proj" not in n}
    with pytest.raises(UnsupportedError, match="not all of a layer's experts are quantised"):
        empty_experts(model, "cpu")


class _Plan:
    """It keeps what lay at each address that it was given, by the address of the result."""

    def __init__(self, sizes):
        self.sizes, self.calls = sizes, {}

    def prepare(self, addresses, scale_type, target, stream):
        found = {name: ctypes.string_at(at, self.sizes[name]) for name, at in addresses.items()}
        self.calls[target] = found, scale_type


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gptq", {}),
        ("gptq", {"dtype": "uint4", "group_size": 32}),
        ("gptq act-order", {"dtype": "uint4", "group_size": 32}),
        ("fp8 blocks", {"dtype": "fp8_e4m3"}),
        ("modelopt nvfp4", {"dtype": "nvfp4", "group_size": 16}),
    ],
    ids=str,
)
def test_a_stack_gives_the_plan_what_each_matrix_would(cpu_reference, monkeypatch, kind, changes):
    arrived, prepare = [], RankExperts._prepare
    monkeypatch.setattr(RankExperts, "_prepare", lambda *a: arrived.extend(a[1]) or prepare(*a))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    model = Experts(kind)
    layer = load_experts(empty_experts(model, "cpu", 1, 4)[0], model)._on_cpu
    kernels = replace(built_in_pack().kind("int4_g128_bfloat16", 1, 1), **changes)
    for projection, halves in ((layer.gate_up, arrived[:2]), (layer.down, arrived[2:])):
        stack, name = Stack(kernels, projection.samples()), projection.name
        right = [stack.arrays_of(m) for expert in projection.samples() for m in expert]
        plan = _Plan({part: array.nbytes for part, array in right[0].items()})
        site = SimpleNamespace(stacks={name: stack}, plans={name: plan})
        target = torch.ones(len(right), 256, dtype=torch.uint8)
        lay_out_runs(site, name, [half.runs for half in halves], target)
        assert not target.any()
        for row, arrays in zip(target, right, strict=True):
            found, scale_type = plan.calls.pop(row.data_ptr())
            assert found == {part: array.tobytes() for part, array in arrays.items()}
            assert scale_type == SCALE_CODES[arrays["scales"].dtype.name]


FORECAST = """
import sys, torch
from precast import UnsupportedError
from support import child, rank_expert_cases as cases
from support.expert_models import Experts
child.use_pack(sys.argv[1])
cases.resolve_device = torch.device
for kind in ("gptq", "compressed act-order", "awq g64", "fp8 blocks"):
    try:
        print(cases.empty_experts(Experts(kind, count=1), "cuda:0")[1])
    except UnsupportedError as error:
        print(error)
"""


def test_missing_kernels_show_before_any_tensor_arrives(fake_driver, experts_pack):
    command = [sys.executable, "-c", FORECAST, experts_pack]
    environment = os.environ | driver_environment(fake_driver)
    output = subprocess.check_output(command, cwd=ROOT / "tests", env=environment, text=True)
    gptq, ordered, awq, fp8 = output.splitlines()
    assert gptq == ordered == "bfloat16"
    assert awq.startswith("there are no kernels for experts of uint4_g64 with float16 activations")
    assert "fp8_e4m3_g128 with fp8_e4m3_g128 activations" in fp8
    assert 'kind = "moe"' in fp8
