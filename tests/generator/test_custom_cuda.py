"""Users' CUDA files: their launches, their headers, and what the compiler says about them."""

import pickle
import re
import shutil
from pathlib import Path

import pytest

from precast_build.commands.cli import main
from precast_build.core import compiler
from precast_build.core.errors import SlowCodeError
from precast_build.operators.custom.tvm import DefinitionError
from precast_build.packing.catalog import load_catalog
from precast_build.spec.expression import evaluate
from support import ROOT
from support.own_kernels import (
    EXAMPLES,
    SCALE,
    SM_90A,
    compile_first,
    offered,
    only_request,
    write_project,
)

TOML, CUDA, HEADER, _ = SCALE
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tmp_path / "cache"))


def first_program(catalog):
    return offered(only_request(catalog))[0].programs[0]


def test_the_example_compiles_to_its_launches():
    request = load_catalog(EXAMPLES / TOML).requests[-1]
    (program,) = offered(request)[0].programs
    module = program.emit()
    assert program.compile(module, SM_90A).startswith(b"\x7fELF")
    first, second = module.launches
    assert (first.grid, first.block) == (["rows", "8", "1"], ["256", "1", "1"])
    assert [(item.type, item.value) for item in first.arguments] == [
        ("int64", "logits"),
        ("int64", "logits.stride.0"),
        ("int64", "logits.stride.1"),
        ("int64", "bias"),
        ("int32", "vocabulary"),
        ("float32", "temperature"),
        ("int32", "banned"),
        ("int64", "scratch"),
    ]
    assert (second.symbol, evaluate(module.scratch, {"rows": 3})) == ("join_parts", 3 * 8 * 16)


def test_an_offset_into_scratch_is_one_sum():
    edits = [(TOML, '"factor"]', '"scratch + 4 * n + threads"]'), (TOML, "dyn", "scratch = 8\ndyn")]
    (launch,) = first_program(write_project(".", *edits)).emit().launches
    assert launch.arguments[-1].value == "scratch 4 n * 128 + +"


def test_a_launch_beyond_cudas_limits_makes_a_variant_unfit():
    launch = 'grid = [1, "n"]\nshared_bytes = "threads * 1024"'
    (variant,) = offered(
        only_request(write_project(".", (TOML, 'grid = "ceil_div(n, threads)"', launch)))
    )
    assert (variant.name, variant.needs) == ("threads128", "n <= 65535")
    assert [bool(evaluate(variant.unfit, {"n": n})) for n in (65535, 65536)] == [False, True]


@pytest.mark.parametrize(
    "command",
    [["pack", TOML, "-o", "out"], ["candidates", TOML, "-o", "a"], ["emit", "--list", TOML]],
)
def test_a_case_that_no_launch_fits_is_named_with_its_line(command, capsys):
    write_project(".", (TOML, 'grid = "ceil_div(n, threads)"', 'grid = 1\nshared_bytes = "n * 64"'))
    assert main(command) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("precast-build: catalog.toml:12: operator[0].cases[0]")
    assert "n = 4096 fits sm_90a" in message


def test_a_program_needs_no_file_and_gives_the_same_bytes_anywhere():
    """Its headers lie above, beside and beneath it, in a folder that a shell would misread."""
    edits = [
        (TOML, "scale.cu", "a $(b) 'c'/scale.cu"),
        ("a $(b) 'c'/scale.cu", "", '#include "own.h"\n#include "../scale.cu"\n'),
        ("a $(b) 'c'/own.h", "", '#include "cuda_fp16.h"\n#include <cassert>\n'),
        (CUDA, "  if (", "  assert(n > 0);\n  if ("),
    ]
    programs = [first_program(write_project(name, *edits)) for name in ("one", Path.cwd() / "two")]
    shutil.rmtree("one")
    shutil.rmtree("two")
    first, second = (pickle.loads(pickle.dumps(item)) for item in programs)
    assert first.emit() == second.emit()
    assert first.compile(first.emit(), SM_90A) == second.compile(second.emit(), SM_90A)


def test_a_header_is_in_the_keys_of_the_source_and_the_image():
    edits = ([], [(HEADER, "a * b", "a + b")])
    modules = [compiler.emit(first_program(write_project(".", *edit))) for edit in edits]
    assert len({compiler.image_path(module, SM_90A) for module in modules}) == 2


def mistake(file, old, new, message, marks=()):
    return pytest.param((file, old, new), message, id=new or old, marks=marks)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        mistake(HEADER, "a * b", "a * c", r'parts/times.cuh:2: identifier "c" is undefined'),
        mistake(CUDA, "parts/times", "absent", r"scale.cu:1: absent.cuh: No such file"),
        mistake(CUDA, 'extern "C" ', "", r'scale.cu:3: .* define it as `extern "C" __global__`'),
        mistake(
            CUDA, "int n, float factor", "float factor, int n", "scale.cu:3: parameter 3 .* `n`"
        ),
        mistake(CUDA, "const DTYPE*", "const int*", "scale.cu:3: .* a pointer to float,"),
        mistake(CUDA, "factor) {", "factor, int more) {", "scale.cu:3: .* with 4 parameters", slow),
        mistake(CUDA, "int n", "size_t n", r'scale.cu:3: .* pass "int64\(n\)"', slow),
        mistake(CUDA, "float factor", "double factor", "scale.cu:3: .* must be float", slow),
        mistake(CUDA, "__global__", "__device__", "scale.cu:3: .* no kernel called scale", slow),
        mistake(CUDA, "void scale", "void other", "scale.cu: the catalog launches scale", slow),
        mistake(CUDA, "factor);\n}", "factor);\n", 'scale.cu:3: expected a "}" to match', slow),
        mistake(CUDA, "  if", '  asm("no.such;");\n  if', "scale.cu: nvcc refused it", slow),
        mistake(
            CUDA, "\n\n", "\nstd::make_signed_t<float> z;\n", "scale.cu:2: in type_traits", slow
        ),
    ],
)
def test_a_mistake_in_the_source_names_its_file_and_line(edit, message):
    with pytest.raises(DefinitionError, match=f"^project/{message}"):
        compile_first(write_project("project", edit))


def test_a_mistake_ends_a_build_with_one_message(capfd):
    write_project(".", (CUDA, "x[i]", "z[i]"))
    assert main(["candidates", TOML, "-o", "a.pack", "--jobs", "1"]) == 1
    errors = capfd.readouterr().err
    assert errors.count('scale.cu:5: identifier "z" is undefined') == 1
    assert errors.endswith('(for sm_90a, with dtype = "float32", threads = 128)\n')
    assert "left out" not in errors


@slow
def test_a_vector_needs_an_alignment():
    vectors = [(CUDA, "const DTYPE* x", "const float4* x"), (CUDA, "x[i]", "x[i].x")]
    with pytest.raises(DefinitionError, match="aligned to only 4 bytes"):
        compile_first(write_project(".", *vectors))
    for edit in (('["n"] }', '["n"], alignment = 16 }'), ("dyn", 'requires = "x % 16 == 0"\ndyn')):
        assert compile_first(write_project(".", *vectors, (TOML, *edit)))


@slow
def test_spilling_is_refused_unless_the_catalog_allows_it():
    body = """float kept[96];
  _Pragma("unroll") for (int j = 0; j < 96; ++j) kept[j] = x[j * n];
  __syncthreads();
  _Pragma("unroll") for (int j = 0; j < 96; ++j) y[j * n] += kept[j];
  if"""
    edits = [(CUDA, "if", body), (CUDA, "void", "void __launch_bounds__(1024, 2)")]
    with pytest.raises(SlowCodeError, match="allow_spills = true"):
        compile_first(write_project(".", *edits))
    assert compile_first(write_project(".", *edits, (TOML, "dyn", "allow_spills = true\ndyn")))


@slow
def test_cutlass_can_be_included_and_is_then_the_variants_source():
    catalog = write_project(".", (HEADER, "\n", '\n#include "cutlass/numeric_types.h"\n'))
    assert compile_first(catalog)
    assert offered(only_request(catalog))[0].source == "cutlass"


def test_emit_shows_the_launch_and_the_source(capsys):
    write_project(".")
    assert main(["emit", "threads256", "--catalog", TOML]) == 0
    shown = capsys.readouterr().out
    assert "// grid: [((n + 255) / 256), 1, 1]\n" in shown
    assert "#define DTYPE float\n#define THREADS 256\n" in shown
    assert SCALE[CUDA] in shown


@slow
def test_the_manuals_example_compiles_for_each_dtype():
    page = (ROOT / "docs/kernels.md").read_text().partition("### A CUDA file")[2]
    table, source = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    files = SCALE | {TOML: f'version = 1\narchitectures = "sm_90a"\n{table}', CUDA: source}
    for request in load_catalog(write_project(".", files=files)).requests:
        (program,) = offered(request)[0].programs
        assert program.compile(program.emit(), SM_90A)
