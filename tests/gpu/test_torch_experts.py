"""Experts in `precast.torch` on a GPU. The CPU shares support/torch_expert_cases.py."""

import copy
import gc

import pytest

from support.gpu import torch  # first, because it skips this module where there is no GPU

# isort: split
import precast
import precast.torch
from precast._operators.moe import site
from precast.torch import quantize_model
from support.experts import USUAL, require_experts
from support.torch_cases import assert_same
from support.torch_expert_cases import *  # noqa: F403
from support.torch_expert_cases import call_for, experts_of, stacks


@pytest.fixture(autouse=True)
def usual_format():
    require_experts(USUAL)


@pytest.fixture
def require():
    return require_experts


def test_a_captured_graph_sees_new_routings_and_reloaded_weights(make):
    layer, other, call = experts_of("cuda", make), experts_of("cuda", make, 1), call_for("cuda", 6)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(*call)  # the very first call with these weights
    call[1].fill_(3)
    graph.replay()
    assert_same(y, layer(*call))
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same(y, other(*call))


def test_the_weights_are_held_once_by_torchs_allocator():
    gc.collect()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    layer = experts_of("cuda")
    taken = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
    assert taken == layer.prepared.nbytes == precast.prepare_experts(**stacks(0)).nbytes


def test_another_format_needs_assign():
    require_experts("mxfp4_g32_bfloat16")
    layer, call = experts_of("cuda"), call_for("cuda")
    expected, other = layer(*call), experts_of("cuda", lambda seed: stacks(seed, "mxfp4"))
    with pytest.raises(RuntimeError, match="assign=True"):
        layer.load_state_dict(other.state_dict())
    assert_same(layer(*call), expected)
    layer.load_state_dict(other.state_dict(), assign=True)
    assert_same(layer(*call), other(*call))


def test_a_layout_is_read_only_by_the_kernels_that_wrote_it():
    (tensor, layout), (x, *routing) = precast.torch.prepare_experts(**stacks(0)), call_for("cuda")
    with pytest.raises(precast.UnsupportedError, match="prepare it again"):
        precast.torch.moe(x, tensor, layout.replace("of pack ", "of pack 1"), *routing)
    with pytest.raises(precast.InputError, match="prepared for a GPU"):
        precast.torch.moe(x, tensor.cpu(), layout, *routing)
    tensor, layout = precast.torch.prepare_experts(**stacks(0), device="cpu")
    with pytest.raises(precast.InputError, match="prepared for the CPU"):
        precast.torch.moe(x, tensor.cuda(), layout, *routing)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "llama4_text", "nemotron_h"])
def test_a_models_experts_are_fused_and_captured(model_type, tmp_path):
    pytest.importorskip("transformers", minversion="5")
    from precast.integrations.transformers import from_pretrained
    from support.tiny_mixtures import block_error, experts_in, tiny_mixture

    (twin := tiny_mixture(model_type)).save_pretrained(tmp_path)
    for model in (from_pretrained(tmp_path), quantize_model(copy.deepcopy(twin).cuda())):
        ((name, experts),) = experts_in(model).items()
        assert experts.is_fused
        assert block_error(model, twin) < 0.015
    block, x = model.get_submodule(name.rpartition(".")[0]), torch.randn(1, 3, 64, device="cuda")
    with torch.no_grad():
        block(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = block(x)
        x.neg_()
        graph.replay()
        assert_same(y[0], block(x)[0])


def test_a_model_whose_kernels_are_missing_loops_on_that_gpu_alone(monkeypatch, caplog):
    pytest.importorskip("transformers", minversion="5")
    from support.tiny_mixtures import block_error, experts_in, tiny_mixture

    monkeypatch.setattr(site, "operators_for", lambda pack, device: [])
    twin = tiny_mixture("qwen3_moe")
    model = quantize_model(copy.deepcopy(twin)).cuda()
    assert "one after another" in caplog.text
    assert "there are no kernels for experts of int4_g128" in caplog.text
    assert block_error(model, twin) < 0.015
    assert all(experts.is_fused for experts in experts_in(model.cpu()).values())
