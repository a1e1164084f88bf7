"""`precast.torch.attention` and its neighbours, on the CPU and on the meta device."""

import inspect

import pytest
import torch

import precast
import precast.torch
from support.torch_decoder_cases import *  # noqa: F403
from support.torch_decoder_cases import Step, step_inputs


@pytest.mark.parametrize(
    ("operator", "function", "missing"),
    [
        ("attention", precast.attention, {"out", "new_k", "new_v", "rotary"}),
        ("appending_attention", precast.attention, {"out", "rotary"}),
        ("rope", precast.rope, {"rotary"}),
        ("rms_norm", precast.rms_norm, {"out", "out_scale"}),
        ("sample", precast.sample, {"out"}),
    ],
)
def test_an_operator_has_its_functions_parameters_and_defaults(operator, function, missing):
    arguments = getattr(torch.ops.precast, operator).default._schema.arguments
    theirs = dict(inspect.signature(function).parameters)
    if "table" in (item.name for item in arguments):
        theirs |= inspect.signature(precast.Rotary).parameters
    ours = {item.name: item for item in arguments if not item.name.startswith("row_")}
    assert ours.keys() == theirs.keys() - missing
    for name, item in ours.items():
        assert item.default_value is None or item.default_value == theirs[name].default


def test_the_meta_device_gives_shapes_and_checks_arguments():
    step, inputs = Step("cpu"), step_inputs("cpu", 1, 2)
    expected = [(y.shape, y.dtype) for y in step(*inputs)]
    step, inputs = step.to("meta"), [tensor.to("meta") for tensor in inputs]
    assert [(y.shape, y.dtype) for y in step(*inputs)] == expected
    with pytest.raises(precast.InputError, match=r"lengths has shape \[1\]"):
        step(*inputs[:3], inputs[3][:1], *inputs[4:])


def test_an_input_may_be_the_tensor_that_an_operator_updates():
    x, weight = torch.randn(3, 64).half(), torch.randn(64)
    expected = precast.rms_norm(2 * x, weight)
    assert torch.equal(torch.ops.precast.rms_norm(x, weight, residual=x)[0], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: precast.torch.attention(x, x, x, new_k=x), "both new_k and new_v"),
        (lambda x: precast.torch.attention(x, x, x, x[:1]), r"out is .* shape \[1, 2, 2, 8\]"),
        (lambda x: precast.torch.rope(x, x, x, x), "pass a precast.Rotary"),
        (lambda x: precast.torch.rms_norm(x, x[0, 0, 0], out_scale=x), "makes no scales"),
        (lambda x: torch.ops.precast.sample(x, top_k=1, row_top_k=x), "give it once"),
    ],
)
def test_bad_arguments_in_a_trace(call, message):
    with pytest.raises(precast.InputError, match=message):
        call(torch.empty(2, 2, 2, 8, dtype=torch.float16, device="meta"))
