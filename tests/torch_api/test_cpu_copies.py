"""A prepared tensor on the CPU is laid out for the kernels once, and again when it changes."""

import gc
import weakref

import numpy as np
import pytest
import torch

import precast
import precast.torch
from precast._operators.matmul import cpu_weight
from precast._packs import cpu
from precast.torch import Experts, Linear, _cpu_copies
from support.torch_cases import BF16, assert_same, floats
from support.torch_expert_cases import H, like_gpt_oss, stacks

pytestmark = [
    pytest.mark.skipif(not cpu.supported_instruction_sets(), reason="no kernels run here"),
    pytest.mark.usefixtures("no_gradients"),
]

X = floats(3, H, device="cpu").to(BF16)
ROUTING = torch.tensor([[0, 1], [2, 3], [3, 0]]), torch.full((3, 2), 0.5)


def weight_of(seed):
    return precast.quantize(np.random.default_rng(seed).standard_normal((300, H)), "int4")


def product(weight):
    return precast.matmul(X, precast.prepare(weight, "cpu"))


@pytest.fixture
def laid_out(monkeypatch):
    """A weak reference to the memory of each matrix that has been laid out."""
    matrices, write = [], cpu_weight._write_codes

    def note(parts, order, panels):
        matrices.append(weakref.ref(panels.base))
        write(parts, order, panels)

    monkeypatch.setattr(cpu_weight, "_write_codes", note)
    return matrices


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_is_laid_out_once_and_its_copy_is_freed_with_it(laid_out, mode):
    with mode():
        linear = Linear.from_weight(weight_of(0), dtype=BF16)
        experts = Experts.from_weights(**like_gpt_oss(0), dtype=BF16)
        for _ in range(3):
            linear(X)
            torch.ops.precast.matmul(X, linear.prepared.detach(), linear.layout)
            experts(X, *ROUTING)
    assert len(laid_out) == 1 + 3 * experts.num_experts
    storages = [weakref.ref(layer.prepared.untyped_storage()) for layer in (linear, experts)]
    del linear, experts
    gc.collect()
    assert not any(item() is not None for item in (*laid_out, *storages))


def test_experts_run_the_kernels_unless_the_reference_is_asked_for():
    tensor, layout = precast.torch.prepare_experts(**like_gpt_oss(0), device="cpu")
    for name in ("best", "reference", "best"):
        with precast.cpu_kernels(name):
            ready = precast.prepare_experts(**like_gpt_oss(0), device="cpu")
            assert type(_cpu_copies.experts_on_cpu(tensor, layout)) is type(ready._on_cpu)
            y = precast.torch.moe(X, tensor, layout, *ROUTING)
            assert_same(y, precast.moe(X, ready, *ROUTING))


def test_experts_without_kernels_warn():
    cpu._warn_once.cache_clear()
    tensor, layout = precast.torch.prepare_experts(**stacks(0), device="cpu", activation="fp8")
    with pytest.warns(RuntimeWarning, match="NumPy reference on the CPU"):
        precast.torch.moe(X, tensor, layout, *ROUTING)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "overwrite",
    [
        lambda tensor, other: tensor.copy_(other),
        lambda tensor, other: tensor.data.copy_(other),
        lambda tensor, other: np.copyto(tensor.numpy(), other.numpy()),
        lambda tensor, other: setattr(tensor, "data", other),
    ],
    ids=["copy", "data", "numpy", "assignment"],
)
def test_a_tensor_that_is_overwritten_gives_the_new_weight_s_results(mode, overwrite):
    with mode():
        (tensor, layout), (other, _) = (precast.torch.prepare(weight_of(n), "cpu") for n in (0, 1))
        precast.torch.matmul(X, tensor, layout)
        overwrite(tensor, other)
        assert_same(precast.torch.matmul(X, tensor, layout), product(weight_of(1)))


@pytest.mark.parametrize("way", ["copy", "data", "numpy in inference mode", "reload"])
def test_a_change_to_one_code_is_seen(way):
    old, arguments = weight_of(0), weight_of(0).to_codes()
    arguments["codes"][0, 2] ^= 4
    new = precast.QuantizedWeight.from_codes(**arguments)
    with torch.inference_mode("inference" in way):
        tensor, layout = precast.torch.prepare(old, "cpu")
        before = precast.torch.matmul(X, tensor, layout)
        if way == "copy":
            tensor.copy_(precast.torch.prepare(new, "cpu")[0])
        elif way == "data":
            tensor.data.copy_(precast.torch.prepare(new, "cpu")[0])
        elif way.startswith("numpy"):
            tensor.numpy()[:] = precast.torch.prepare(new, "cpu")[0].numpy()
        else:
            precast.torch.reload(tensor.data, layout, new)
        assert_same(precast.torch.matmul(X, tensor, layout), product(new))
    assert not torch.equal(before, product(new))


def test_weights_that_share_a_storage_are_kept_apart(laid_out):
    (first, layout), (second, _) = (precast.torch.prepare(weight_of(n), "cpu") for n in (0, 1))
    rights, both = [product(weight_of(n)) for n in (0, 1)], torch.stack([first, second])
    laid_out.clear()
    for number in (0, 1, 0, 1):
        assert_same(precast.torch.matmul(X, both[number], layout), rights[number])
    assert len(laid_out) == 2
    with pytest.raises(precast.InputError, match="contiguous bytes"):
        precast.torch.matmul(X, both[0, :-1], layout)
