"""A catalog's tables of experts and their variants, as far as nothing is compiled."""

import json
import re
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest

from precast._operators.moe.gpu import MOST_SCRATCH_BYTES, chunk_tokens
from precast_build.commands.cli import main
from precast_build.core.database import update_database
from precast_build.core.errors import BuildError
from precast_build.core.record import Record, json_text
from precast_build.operators.matmul.problem import FORMATS
from precast_build.operators.moe import space
from precast_build.operators.moe.catalog import Layer
from precast_build.operators.moe.signature import signature_of
from precast_build.packing.catalog import load_catalog, render_catalog
from precast_build.packing.description import divide_problems
from precast_build.spec.experts import FUNCTION_CODES
from precast_build.spec.expression import evaluate
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support import ROOT

LAYER = "{ hidden = 256, inner = 128, experts = 4, top_k = 2 }"


@pytest.fixture
def read(tmp_path):
    def read(architectures=("sm_80",), **changes):
        keys = {"kind": '"moe"', "formats": '"int4_g128"', "layers": LAYER} | changes
        lines = ["version = 1", f"architectures = {json.dumps(architectures)}", "[[operator]]"]
        lines += [f"{key} = {value}" for key, value in keys.items() if value is not None]
        (tmp_path / "my.toml").write_text("\n".join(lines))
        return load_catalog(tmp_path / "my.toml")

    return read


def test_a_table_reads_back_and_shares_the_kernels_of_its_formats(read, tmp_path):
    catalog = read(
        formats='["int4_g128", "int4_channel"]',
        activations='["bf16", "int8"]',
        dtypes='["fp16", "bf16"]',
        layers=f"[{LAYER}, {LAYER.replace('}', ', gated = false }')}]",
        tokens="[64, 1, 64]",
    )
    assert sorted((item.format.name, item.dtype) for item in catalog.requests) == [
        ("int4_channel_int8", "bfloat16"),
        ("int4_channel_int8", "float16"),
        ("int4_g128_bfloat16", "bfloat16"),
        ("int4_g128_int8", "bfloat16"),
        ("int4_g128_int8", "float16"),
    ]
    assert {len(item.cases) for item in catalog.requests} == {4}
    (tmp_path / "again.toml").write_text(render_catalog(catalog))
    assert load_catalog(tmp_path / "again.toml") == catalog


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": None}, "layers: missing; add `layers = [{ hidden = 2048"),
        ({"layers": "[[256, 128]]"}, "layers[0]: expected a layer such as { hidden"),
        ({"layers": LAYER.replace("top_k", "topk")}, 'did you mean "top_k"'),
        ({"layers": LAYER.replace("= 4", "= 4097")}, "experts: expected an integer from 1 to 4096"),
        ({"layers": LAYER.replace("}", ", gated = 1 }")}, "gated: expected true or false"),
        ({"m": "[1]"}, 'unknown key "m"'),
        ({"tokens": "0"}, "tokens: expected an integer from 1"),
        ({"tokens": list(range(1, 10_002))}, "20,002 cases of experts"),
        ({"activations": '"int4"'}, "experts take no int4 activations"),
        ({"activations": '"fp8"'}, "none of them runs fp8_e4m3 activations"),
        ({"dtypes": '"float16"'}, "dtypes: it is for 8-bit activations"),
        ({"activations": '"int8"', "dtypes": '"int8"'}, 'unknown dtype "int8"'),
    ],
)
def test_mistakes(read, changes, message):
    with pytest.raises(BuildError, match=re.escape(message)):
        read(**changes)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_every_format_has_a_schedule_for_few_tokens_and_one_for_many(architecture):
    formats = {format.kernel_format for format in FORMATS.values() if format.activation != "int4"}
    for format in formats:
        few, many, *_ = space.schedules(format, ARCHITECTURES[architecture], "minimal")
        assert few.tokens == 8 and many.tokens >= 32, format.name


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_every_format_without_int4_activations_has_variants(read, architecture):
    (table,) = read(search='"minimal"', tokens=1).tables
    formats = tuple(format for format in FORMATS.values() if format.activation != "int4")
    for request in set(replace(table, formats=formats).requests()):
        if request.runs_on(architecture):
            assert request.search(architecture, {}).ranked(request.cases[0])


@pytest.mark.parametrize("activation", ["bfloat16", "int8", "fp8_e4m3_g128"])
def test_no_variant_needs_more_scratch_for_a_chunk_than_the_runtime_allows(read, activation):
    (request,) = read(["sm_90a"], activations=f'"{activation}"').requests
    variants = request.search(ARCHITECTURES["sm_90a"], {}).offered(request.cases[0])
    random = Random(0)
    for _ in range(40):
        sizes = {name: random.choice([1, 65, 2880, 7168]) for name in ("hidden", "inner")}
        sizes |= {"experts": random.choice([1, 4096]), "top_k": random.choice([1, 8, 100])}
        sizes |= {"weights_on_input": random.choice([0, 0, 1]), "x": random.choice([0, 2])}
        for name in ("hidden", "inner"):
            sizes[f"{name}_padding"] = random.choice([0, 0, 0, 1, 9000])
            sizes[f"{name}_ordered"] = random.choice([0, 0, 0, 1])
        settings = SimpleNamespace(**sizes, activation=request.format.activation)
        tokens = chunk_tokens(
            SimpleNamespace(settings=settings, sizes=sizes), 2**30, sizes["top_k"]
        )
        values = sizes | {"tokens": tokens, "gated": 1, "x.stride.0": 7168, "x.stride.1": 1}
        needed = max(evaluate(variant.script.scratch, values) for variant in variants)
        assert needed <= MOST_SCRATCH_BYTES, values


def test_a_cluster_measures_one_layer_of_one_format_at_a_time():
    problems = [
        {"routine": row, "kind": "moe", "case": Layer(256, inner, 4, 2).case(tokens).to_json()}
        for row in range(2)
        for inner in (64, 128)
        for tokens in (1, 16, 64)
    ]
    parts = divide_problems({"problems": [], "routine_problems": problems})
    assert [part["routine_problems"] for part in parts.values()] == [
        problems[first : first + 3] for first in range(0, 12, 3)
    ]


def test_a_report_lists_records_that_name_no_kernels_or_no_layer(tmp_path):
    attributes = json_text({"dtype": "float16", "format": "int8_channel_int8"})
    cases = Layer(256, 128, 4, 2, gated=False).case(8).to_json(), {"tokens": "<b>"}
    records = [
        Record("A", "sm_80", "13", "moe", attributes, json_text(case), 1, "gone", 12.5, "")
        for case in cases
    ]
    update_database(tmp_path / "database", records)
    assert main(["report", str(tmp_path / "database"), "-o", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    for text in ("moe int8_channel_int8 to float16", "top_k=2 gated=false", "tokens=&lt;b&gt;"):
        assert text in page
    assert "2 stale" in page


def test_the_page_for_c_has_every_name_in_its_order():
    section = (ROOT / "docs" / "c.md").read_text().partition("## Experts")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
    signature = signature_of(FORMATS["int4_g128_bfloat16"], "bfloat16")
    names = (*signature.attributes, *signature.sizes, *signature.operands, *signature.scalars)
    assert re.findall(r"`(\w+)`", first_cells) == [item.name for item in names]
    assert all(f"{code} for `{name}`" in section for name, code in FUNCTION_CODES.items())
