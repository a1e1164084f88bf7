"""Routines in a catalog."""

import re

import pytest

from precast_build.core.errors import BuildError
from precast_build.operators.products.problem import ProductIdentity
from precast_build.operators.routines.problem import Options
from precast_build.packing.catalog import load_catalog, render_catalog

IMAGE = "batch = 2, height = 9, width = 7, channels = 8, filters = 16"
CLEAN = f"""\
version = 1
architectures = ["sm_90a"]

[[operator]]
kind = "conv2d"
dtype = "float32"
split_k = [1, 16]
float32 = "3xtf32"
fast_math = true
alignments = "all"
search = "first"
sources = ["cutlass", "dlight"]
cases = [
    {{ {IMAGE}, kernel = [3, 3], padding = [0, 1], epilogue = "relu" }},
]

[[operator]]
kind = "batch_matmul"
dtype = "bfloat16"
transposed = false
cases = [
    {{ batch = 4, m = 1, n = 2, k = 3, operand = "gate" }},
]

[[operator]]
kind = "chain"
dtype = "float16"
inputs = ["float16[a,b]"]
steps = ["softmax v0"]
dynamic = ["b"]
cases = [
    {{ a = 5, b = 6 }},
]
"""
CHAIN = CLEAN[CLEAN.rindex("[[operator]]") :]


@pytest.fixture
def load(tmp_path):
    def load_text(text):
        (tmp_path / "catalog.toml").write_text(text)
        return load_catalog(tmp_path / "catalog.toml")

    return load_text


def test_reads_and_renders_every_key(load):
    conv, batch, chain = (catalog := load(CLEAN)).requests
    assert render_catalog(catalog) == CLEAN
    assert conv.options == Options((1, 16), "3xtf32", True, "all", "first", ("cutlass", "dlight"))
    assert (batch.identity, batch.options) == (
        ProductIdentity("batch_matmul", "bfloat16"),
        Options(),
    )
    assert (chain.identity.steps, chain.options.dynamic) == (("softmax v0",), ("b",))
    expected = {"stride": [1, 1], "dilation": [1, 1], "padding": [0, 1], "operand": "none"}
    assert conv.cases[0].to_json().items() >= expected.items()


@pytest.mark.parametrize(
    ("clean", "written"),
    [
        ("[3, 3]", "3"),
        ("[1, 16]", "[16, 1, 16]"),
        ('"cutlass", "dlight"', '"dlight", "CUTLASS"'),
        ('dtype = "float32"', 'DType = "fp32"'),
        ("k = 3,", 'K = 3, epilogue = "none",'),
        pytest.param(CHAIN, CHAIN * 2, id="repeated operator"),
    ],
)
def test_other_spellings_read_the_same(load, clean, written):
    assert clean in CLEAN
    assert load(CLEAN.replace(clean, written)) == load(CLEAN)


def test_tables_of_one_routine_pool_their_cases(load):
    *_, chain = load(CLEAN + CHAIN.replace("a = 5", "a = 7")).requests
    assert [case["a"] for case in chain.cases] == [5, 7]
    with pytest.raises(BuildError, match=r"softmax v0.* differ in fast_math; give them the same"):
        load(CLEAN + CHAIN.replace('["b"]', '["b"]\nfast_math = true'))


@pytest.mark.parametrize(("written", "pooled"), [("[]", ("b",)), ('["a"]', ("a", "b"))])
def test_tables_of_one_chain_pool_their_dynamic_sizes(load, written, pooled):
    *_, chain = load(CLEAN + CHAIN.replace('["b"]', written)).requests
    assert chain.options.dynamic == pooled


@pytest.mark.parametrize(
    ("clean", "written", "message"),
    [
        ('"conv2d"', '"conv"', '[0].kind: unknown kind "conv"; did you mean "conv2d"?'),
        ('dtype = "float32"', "", '[0].dtype: missing; add `dtype = "float16"`'),
        ("[1, 16]", "[1, 65]", "[0].split_k[1]: expected an integer from 1 to 64, not 65"),
        (
            '"3xtf32"',
            '"3tf32"',
            '[0].float32: unknown float32 arithmetic "3tf32"; did you mean "3x',
        ),
        ("true", "1", "[0].fast_math: expected true or false, not 1"),
        ('"first"', '"basic"', '[0].search: unknown search "basic"'),
        ('"dlight"', '"triton"', '[0].sources[1]: unknown source "triton"'),
        ("fast_math", "dynamic", '[0].dynamic: unknown key "dynamic"'),
        ("filters", "filter", '[0].cases[0].filter: unknown key "filter"; did you mean "filters"?'),
        ("kernel = [3, 3],", "", "[0].cases[0].kernel: missing; add `kernel = [3, 3]`"),
        ("[3, 3]", "[3, 3, 3]", "[0].cases[0].kernel: expected [height, width], not [3, 3, 3]"),
        ("[3, 3]", "[3, 10]", "[0].cases[0]: the dilated kernel is larger than the padded image"),
        ("[0, 1]", "[0, -1]", "[0].cases[0].padding[1]: expected an integer from 0 to"),
        ('"relu"', '"swish"', '[0].cases[0].epilogue: unknown epilogue "swish"'),
        ("batch = 2", "batch = 3000000", "[0].cases[0]: an operand has 2352000000 elements"),
        ("transposed = false", "", "[1].transposed: missing; add `transposed = false`"),
        ("m = 1", "m = 0", "[1].cases[0].m: expected an integer from 1 to"),
        ("softmax v0", "softmax v1", "[2].steps[0]: 'softmax v1'"),
        ('["b"]', '["c"]', '[2].dynamic[0]: unknown size "c"'),
        ("{ a = 5, b = 6 }", "[5, 6]", "[2].cases[0]: expected { a = SIZE, b = SIZE }, not [5, 6]"),
        ("{ a = 5, b = 6 },", "", "[2].cases: the list is empty"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_names_the_key_and_the_fix(load, clean, written, message):
    assert clean in CLEAN
    with pytest.raises(BuildError) as raised:
        load(CLEAN.replace(clean, written))
    assert re.search(rf"catalog.toml:\d+: operator{re.escape(message)}", str(raised.value))


def test_a_name_is_read_rendered_and_pooled(load):
    named = CHAIN.replace('kind = "chain"', 'kind = "chain"\nname = "Softmax"')
    assert render_catalog(load(CLEAN.replace(CHAIN, named))) == CLEAN.replace(CHAIN, named)
    assert [request.name for request in load(CLEAN + named).requests] == [None, None, "Softmax"]
    with pytest.raises(BuildError, match="have the names Softmax and other; give them the same"):
        load(CLEAN + named + named.replace("Softmax", "other"))
    with pytest.raises(BuildError, match=r'operator\[3\].name: "a b" cannot be a name'):
        load(CLEAN + named.replace("Softmax", "a b"))
