"""What an epilogue hands the kernel, and which operands the dispatcher refuses."""

from dataclasses import replace

import numpy as np
import pytest

from precast import InputError, QuantizedWeight
from support.fake_cupy import CPU, Device, ndarray

X, Y, OPERAND = 2**40, 2**44, 2**42
M, N, K = 4, 64, 256
VARIABLES = ("epilogue", "operand_kind", "operand", "operand_stride")
KINDS = {"residual": 1, "gate": 2}


@pytest.fixture
def handed(machine, process):
    """Multiplies, and gives the epilogue's variables in each launch."""
    weight = process.prepare(N, K)

    def handed(rows=(M,), **options):
        machine.calls()
        process.matmul(ndarray(X, (*rows, K)), weight, **options)
        return [launch.values(*VARIABLES) for launch in machine.launches()]

    return handed


def test_each_function_has_its_code(handed):
    functions = ("none", "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "hardswish")
    for code, function in enumerate(functions):
        assert handed(epilogue=function) == [(code, 0, 0, 0)]
    assert handed() == [(0, 0, 0, 0)]


@pytest.mark.parametrize("role", KINDS)
def test_an_operand_keeps_its_address_and_stride(handed, role):
    for rows, operand, stride in [
        ((M,), ndarray(OPERAND, (M, N)), 2 * N),
        ((300,), ndarray(OPERAND + 2, (300, N), (N + 7, 1)), 2 * (N + 7)),
        ((2, 3), ndarray(OPERAND, (2, 3, N), (6 * N, 2 * N, 1), "float32"), 8 * N),
        ((), ndarray(OPERAND, (N,)), 2 * N),
        ((M,), ndarray(X, (M, N), (K, 1)), 2 * K),  # a part of x
    ]:
        launches = handed(rows, out_dtype=operand.dtype, epilogue="silu", **{role: operand})
        assert launches == [(4, KINDS[role], operand.address, stride)]
    assert handed((0,), **{role: ndarray(0, (0, N))}) == []


@pytest.mark.parametrize("role", KINDS)
def test_an_operand_may_be_out_or_lie_between_its_rows(handed, role):
    out = ndarray(Y, (M, N), (2 * N, 1))
    for address in (Y, Y + 2 * N):
        launches = handed(out=out, **{role: replace(out, address=address)})
        assert launches == [(0, KINDS[role], address, 4 * N)]


def test_the_operand_follows_y_over_several_launches(handed):
    m = 2**18 + 5
    launches = handed((m,), residual=ndarray(OPERAND, (m, N), (N + 2, 1)))
    assert [launch[2] for launch in launches] == [OPERAND, OPERAND + 2**18 * 2 * (N + 2)]


@pytest.mark.parametrize("role", KINDS)
def test_a_wrong_operand(machine, handed, role):
    uneven = "{} must have contiguous rows at one stride.*: pass a contiguous copy"
    partial = "out overlaps {0} without being the same array: pass {0} itself as out"
    for operand, message in [
        (ndarray(OPERAND, (M, N), dtype="float16"), "{} is float16, but the result is bfloat16"),
        (ndarray(OPERAND, (M, N), dtype="float64"), "{} is float64: convert it"),
        (ndarray(OPERAND, (M, N + 1)), r"{} has shape \[4, 65\].*must have size 64"),
        (ndarray(OPERAND, (N,)), r"{} has shape \[64\]: pass one of shape \[4, 64\]"),
        (ndarray(OPERAND, (M - 1, N)), r"{} has shape \[3, 64\]: pass one of shape \[4, 64\]"),
        (ndarray(OPERAND, (M, N), (1, M)), uneven),
        (ndarray(OPERAND, (M, N), (0, 1)), uneven),
        (ndarray(OPERAND, (M, N), (-N, 1)), uneven),
        (ndarray(0, (M, N)), "{} has a null or unaligned address"),
        (ndarray(OPERAND + 1, (M, N)), "{} has a null or unaligned address"),
        (ndarray(Y + 2, (M, N)), partial),
        (ndarray(Y - 2 * N, (M, N)), partial),
        (ndarray(Y, (M, N), (2 * N, 1)), partial),
        (ndarray(OPERAND, (M, N), device=Device(1)), "{} is on cuda:1, .* on cuda:0: move"),
        (ndarray(OPERAND, (M, N), device_type=CPU), "{} is not on a GPU"),
        (1.5, "{} is a float: pass a cupy array"),
    ]:
        with pytest.raises(InputError, match=message.format(role)):
            handed(out=ndarray(Y, (M, N)), **{role: operand})
        assert machine.launches() == []


def test_the_result_types_of_an_integer_x(wide):
    weight = QuantizedWeight.from_codes(np.zeros((N, K), np.int8), dtype="int8")
    arguments = ndarray(X, (M, K), dtype="int8"), wide.prepare_weight(weight, "int8")
    halves, integers = (ndarray(OPERAND, (M, N), dtype=dtype) for dtype in ("float16", "int32"))
    assert {wide.matmul(*arguments, **{role: halves}).dtype for role in KINDS} == {"float16"}
    for epilogue in ({"epilogue": "relu"}, {"residual": integers}, {"gate": integers}):
        with pytest.raises(InputError, match=r"int32 result takes no epilogue.*: leave them out"):
            wide.matmul(*arguments, out_dtype="int32", **epilogue)
