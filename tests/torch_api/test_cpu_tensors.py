"""A prepared tensor on the CPU holds what the kernels read, and its weight can be read back."""

import gc
import hashlib
import json
import tracemalloc
import weakref
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch

import precast
import precast.torch
from precast._packs import cpu
from precast._spec.weight_types import KERNEL_WEIGHT_TYPES
from precast.torch import Experts, Linear, _cpu_binding
from precast.torch._layout import Form
from precast.torch._moe_layout import parse_experts_layout
from support import STORED, cpu_cases
from support.torch_cases import BF16, assert_same, floats
from support.torch_expert_cases import H, like_gpt_oss, stacks

pytestmark = [
    pytest.mark.skipif(not cpu.supported_instruction_sets(), reason="no kernels run here"),
    pytest.mark.usefixtures("no_gradients"),
]

X = floats(3, H, device="cpu").to(BF16)
ROUTING = torch.tensor([[0, 1], [2, 3], [3, 0]]), torch.full((3, 2), 0.5)
# Of the layout's version 1, which exported programs hold.
DIGESTS = {
    "act_order": "b01b386a3a62",
    "bfloat16": "ec91301a239e",
    "float_zeros": "4e1394fa3aae",
    "fp8_blocks_shard": "d39337b32649",
    "int4": "a0c68964489d",
    "int8": "39ae3f911e65",
    "mxfp4": "ef8c06bb09fc",
    "nf4": "dfc8dd1a80f7",
    "nvfp4": "cea7688c94ef",
    "offsets": "50b74ce429c5",
    "table4": "b961817f2694",
    "ternary": "178963b2012f",
    "uint3": "b5ba1f5af4ee",
}


def weight_of(seed):
    return precast.quantize(np.random.default_rng(seed).standard_normal((300, H)), "int4")


def product(weight):
    return precast.matmul(X, precast.prepare(weight, "cpu"))


def assert_same_weight(found, weight):
    """Bit for bit, in every array."""
    assert Form.of(found._parts) == Form.of(weight._parts)
    for name, array in weight._parts.arrays().items():
        assert getattr(found._parts, name).tobytes() == array.tobytes(), name


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_holds_its_weight_once_and_a_call_copies_nothing(mode):
    random = np.random.default_rng(0)
    up, down = (precast.quantize(random.standard_normal((4, 1024, 1024)), "int4") for _ in "ud")
    x = torch.ones(3, 1024, dtype=BF16)
    with mode():
        precast.torch.matmul(X, *precast.torch.prepare(weight_of(0), "cpu"))  # which loads kernels
        tracemalloc.start()
        linear = Linear.from_weight(up[0], dtype=BF16)
        experts = Experts.from_weights(up, down, dtype=BF16)
        tracemalloc.reset_peak()
        linear(x)
        experts(x, *ROUTING)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < up[0].nbytes / 2
    assert linear.prepared.nbytes < 1.01 * up[0].nbytes
    assert experts.prepared.nbytes < 1.01 * (up.nbytes + down.nbytes)
    storages = [weakref.ref(layer.prepared.untyped_storage()) for layer in (linear, experts)]
    del linear, experts
    gc.collect()
    assert not any(item() is not None for item in storages)


@pytest.mark.parametrize("dtype", KERNEL_WEIGHT_TYPES)
def test_every_weight_comes_back_from_its_tensor(dtype):
    random = np.random.default_rng(1)
    for grouping in cpu_cases.GROUPINGS:
        n, k = (cpu_cases.pick(random, sizes) for sizes in ((3, 64, 70), (9, 33, 128, 300)))
        weight = cpu_cases.weight_of(random, dtype, "bfloat16", n, k, grouping)
        layer, x = Linear.from_weight(weight, dtype=BF16), floats(2, k, device="cpu").to(BF16)
        assert_same_weight(layer.weight, weight)
        assert_same(layer(x), precast.matmul(x, precast.prepare(weight, "cpu")))
        assert precast.torch.prepare(weight, "meta")[1] == layer.layout


@pytest.mark.parametrize(("dtype", "count", "size"), [("mxfp4", 255, 32), ("nvfp4", 127, 16)])
def test_every_scale_of_8_bits_comes_back(dtype, count, size):
    parts = precast.quantize(np.ones((count, size)), dtype)._parts
    scales = np.arange(count, dtype=np.uint8).view(parts.scales.dtype)[:, None]
    weight = precast.QuantizedWeight._of(replace(parts, scales=scales))
    assert_same_weight(Linear.from_weight(weight).weight, weight)


@pytest.mark.parametrize("grouping", [32, "act-order"])
@pytest.mark.parametrize("dtype", ["uint4f", "uint3", "table4"])
def test_experts_come_back_from_their_tensor(dtype, grouping):
    first = cpu_cases.weight_of(np.random.default_rng(2), dtype, "bfloat16", H, H, grouping)._parts

    def matrix(number):  # Their scales differ in their values and types.
        scales = (first.scales.astype("f") * number).astype(("float16", "bfloat16")[number % 2])
        packed = np.roll(first.packed, number, axis=0)
        return precast.QuantizedWeight._of(replace(first, packed=packed, scales=scales))

    gate_up, down = [(matrix(n), matrix(n + 4)) for n in range(4)], list(map(matrix, range(8, 12)))
    layer = Experts.from_weights(gate_up, down, dtype=BF16)
    assert parse_experts_layout(layer.layout).stacks is not None
    for found, given in zip(chain(*layer.gate_up, layer.down), chain(*gate_up, down), strict=True):
        assert_same_weight(found, given)
    ready = precast.prepare_experts(gate_up, down, "cpu")
    assert_same(layer(X, *ROUTING), precast.moe(X, ready, *ROUTING))


def test_a_new_table_is_not_rounded_for_the_old_one_s_kernels():
    parts = cpu_cases.weight_of(np.random.default_rng(3), "table4", "bfloat16", 70, H)._parts
    tables = np.arange(16, dtype="f"), np.arange(16, dtype="f") * 1.003
    old, new = (precast.QuantizedWeight._of(replace(parts, table=table)) for table in tables)
    tensor, layout = precast.torch.prepare(old, "cpu")
    for weight in (old, new):
        precast.torch.reload(tensor, layout, weight)
        y = precast.torch.matmul(X, tensor, layout, out_dtype=torch.float32)
        assert_same(y, precast.matmul(X, precast.prepare(weight, "cpu"), out_dtype="float32"))


def test_a_call_before_a_tensor_is_filled_rounds_no_level_afterwards():
    weight = precast.quantize(np.random.default_rng(5).standard_normal((70, H)), "nf4")
    source, layout = precast.torch.prepare(weight, "cpu")
    tensor = torch.zeros_like(source)
    precast.torch.matmul(X, tensor, layout)
    y = precast.torch.matmul(X, tensor.copy_(source), layout, out_dtype=torch.float32)
    assert_same(y, precast.matmul(X, precast.prepare(weight, "cpu"), out_dtype="float32"))


@pytest.mark.parametrize("name", DIGESTS)
def test_the_layout_changes_only_with_its_version(name):
    weight = precast.QuantizedWeight.load(STORED / "weights" / f"{name}.safetensors")
    for kernels in (*cpu.supported_instruction_sets(), "reference"):
        with precast.cpu_kernels(kernels):
            tensor, layout = precast.torch.prepare(weight, "cpu")
        stored = tensor.numpy().tobytes() + json.dumps(json.loads(layout)["stacks"]).encode()
        assert hashlib.sha256(stored).hexdigest()[:12] == DIGESTS[name]


def test_an_exported_program_runs_on_every_instruction_set(tmp_path):
    weights = stacks(0)
    cases = [
        (Linear.from_weight(weight_of(0), dtype=BF16), (X,)),
        (Experts.from_weights(**weights, dtype=BF16), (X, *ROUTING)),
    ]
    programs = []
    for layer, inputs in cases:
        torch.export.save(torch.export.export(layer, inputs), tmp_path / "program.pt2")
        programs.append(torch.export.load(tmp_path / "program.pt2").module())
    linear, experts = programs
    for kernels in (*cpu.supported_instruction_sets(), "reference"):
        with precast.cpu_kernels(kernels):
            assert_same(linear(X), product(weight_of(0)))
            ready = precast.prepare_experts(**weights, device="cpu")
            assert_same(experts(X, *ROUTING), precast.moe(X, ready, *ROUTING))


def test_a_layer_takes_a_weight_that_needs_another_activation_type():
    weight = precast.quantize(np.random.default_rng(6).standard_normal((70, H)), "float16")
    source, layer = Linear.from_weight(weight, dtype=BF16), Linear(H, 70, False, dtype=BF16)
    layer.load_state_dict(source.state_dict())
    assert_same_weight(layer.weight, weight)
    assert_same(layer(X.float()), source(X.float()))


def test_act_order_with_other_padding_needs_a_new_tensor():
    parts = cpu_cases.weight_of(np.random.default_rng(7), "int4", "bfloat16", 70, 64, 32)._parts
    old, new = (
        precast.QuantizedWeight._of(replace(parts, group_index=np.int32(np.arange(64) < size)))
        for size in (32, 33)
    )
    layer = Linear.from_weight(old, dtype=BF16)
    with pytest.raises(precast.InputError, match="padded codes"):
        precast.torch.reload(layer.prepared, layer.layout, new)
    assert_same_weight(layer.weight, old)
    layer.load_state_dict(Linear.from_weight(new).state_dict())
    assert_same_weight(layer.weight, new)


def test_indices_that_were_overwritten_reach_no_other_memory():
    weight = cpu_cases.weight_of(np.random.default_rng(4), "int4", "int8", 70, H, "act-order")
    tensor, layout = precast.torch.prepare(weight, "cpu", "int8")
    tensor.fill_(0x3C)
    y = precast.torch.matmul(X, tensor, layout, x_scale=torch.ones(3, 1))
    assert y.shape == (3, 70) and not y.any()


def test_a_tensor_of_release_0_1_0_runs_with_one_warning():
    cpu.warn_once.cache_clear()
    weight = weight_of(0)
    fields, form = json.loads(precast.torch.prepare(weight, "cpu")[1]), Form.of(weight._parts)
    del fields["stacks"]
    tensor = torch.zeros(form.nbytes, dtype=torch.uint8)
    precast.torch.reload(tensor, json.dumps(fields), weight)
    with pytest.warns(RuntimeWarning, match="prepare it again"):
        assert_same(precast.torch.matmul(X, tensor, json.dumps(fields)), product(weight))


def test_panels_of_another_version_are_refused():
    tensor, layout = precast.torch.prepare(weight_of(0), "cpu")
    with pytest.raises(precast.UnsupportedError, match="by another release"):
        precast.torch.matmul(X, tensor, layout.replace('"version":1', '"version":2'))


def test_a_freed_tensor_is_refused():
    tensor, layout = precast.torch.prepare(weight_of(0), "cpu")
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(precast.InputError, match="has no storage"):
        precast.torch.matmul(X, tensor, layout)


def test_an_unaligned_tensor_is_refused():
    tensor, layout = precast.torch.prepare(weight_of(0), "cpu")
    shifted = torch.cat([tensor[:1], tensor])[1:]
    with pytest.raises(precast.InputError, match=r"weight is not aligned.*weight\.clone"):
        precast.torch.matmul(X, shifted, layout)
    assert_same(precast.torch.matmul(X, shifted.clone(), layout), product(weight_of(0)))


def test_experts_that_are_laid_out_in_every_call_warn():
    cpu.warn_once.cache_clear()
    parts = cpu_cases.weight_of(np.random.default_rng(8), "uint4", "bfloat16", H, H, 32)._parts
    weights = [
        precast.QuantizedWeight._of(replace(parts, zeros=None, **{name: parts.scales}))
        for name in ("float_zeros", "offsets") * 2
    ]
    with pytest.warns(RuntimeWarning, match="anew in every call"):
        y = Experts.from_weights(weights, weights, dtype=BF16)(X, *ROUTING)
    assert_same(y, precast.moe(X, precast.prepare_experts(weights, weights, "cpu"), *ROUTING))


def test_experts_run_the_kernels_unless_the_reference_is_asked_for():
    tensor, layout = precast.torch.prepare_experts(**like_gpt_oss(0), device="cpu")
    for name in ("best", "reference", "best"):
        with precast.cpu_kernels(name):
            ready = precast.prepare_experts(**like_gpt_oss(0), device="cpu")
            assert type(_cpu_binding.experts_on_cpu(tensor, layout)) is type(ready._on_cpu)
            y = precast.torch.moe(X, tensor, layout, *ROUTING)
            assert_same(y, precast.moe(X, ready, *ROUTING))


def test_experts_without_kernels_warn():
    cpu.warn_once.cache_clear()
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


def test_weights_that_share_a_storage_are_kept_apart():
    (first, layout), (second, _) = (precast.torch.prepare(weight_of(n), "cpu") for n in (0, 1))
    rights, both = [product(weight_of(n)) for n in (0, 1)], torch.stack([first, second])
    for number in (0, 1, 0, 1):
        assert_same(precast.torch.matmul(X, both[number], layout), rights[number])
    with pytest.raises(precast.InputError, match="contiguous bytes"):
        precast.torch.matmul(X, both[0, :-1], layout)
