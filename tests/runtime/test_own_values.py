"""The inputs on which users' operators are checked, and the comparison of their results."""

import numpy as np
import pytest

from precast._bench.custom.calls import Call
from precast._bench.custom.comparison import Expectation
from precast._bench.custom.values import make_inputs, why_impossible
from precast._packs.operators import PackedOperator
from precast._spec.checks import USUAL_TOLERANCES, Checks, Draw, Tolerance
from precast._spec.dtypes import OPERAND_BYTES
from precast._spec.operator_table import Operator
from precast._spec.signature import Operand, Signature, Size

INTEGERS = [name for name in OPERAND_BYTES if "int" in name]


def call_with(dtype, draw, n=200):
    signature = Signature("f", "custom", (), (Size("n"),), (), (Operand("x", dtype, ("n",)),))
    operator = PackedOperator(None, 0, Operator("sm_90a", 90, True, signature, ()))
    return Call(operator, Checks(None, "plain", None, (draw,), {}, ()), {"n": n})


def drawn(dtype, *draw):
    arrays, _ = make_inputs(call_with(dtype, Draw("x", *draw)))
    assert (arrays["x"].dtype.name, arrays["x"].shape) == (dtype, (200,))
    return arrays["x"]


def is_right(got, right, dtype, relative=0.0, absolute=0.0):
    expectation = Expectation(np.array(right), dtype, Tolerance("y", relative, absolute))
    return expectation.fault(np.array(got, dtype), poison=0xFF) is None


@pytest.mark.parametrize("dtype", USUAL_TOLERANCES)
def test_floats_stay_in_their_range_after_rounding(dtype):
    values = drawn(dtype, 0.3, 1.0).astype(float)
    assert 0.3 <= values.min() < 0.4 and 0.8 < values.max() < 1


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_reach_the_ends_of_their_type(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert set(drawn(dtype, str(most - 1), str(most + 1)).tolist()) == {most - 1, most}
    distinct = drawn(dtype, str(least), f"{least} n +", True)
    assert sorted(distinct.tolist()) == list(range(least, least + 200))
    assert len(set(drawn(dtype, str(least), str(most + 1), True).tolist())) == 200


def test_sizes_at_which_a_range_fails_are_impossible():
    assert why_impossible(call_with("int8", Draw("x", "0", "n"), n=128)) is None
    for draw, n in [(("0", "n"), 129), (("0", "n 1 -"), 1), (("0", "9", True), 10)]:
        assert "x cannot be drawn" in why_impossible(call_with("int8", Draw("x", *draw), n))


@pytest.mark.parametrize(("dtype", "relative"), USUAL_TOLERANCES.items())
def test_each_element_has_its_own_bound(dtype, relative):
    right = [1.0, -1.0, 1.0, np.nan]  # whose typical value is 1
    assert is_right([1 + relative, -1, 1, np.nan], right, dtype, relative)
    assert not is_right([1, -1 - 4 * relative, 1, np.nan], right, dtype, relative)
    assert not is_right([1, -1, np.nan, np.nan], right, dtype, relative)
    assert not is_right([1, -1, 1, 0], right, dtype, relative)


def test_infinities_and_huge_values_widen_no_bound_without_limit():
    assert is_right([np.inf, np.inf], [np.inf, 1e6], "float16")
    assert not is_right([-np.inf, 1], [np.inf, 1.0], "float32", 1e-4)
    assert not is_right([np.inf, 2], [np.inf, 1.0], "float32", 1e-4)
    assert not is_right([2e200], [1e200], "float64", 1e-10)


def test_integers_are_exact_unless_the_catalog_allows_more():
    assert not is_right([2**60 + 1], [2**60], "int64")
    assert not is_right([1], [257], "uint8")
    assert is_right([3], [4], "int8", absolute=1)
    assert is_right(True, True, "bool") and not is_right(False, True, "bool")
