"""The CPU's matmul kernels against the reference, on seeded random weights, sizes and strides."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import precast
from precast._operators.matmul import bounds, cpu_weight
from precast._operators.matmul.activations import activation_values, quantize_activations
from precast._operators.matmul.epilogues import apply_function
from precast._operators.matmul.operands import random_x
from precast._packs.operators import all_operators
from precast._packs.pack import built_in_pack
from precast._spec import cpu
from precast._spec.dtypes import ACTIVATION_TYPES, FLOAT_RESULTS, HALF_TYPES
from precast._spec.epilogues import FUNCTION_CODES
from precast._spec.weight_types import KERNEL_WEIGHT_TYPES
from support.cpu_cases import (
    GROUPINGS,
    assert_within,
    normal,
    pick,
    reference,
    scattered,
    weight_of,
)

PAIRS = [(dtype, activation) for dtype in KERNEL_WEIGHT_TYPES for activation in HALF_TYPES]
PAIRS += [(dtype, "int8") for dtype in ACTIVATION_TYPES["int8"].weights]
# Around every tile, panel, run and block of tokens.
TOKENS = (1, 1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 17, 63, 64, 65, 66, 130)
ROWS = (1, 5, 15, 16, 17, 63, 64, 65, 130)
COLUMNS = (1, 15, 16, 17, 100, 127, 128, 129, 256, 300, 576)


@pytest.fixture(params=["AMD", "another maker"])
def maker(request, monkeypatch):
    monkeypatch.setattr(cpu_weight, "is_amd", lambda: request.param == "AMD")


def squared_terms(parts):
    """Of each weight's parts, as the kernels add them: its scaled level, and any float offset."""
    values = parts.dequantize_rows(slice(None)).astype(np.float64)
    offsets = parts.offsets if parts.float_zeros is None else parts.float_zeros * parts.scales
    if offsets is None:
        return values**2
    offsets = (offsets * parts.global_scale)[parts.row_blocks()][:, parts.column_groups()]
    return (values + offsets) ** 2 + offsets.astype(np.float64) ** 2


def random_inputs(random, shape, activation, group_size, offset):
    """x and x_scale in one of the ways that a call may give them, and what they stand for."""
    dtype = activation if activation in HALF_TYPES else pick(random, HALF_TYPES)
    x = random_x(int(np.prod(shape[:-1])), shape[-1], random).reshape(shape).astype(dtype)
    if activation in HALF_TYPES:
        return x, None, x.astype(np.float64)
    way = pick(random, ("dynamic", "static", "quantized"))
    static = np.array([0.02], np.float32) if way == "static" else None  # which saturates
    codes, scales = quantize_activations(x, activation, group_size, offset, static)
    values = activation_values(codes, activation, shape[-1], group_size, offset, scales)
    return (codes, scattered(random, scales), values) if way == "quantized" else (x, static, values)


@pytest.mark.parametrize(("dtype", "activation"), PAIRS)
def test_every_element_is_within_float32_s_rounding(instructions, maker, dtype, activation):
    random = np.random.default_rng(PAIRS.index((dtype, activation)))
    for grouping in GROUPINGS:
        m, n, k = (pick(random, sizes) for sizes in (TOKENS, ROWS, COLUMNS))
        weight = weight_of(random, dtype, activation, n, k, grouping)
        parts, tokens = weight._parts, pick(random, [(m,), (m,), (1, m), (2, m // 2)])
        size = (
            pick(random, (None, 128)) if activation == "int8" and grouping != "act-order" else None
        )
        ready = precast.prepare(weight, "cpu", activation, activation_group_size=size)
        assert precast.explain(ready, m).architecture == instructions
        x, x_scale, values = random_inputs(
            random, (*tokens, k), activation, size, parts.group_offset
        )

        result, function = pick(random, FLOAT_RESULTS), pick(random, list(FUNCTION_CODES))
        bias = pick(random, (None, normal(random, [n], result)))
        name, operand = (
            pick(random, (None, "residual", "gate")),
            normal(random, [*tokens, n], result),
        )
        z = values @ weight.dequantize().astype(np.float64).T
        squares = values**2 @ squared_terms(parts).T
        for term in (bias, operand if name == "residual" else None):
            if term is not None:
                z, squares = z + term.astype(np.float64), squares + term.astype(np.float64) ** 2
        gate = operand.astype(np.float64) if name == "gate" else 1
        error = bounds.slack(z, np.sqrt(squares), k, activation, "float32", roundings=0)
        slack = bounds.slack_after_epilogue(
            function, apply_function(function, z), error, gate, result
        )

        out = pick(random, (None, operand, normal(random, operand.shape, result)))
        options = {"x_scale": x_scale, "out_dtype": result, "epilogue": function}
        options |= {name: operand} if name else {}
        y = precast.matmul(scattered(random, x), ready, bias, out, **options)
        assert_within(y, apply_function(function, z) * gate, slack, (grouping, m, n, k, options))


def test_those_cases_reach_every_kernel(instructions, monkeypatch):
    rows = [row for row in all_operators(built_in_pack()) if row.row.architecture == instructions]
    kernels = {row.row.variants[0].name for row in rows if row.signature.name == cpu.MATMUL}
    random, weights = np.random.default_rng(0), []
    for is_amd in (lambda: False, lambda: True):
        monkeypatch.setattr(cpu_weight, "is_amd", is_amd)
        weights += [precast.prepare(weight_of(random, *p, 1, 32), "cpu", p[1]) for p in PAIRS]
    assert {precast.explain(weight, 1).kernel for weight in weights} == kernels


@pytest.mark.parametrize(("dtype", "activation"), PAIRS)
def test_a_token_has_the_same_bits_in_any_batch(instructions, maker, dtype, activation):
    random = np.random.default_rng(1)
    ready = precast.prepare(weight_of(random, dtype, activation, 70, 300, 32), "cpu", activation)
    x = random_x(70, 300, random).astype(bfloat16 if activation == "int8" else activation)
    whole = precast.matmul(x, ready, out_dtype="float32")
    for rows in (
        slice(0, 1),
        slice(69, 70),
        slice(3, 5),
        slice(20, 31),
        slice(7, 29),
        slice(2, 16),
    ):
        assert_array_equal(precast.matmul(x[rows], ready, out_dtype="float32"), whole[rows])


@pytest.mark.parametrize("activation", [*HALF_TYPES, "int8"])
def test_a_plain_call_gives_what_one_with_options_gives(instructions, activation):
    random, dtype = np.random.default_rng(4), "float16" if activation == "int8" else activation
    ready = precast.prepare(weight_of(random, "uint4", activation, 70, 100, 32), "cpu", activation)
    for tokens in [(), (0,), (1,), (5,), (2, 3), (2, 0)] * 6:
        x, bias = random.standard_normal((*tokens, 100)).astype(dtype), normal(random, 70, dtype)
        x, bias = scattered(random, x), pick(random, (bias, None))
        y, expected = (precast.matmul(x, ready, bias, out_dtype=item) for item in (None, dtype))
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, (*tokens, 70), expected.tobytes())


@pytest.mark.parametrize("dtype", ACTIVATION_TYPES["int8"].weights)
@pytest.mark.parametrize("result", ["int32", "int8"])
def test_integer_results_are_exact(instructions, dtype, result):
    random, row = np.random.default_rng(2), KERNEL_WEIGHT_TYPES[dtype]
    codes = random.integers(row.min_code, row.max_code, (70, 5000), endpoint=True)
    x, bias = random.integers(-128, 128, (7, 5000), np.int8), random.integers(-99, 99, 70, np.int32)
    codes[0], codes[1], x[0], x[1], x[2] = row.min_code, row.max_code, -128, 127, x[2] // 100
    zeros = random.integers(0, row.max_code, (70, 1), endpoint=True) if row.has_zeros else None
    weight = precast.QuantizedWeight.from_codes(codes, zeros=zeros, dtype=dtype)
    exact = x.astype(np.int64) @ (codes - (0 if zeros is None else zeros)).T + bias
    exact, ready = (
        exact.clip(np.iinfo(result).min, np.iinfo(result).max),
        precast.prepare(weight, "cpu", "int8"),
    )
    for rows in (slice(0, 1), slice(None)):
        assert_array_equal(precast.matmul(x[rows], ready, bias, out_dtype=result), exact[rows])


@pytest.mark.parametrize("activation", [*HALF_TYPES, "int8"])
def test_nan_and_infinity_go_where_the_reference_puts_them(instructions, activation):
    weight = precast.QuantizedWeight.from_codes([[3, 5, 7], [5, 5, 2]], 1.0, 5, dtype="uint4")
    x = np.array([[np.inf, 1, 1], [1, np.nan, 1], [1, 2, -np.inf], [0, 0, 0], [0, 0, 127]])
    x = x.astype(bfloat16 if activation == "int8" else activation)
    ready, oracle = (
        precast.prepare(weight, "cpu", activation),
        reference(precast.prepare, weight, "cpu", activation),
    )
    for rows in (*range(len(x)), slice(None)):
        results = (precast.matmul(x[rows], item, out_dtype="float32") for item in (ready, oracle))
        assert_array_equal(*results)


@pytest.mark.parametrize("function", FUNCTION_CODES)
def test_a_function_keeps_its_bound_over_the_whole_range(instructions, function):
    sizes = np.concatenate([np.linspace(0, 12, 2000), np.geomspace(1e-30, 1e30, 500), [87.5, 88.5]])
    z = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    ready = precast.prepare(precast.quantize(np.zeros((len(z), 1)), "int4"), "cpu", "float16")
    y = precast.matmul(np.zeros(1, np.float16), ready, z, out_dtype="float32", epilogue=function)
    exact = apply_function(function, z[:-1].astype(np.float64))
    assert_within(y[:-1], exact, 2**-20 * (1 + abs(exact)))
    assert np.isnan(y[-1])


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "nf4", "uint8", "int3"])
@pytest.mark.parametrize("activation", HALF_TYPES)
def test_every_code_has_exactly_its_level(instructions, dtype, activation):
    weight = weight_of(np.random.default_rng(3), dtype, activation, 64, 64)
    weight = precast.QuantizedWeight.from_codes(weight.to_codes()["codes"], dtype=dtype)
    ready = precast.prepare(weight, "cpu", activation)
    y = precast.matmul(np.eye(64, dtype=activation), ready, out_dtype="float32")
    assert_array_equal(y.T, weight.dequantize())
