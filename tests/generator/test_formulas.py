"""A formula's table becomes a kernel's source, so every word of it is checked."""

import pytest

from precast_build.core.errors import BuildError
from precast_build.operators.formula import cuda
from precast_build.operators.formula.formula import divides
from precast_build.operators.formula.reading import read_formula

LOAD = [["index", "0", "i0", "768", "i1", "1"], ["load", "0", "v0"]]
TABLE = {
    "kind": "formula",
    "name": "centred",
    "dtype": "float16",
    "sizes": ["s0"],
    "inputs": [["float16", "s0 768 *"]],
    "axes": ["s0", "768"],
    "windows": ["3"],
    "steps": [*LOAD, ["max", "i1", "v1"], ["sub", "v1", "v2"]],
}


@pytest.mark.parametrize(
    ("key", "value", "place"),
    [
        ("sizes", ["s0); exit(1"], "sizes[0]"),
        ("axes", ["s0", "width"], "axes[1]"),
        ("axes", ["s0", "768 +"], "axes[1]"),
        ("axes", "s0", "axes"),
        ("inputs", [["float64", "8"]], "inputs[0]"),
        ("inputs", [["int8", "8"]] * 32, "inputs"),
        ("steps", [["number", "float", "1; exit(1)"]], "steps[0]"),
        ("steps", [["index", "0", "i2", "1"]], "steps[0]"),
        ("steps", [LOAD[0], ["load", "1", "v0"]], "steps[1]"),
        ("steps", [*LOAD, ["system", "v1"]], "steps[2]"),
        ("steps", [*LOAD, ["add", "v1", "v0"]], "steps[2]"),
        ("steps", [*LOAD, ["add", "v1", "v2"]], "steps[2]"),
        ("steps", [*LOAD, ["sum", "i0", "v1"]], "steps[2]"),
        ("steps", [*LOAD, 7], "steps[2]"),
        ("steps", [["index", "0", "k0", "1"], ["load", "0", "v0"]], "steps"),
        ("steps", LOAD[:1], "steps"),
        ("name", "a b", "name"),
    ],
)
def test_a_wrong_word_is_refused_with_its_place(key, value, place):
    with pytest.raises(BuildError) as caught:
        read_formula(TABLE | {key: value}, "operator")
    assert str(caught.value).startswith(f"operator.{place}: ")


def test_a_warp_holds_a_short_row_and_loads_it_once():
    formula = read_formula(TABLE, "operator")
    assert cuda.shares_of(formula) == cuda.Shares(run=8, team=32, runs=3)
    assert cuda.emit("centred", formula).source.count("formula::load<8>") == 3


@pytest.mark.parametrize(
    ("postfix", "multiple"),
    [("s0 24 *", 8), ("s0 24 * 4 +", 4), ("s0 8 * 2 /", 1), ("s0 2 * s1 * 16 max", 2), ("s0", 1)],
)
def test_only_sure_multiples_allow_wide_loads(postfix, multiple):
    assert divides(multiple, postfix) and not divides(2 * multiple, postfix)
