"""`function(product + bias + residual) * gate` in every schedule of two families."""

import functools
import itertools
from typing import NamedTuple

import pytest

from support.gpu import assert_same, on_gpu, outside, pack_under_test, random_x, torch, type_name

# isort: split
import precast
from precast._operators.matmul import bounds
from precast._operators.matmul.cases import pinned_schedules
from precast._operators.matmul.epilogues import apply_function
from support.epilogues import FUNCTIONS, UNDEFINED_AT_MINUS_INFINITY, keywords
from support.layers import Layer, X, assert_all_zero

pytestmark = pytest.mark.parametrize("format", ["int4_g128_bfloat16", "int8_channel_int8"])

K = 1216  # a step for each of 8 blocks, and a short one
RAGGED = [(267, 602), (267, 601), (5, 602), (1, 601)]  # (M, N), which no tile divides
MANY_TILES = (1300, 8200, 320)  # several for each SM
MARGIN = 8  # rows and columns of NaN around a framed array, which keep it aligned


class Placement(NamedTuple):
    dtype: torch.dtype = torch.bfloat16
    y_shift: int = 0  # in elements, so that 1 leaves only an element's alignment
    operand_shift: int = 0
    operand_padding: int = 0  # by which its stride exceeds y's
    in_place: bool = False


PLACEMENTS = {
    "aligned": Placement(operand_padding=6),
    "in place": Placement(in_place=True),
    "in place and misaligned": Placement(y_shift=1, in_place=True),
    "misaligned y": Placement(y_shift=1),
    "misaligned operand": Placement(operand_shift=1),
    "odd operand stride": Placement(operand_padding=1),
    "float16": Placement(torch.float16),
    "float32": Placement(torch.float32, operand_shift=1, operand_padding=3),
    "float32 in place": Placement(torch.float32, in_place=True),
}


def framed(m, n, dtype, shift, padding=0):
    """A matrix [m, n], and the NaN around it, which shows any stray read or write."""
    shape = m + 2 * MARGIN, n + 2 * MARGIN + padding
    frame = torch.full(shape, torch.nan, dtype=dtype, device="cuda")
    return frame[MARGIN:-MARGIN, MARGIN + shift : MARGIN + shift + n], frame


class Call:
    """One call's arguments, and the bounds of its result. Any schedule may run it."""

    def __init__(self, layer, m, function, role, place):
        self.layer, self.name = layer, f"M = {m}, N = {layer.n}, {function}, {role}"
        self._x, self._bias = layer.random_x(m), random_x(layer.n, dtype=place.dtype, seed=1)
        self._y, self._frame = framed(m, layer.n, place.dtype, place.y_shift)
        operand, _ = framed(m, layer.n, place.dtype, place.operand_shift, place.operand_padding)
        operand.copy_(random_x(m, layer.n, dtype=place.dtype, seed=2) * 2)
        self._keywords = keywords(function, role, self._y if place.in_place else operand)
        if place.in_place:
            self._y.copy_(operand)
        self._before = self._frame.clone()

        sums, error = layer.bounds(self._x, "float32", self._bias)
        values = FUNCTIONS[function](sums + operand.double() if role == "residual" else sums)
        gate = operand.double() if role == "gate" else 1
        slack = bounds.slack_after_epilogue(function, values, error, gate, type_name(operand))
        self._bounds = values * gate, slack

    def faults(self):
        """Wrong outputs, and writes around them."""
        self._frame.copy_(self._before)
        y = self.layer.multiply(self._x, self._bias, out=self._y, **self._keywords)
        wrong = outside(y, *self._bounds)
        y.fill_(torch.nan)
        return wrong + (~self._frame.isnan()).sum()


@functools.cache
def pinnable_layer(format, n, k):
    return Layer.of_format(format, n, k)


def assert_right_in_every_schedule(calls, splits):
    """Each schedule runs by itself, and with each of these splits that it has."""
    layers = {call.layer for call in calls}
    family = pack_under_test().family(calls[0].layer.ready._kind, 0)
    counts = {}
    for run in sorted({run for split in splits for run in pinned_schedules(family, split)}):
        if all(layer.pin(*run) for layer in layers):
            counts |= {(*run, call.name): call.faults() for call in calls}
    assert_all_zero(counts)


@pytest.mark.parametrize("role", ["none", "residual", "gate"])
def test_every_function(format, role):
    layer = pinnable_layer(format, 602, K)
    calls = [Call(layer, 267, function, role, Placement()) for function in FUNCTIONS]
    assert_right_in_every_schedule(calls, splits=(2, 3, 8))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_every_placement_at_ragged_sizes(format, placement):
    epilogues = [("gelu", "residual"), ("silu", "gate")]
    calls = [
        Call(pinnable_layer(format, n, K), m, *epilogue, PLACEMENTS[placement])
        for (m, n), epilogue in itertools.product(RAGGED, epilogues)
    ]
    assert_right_in_every_schedule(calls, splits=(3,))


def test_blocks_that_write_several_tiles(format):
    m, n, k = MANY_TILES
    call = Call(Layer.of_format(format, n, k), m, "relu", "residual", PLACEMENTS["in place"])
    assert_right_in_every_schedule([call], splits=(1,))


def zero_x(layer, m):
    x = layer.random_x(m)
    return X(torch.zeros_like(x.array), x.scale, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_function_over_its_whole_range(format, dtype):
    """With no product, the residual is the function's argument exactly."""
    layer, limits = Layer.of_format(format, 600, 128), torch.finfo(dtype)
    large = torch.logspace(0, 38, 297, dtype=torch.float64).clamp(max=limits.max)
    edges = torch.tensor([0, limits.smallest_normal, limits.max, torch.inf, -torch.inf, torch.nan])
    z = torch.cat([torch.linspace(-12, 12, 9 * 600), large, -large, edges]).to(dtype).view(10, 600)
    x, residual, counts = zero_x(layer, 10), z.cuda(), {}
    for function in FUNCTIONS:
        y = layer.multiply(x, out_dtype=dtype, epilogue=function, residual=residual).double()
        exact = on_gpu(apply_function(function, z.double().numpy()))
        slack = bounds.slack_after_epilogue(function, exact, 0, 1, type_name(z))
        if function in UNDEFINED_AT_MINUS_INFINITY:
            y[(residual == -torch.inf) & (y.abs() < 2**-20)] = torch.nan
        finite = exact.isfinite()
        counts[function] = outside(y[finite], exact[finite], slack[finite])
        counts[function, "NaN"] = (y.isnan() != exact.isnan()).sum()
        counts[function, "infinity"] = (y != exact)[exact.isinf()].sum()
    assert_all_zero(counts)


@pytest.mark.parametrize("m", [3, 300])
def test_nan_and_infinity_stay_in_their_own_outputs(format, m):
    layer, x, gate = Layer.of_format(format, 72, 256), random_x(m, 256), random_x(m, 72, seed=1)
    for function in FUNCTIONS:
        expected = precast.matmul(x, layer.ready, epilogue=function, gate=gate)
        bad_x, bad_gate = x.clone(), gate.clone()
        bad_x[1, 200] = bad_gate[2, 71] = expected[1] = expected[2, 71] = torch.nan
        bad_gate[0, 5] *= torch.inf
        expected[0, 5] *= torch.inf
        assert_same(precast.matmul(bad_x, layer.ready, epilogue=function, gate=bad_gate), expected)


def test_nothing_is_rounded_before_the_end(format):
    layer = Layer.of_format(format, 72, 128)
    x, bias, operand = layer.random_x(40), random_x(72), random_x(40, 72, seed=1)
    for role in ("residual", "gate"):
        wide = keywords("silu", role, operand.float())
        expected = layer.multiply(x, bias.float(), out_dtype="float32", **wide).bfloat16()
        assert_same(layer.multiply(x, bias, **keywords("silu", role, operand)), expected)


def test_more_tokens_than_one_launch_takes(format):
    layer, m = Layer.of_format(format, 24, 128), 2**18 + 70
    x, residual = torch.zeros(m, 128, dtype=torch.bfloat16, device="cuda"), random_x(m, 24)
    y = precast.matmul(x, layer.ready, epilogue="relu", residual=residual)
    assert_same(y, residual.relu())
