from dataclasses import replace

import numpy as np
import pytest

from precast import prepare, quantize
from precast._spec.weight_types import WEIGHT_TYPES
from precast_build.core.database import DEFAULT_DATABASE, read_database
from precast_build.core.errors import BuildError
from precast_build.operators.matmul.catalog import MatmulTable
from precast_build.operators.matmul.problem import FORMATS, Format
from precast_build.packing.catalog import (
    DEFAULT_CATALOG,
    Catalog,
    load_catalog,
    render_catalog,
)
from precast_build.packing.planner import units_of
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support.planning import formats_of, lineups_of

CLEAN = """\
version = 1
architectures = ["sm_80", "sm_90a"]

[[operator]]
kind = "matmul"
formats = ["int4_g128"]
activations = ["float16", "bfloat16"]
shapes = [ # [N, K]
    [960, 576],
]
m = [1, 16]
search = "basic"
"""
OPERATOR = CLEAN[CLEAN.index("[[operator]]") :]
SHAPES = "[ # [N, K]\n    [960, 576],\n]"
FLOAT16, BFLOAT16 = Format("int4", 128, "float16"), Format("int4", 128, "bfloat16")
EXPECTED = Catalog(
    (ARCHITECTURES["sm_80"], ARCHITECTURES["sm_90a"]),
    (MatmulTable((FLOAT16, BFLOAT16), ((960, 576),), (1, 16), "basic"),),
)


@pytest.fixture
def load(tmp_path):
    def load_text(text, encoding="utf-8"):
        path = tmp_path / "catalog.toml"
        path.write_bytes(text.encode(encoding))
        return load_catalog(path)

    return load_text


def test_reads_and_renders_a_clean_file(load):
    assert load(CLEAN) == EXPECTED
    assert render_catalog(EXPECTED) == CLEAN


def test_problems_are_every_format_shape_and_m():
    assert [(item.format, list(map(dict, item.cases))) for item in EXPECTED.requests] == [
        (format, [{"n": 960, "k": 576, "m": m} for m in (1, 16)]) for format in (FLOAT16, BFLOAT16)
    ]


def test_optional_keys_have_defaults(load):
    catalog = load(
        'version = 1\narchitectures = "sm90"\n'
        '[[operator]]\nkind = "matmul"\nformats = "w4a16_zp"\nshapes = [1, 2147483392]'
    )
    formats = (Format("uint4", 128, "float16"), Format("uint4", 128, "bfloat16"))
    m = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
    assert catalog == Catalog(
        (ARCHITECTURES["sm_90"],), (MatmulTable(formats, ((1, 2147483392),), m, "full"),)
    )


@pytest.mark.parametrize(
    ("clean", "written"),
    [
        ("version", "\ufeffversion"),
        ("\n", "\r\n"),
        pytest.param(CLEAN, CLEAN.upper(), id="upper case"),
        ('"sm_80", "sm_90a"', '"sm80", " SM_90A ", "sm_80"'),
        ('["int4_g128"]', '"W4A16"'),
        ('["int4_g128"]', '["int4_g128", "w4a16"]'),
        ('"float16", "bfloat16"', '"fp16", "half", "bf16"'),
        (SHAPES, "[960, 576]"),
        (SHAPES, "[[960, 576], [960, 576]]"),
        ("[1, 16]", "[16, 1, 16]"),
        ("[[operator]]", "[operator]"),
        pytest.param(OPERATOR, OPERATOR * 2, id="repeated operator"),
    ],
)
def test_other_spellings_read_the_same(load, clean, written):
    assert clean in CLEAN
    assert load(CLEAN.replace(clean, written)) == EXPECTED


SIZE = "expected an integer from 1 to 2147483392, not"


@pytest.mark.parametrize(
    ("clean", "written", "message"),
    [
        ("version = 1", "", "version: missing; add `version = 1`"),
        ("version = 1", "version = 2\nnew = 1", "version: 2 is newer than this precast-build"),
        ("version = 1", "version = true", "version: true is not valid; write `version = 1`"),
        ("version", "verison", 'verison: unknown key "verison"; did you mean "version"?'),
        ("version = 1", "version = ", "not valid TOML: Invalid value (at line 1, column 11)"),
        (
            '"sm_90a"',
            '"sm_121"',
            'architectures[1]: unknown architecture "sm_121"; did you mean "sm_120"?',
        ),
        ('"sm_90a"', "120", 'architectures[1]: unknown architecture 120; did you mean "sm_120"?'),
        (OPERATOR, "", "operator: missing; add an [[operator]] table"),
        (OPERATOR, "operator = [1]", "operator[0]: expected an [[operator]] table, not 1"),
        ('kind = "matmul"', "", 'operator[0].kind: missing; add `kind = "matmul"`'),
        ('"matmul"', '"matml"', 'operator[0].kind: unknown kind "matml"; did you mean "matmul"?'),
        ("shapes", "shape", 'operator[0].shape: unknown key "shape"; did you mean "shapes"?'),
        (
            OPERATOR,
            OPERATOR * 2 + OPERATOR.replace('"int4_g128"', '"w4a16", "uint4_chanel"'),
            'operator[2].formats[1]: unknown format "uint4_chanel"; did you mean "uint4_channel"?',
        ),
        (
            '"bfloat16"',
            '"bf61"',
            'operator[0].activations[1]: unknown activation "bf61"; did you mean "bfloat16"?',
        ),
        ('"basic"', '"ful"', 'operator[0].search: unknown search "ful"; did you mean "full"?'),
        ('["int4_g128"]', "[]", "operator[0].formats: the list is empty"),
        (SHAPES, "[]", "operator[0].shapes: the list is empty"),
        (SHAPES, "[1, 2, 3]", "operator[0].shapes: expected [N, K]"),
        ("[960, 576]", '"960x576"', "operator[0].shapes[0]: expected [N, K]"),
        ("576", "0", f"operator[0].shapes[0][1]: {SIZE} 0; did you mean 1?"),
        (
            "960",
            "2147483393",
            f"operator[0].shapes[0][0]: {SIZE} 2147483393; did you mean 2147483392?",
        ),
        ("[1, 16]", "[1, true]", f"operator[0].m[1]: {SIZE} true"),
        ("[1, 16]", '"16"', f'operator[0].m: {SIZE} "16"; did you mean 16?'),
        ("[1, 16]", "[16.0]", f"operator[0].m[0]: {SIZE} 16.0; did you mean 16?"),
        ("[1, 16]", "inf", f"operator[0].m: {SIZE} Infinity"),
        ("[1, 16]", "1\nM = 2", "operator[0].M: conflicts with an earlier `m`"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(load, tmp_path, clean, written, message):
    with pytest.raises(BuildError) as raised:
        load(CLEAN.replace(clean, written))
    place, _, text = str(raised.value).partition(": ")
    assert place.partition(":")[0] == str(tmp_path / "catalog.toml")
    assert text.startswith(message)


def test_unreadable_files(load, tmp_path):
    with pytest.raises(BuildError, match=r"absent\.toml: cannot read the catalog: No such file"):
        load_catalog(tmp_path / "absent.toml")
    with pytest.raises(BuildError, match="cannot read the catalog: Is a directory"):
        load_catalog(tmp_path)
    with pytest.raises(BuildError, match="save it as UTF-8"):
        load(CLEAN, "utf-16")


def test_rendering_never_adds_formats():
    operator = replace(EXPECTED.tables[0], formats=(FLOAT16, Format("uint4", 32, "bfloat16")))
    with pytest.raises(ValueError, match="every weight format with every activation"):
        render_catalog(replace(EXPECTED, tables=(operator,)))


def test_all_formats_are_written_back_as_that(load):
    text = CLEAN.replace('["int4_g128"]', '"all"').replace('"bfloat16"', '"int4"')
    assert render_catalog(load(text)) == text


@pytest.mark.parametrize("dtype", sorted(WEIGHT_TYPES.keys() - {"table4"}))  # which needs a table
def test_the_default_catalog_serves_every_types_default_call(dtype):
    weight = quantize(np.ones((4, 256)), dtype)
    activation = prepare(weight, "cpu").activation
    name = "dense" if WEIGHT_TYPES[dtype].is_dense else dtype
    wanted = Format(name, weight.group_size or 0, activation)
    assert wanted in formats_of(load_catalog(DEFAULT_CATALOG))


@pytest.fixture(scope="module")
def default_lineups():
    return lineups_of(load_catalog(DEFAULT_CATALOG), read_database(DEFAULT_DATABASE))


def test_the_default_build_stays_under_a_thousand_cubins(default_lineups):
    cubins = set(units_of(default_lineups))
    assert 0 < len(cubins) < 1000, "cut schedules, never a format or an architecture"


@pytest.mark.parametrize("format", ["int4_g128_bfloat16", "int4_g128_float16"])
def test_every_winner_for_llamas_gate_and_up_has_a_gated_twin(default_lineups, format):
    """A twin runs only in the place of its schedule, so a new winner needs a new twin."""
    hoppers = [item for item in default_lineups if item.architecture.name == "sm_90a"]
    own = {
        item.request.operator: item
        for item in hoppers
        if getattr(item.request, "format", None) == FORMATS[format]
    }
    winning = {
        winner.variant.schedule.name
        for case, winners in own["matmul"].winners.items()
        if (dict(case)["n"], dict(case)["k"]) == (28672, 4096)
        for winner in winners
    }
    assert winning == set(own["gated_matmul"].variants)


def test_default_catalog(load):
    catalog = load_catalog(DEFAULT_CATALOG)
    common, *rare = catalog.tables[:5]
    names = [architecture.name for architecture in catalog.architectures]
    assert names == ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
    assert {format for table in (common, *rare) for format in table.formats} == {
        format
        for format in FORMATS.values()
        if format.weight in ("int4", "uint4")
        and format.has_wide_activations
        and format.group_size != 16
    }
    assert {format.group_size for table in rare for format in table.formats} == {32, 64}
    assert (common.search, common.case_count) == ("full", 8 * 16 * 10)
    assert [table.search for table in rare] == ["basic"] * 3 + ["minimal"]
    for table in rare[:3]:
        assert (table.m, table.shapes) == ((1, 16, 64, 256, 4096), common.shapes)
    assert load(render_catalog(catalog)) == catalog


@pytest.mark.parametrize("spelling", ['"ALL"', '" All "', '["ALL"]', '["all", "All"]'])
def test_all_formats_in_any_spelling(tmp_path, spelling):
    catalogs = []
    for written in ('"all"', spelling):
        (tmp_path / "catalog.toml").write_text(CLEAN.replace('["int4_g128"]', written))
        catalogs.append(load_catalog(tmp_path / "catalog.toml"))
    assert catalogs[0] == catalogs[1]
