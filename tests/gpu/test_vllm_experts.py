"""The vLLM plug-in's loading and running of experts, without vLLM."""

import gc

import pytest

from precast import InputError, _driver
from support import experts
from support.expert_models import Experts
from support.gpu import torch
from support.rank_expert_cases import *  # noqa: F403
from support.rank_expert_cases import empty_experts, load_experts


@pytest.fixture
def require_experts():
    return experts.require_experts


def test_the_layer_keeps_only_its_prepared_tensors_in_torchs_memory(monkeypatch):
    experts.require_experts(experts.USUAL)
    gc.collect()
    model, before = Experts("gptq").add_biases(), torch.cuda.memory_allocated()
    monkeypatch.setattr(_driver.Buffer, "__init__", lambda *_: pytest.fail("memory of our own"))
    layer = load_experts(empty_experts(model, "cuda")[0], model)
    held = sum(tensor.nbytes for tensor in layer.tensors.values())
    assert held <= torch.cuda.memory_allocated() - before < held + 512 * len(layer.tensors)


def test_new_experts_that_need_other_kernels_are_refused():
    experts.require_experts(experts.USUAL)
    model = Experts("gptq")
    layer = load_experts(empty_experts(model, "cuda")[0], model)
    model.tensors["experts.1.down_proj.g_idx"][[0, -1]] = 2, 0
    with pytest.raises(InputError, match="need other kernels: start the engine again"):
        load_experts(layer, model)
