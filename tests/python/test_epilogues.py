"""Epilogues on the CPU, against torch's own functions."""

import numpy as np
import pytest
import torch

import precast
from precast import InputError, QuantizedWeight
from precast._arrays.host import to_numpy
from support.epilogues import FUNCTIONS, keywords

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

M, N, K = 6, 5, 32
RANDOM = np.random.default_rng(0)
CODES = RANDOM.integers(-8, 8, (N, K))
WEIGHT = QuantizedWeight.from_codes(CODES, np.full((N, 1), 1 / 64), dtype="int4", group_size=None)
X, BIAS, OPERAND = (torch.tensor(RANDOM.integers(-8, 9, s) / 4) for s in ((M, K), N, (M, N)))
SUMS = X @ torch.tensor(CODES / 64).T + BIAS  # exact in float32, but not in bfloat16


@pytest.fixture
def weight():
    return precast.prepare(WEIGHT, "cpu", "bfloat16")


def exact(function, role):
    values = FUNCTIONS[function](SUMS + OPERAND if role == "residual" else SUMS)
    return values * OPERAND if role == "gate" else values


@pytest.mark.parametrize("role", ["none", "residual", "gate"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_reference_s_result_is_rounded_once(cpu_reference, weight, function, role):
    x, bias = X.bfloat16(), BIAS.bfloat16()
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        epilogue = keywords(function, role, OPERAND.to(dtype))
        y = precast.matmul(x, weight, bias, out_dtype=dtype, **epilogue)
        torch.testing.assert_close(y, exact(function, role).to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("role", ["residual", "gate"])
@pytest.mark.parametrize("library", [lambda tensor: tensor, lambda tensor: to_numpy(tensor, "")])
def test_the_operand_may_be_out_itself(weight, library, role):
    wide = torch.full((2, 3, N + 2), 7, dtype=torch.bfloat16)
    wide[..., 1:-1] = OPERAND.view(2, 3, N)
    x, bias, out = map(library, (X.bfloat16().view(2, 3, K), BIAS.bfloat16(), wide[..., 1:-1]))
    assert precast.matmul(x, weight, bias, out, **keywords("silu", role, out[:])) is out
    expected = torch.nn.functional.pad(exact("silu", role), (1, 1), value=7)
    assert torch.equal(wide.view(M, -1), expected.bfloat16())


@pytest.mark.parametrize("function", FUNCTIONS)
def test_large_arguments_and_nan(weight, function):
    z = torch.tensor([[-3e38, -1e4, torch.nan, 1e4, 3e38]])
    x = torch.zeros(1, K).bfloat16()
    y = precast.matmul(x, weight, out_dtype="float32", epilogue=function, residual=z)
    torch.testing.assert_close(y, FUNCTIONS[function](z.double()).float(), equal_nan=True)


def test_no_rows(weight):
    x, gate = X[:0].bfloat16(), OPERAND[:0].bfloat16()
    assert precast.matmul(x, weight, epilogue="gelu", gate=gate).shape == (0, N)


def test_an_integer_x_gives_the_operands_type():
    weight, x = precast.prepare(WEIGHT, "cpu", "int8"), (X * 4).to(torch.int8)
    for role in ("residual", "gate"):
        assert precast.matmul(x, weight, **{role: OPERAND.half()}).dtype == torch.float16


def test_wrong_arguments(weight):
    operand, tall = OPERAND.bfloat16(), torch.zeros(M + 1, N).bfloat16()
    square = torch.zeros(N, N).bfloat16()
    for arguments, message in [
        ({"epilogue": "tanh"}, "epilogue is 'tanh': use None, or one of 'relu', .*'hardswish'"),
        ({"epilogue": ["relu"]}, r"epilogue is \['relu'\]: use None"),
        ({"residual": operand, "gate": operand}, "both given: pass one"),
        ({"gate": operand.float()}, "gate is float32, but the result is bfloat16: convert gate"),
        ({"residual": operand[0]}, r"residual has shape \[5\]: pass one of shape \[6, 5\]"),
        ({"gate": 2.0}, "gate is a float: pass a torch array"),
        ({"gate": operand.to("meta")}, "gate is not on the CPU"),
        ({"residual": tall[1:], "out": tall[:-1]}, "overlaps residual without being the same"),
        ({"x": X[:N].bfloat16(), "gate": square.T, "out": square}, "overlaps gate without being"),
    ]:
        with pytest.raises(InputError, match=message):
            precast.matmul(**{"x": X.bfloat16(), "weight": weight} | arguments)


def test_an_integer_result_takes_none():
    weight = precast.prepare(QuantizedWeight.from_codes(CODES, dtype="int8"), "cpu", "int8")
    x, operand = X.to(torch.int8), OPERAND.int()
    assert precast.matmul(x, weight, out_dtype="int32", epilogue="none").dtype == torch.int32
    for epilogue in ({"epilogue": "relu"}, {"residual": operand}, {"gate": operand}):
        with pytest.raises(InputError, match=r"int32 result takes no epilogue.*: leave them out"):
            precast.matmul(x, weight, out_dtype="int32", **epilogue)
