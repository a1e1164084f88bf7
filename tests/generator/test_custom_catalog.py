"""Users' operators in a catalog: what they declare, their mistakes, and their records."""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import pytest

from precast_build.commands.cli import main
from precast_build.core.record import Record, json_text
from precast_build.operators.case import Case
from precast_build.packing import planner
from precast_build.packing.catalog import DEFAULT_CATALOG, load_catalog, render_catalog
from precast_build.spec.checks import Draw, Tolerance, read_checks
from precast_build.spec.errors import PrecastError
from precast_build.spec.expression import evaluate
from precast_build.spec.signature import Attribute, Operand, Scalar, Size
from support import ROOT
from support.own_kernels import EXAMPLES, SCALE, SM_90A, offered, only_request, write_project
from support.planning import lineups_of

TOML, CUDA, HEADER, REFERENCE = SCALE
TABLE = SCALE[TOML][SCALE[TOML].index("[[operator]]") :]
LAUNCH = SCALE[TOML][SCALE[TOML].index("[[operator.launches]]") :]
KNOBS = "knobs = { threads = [128, 256] }"
X = 'x = { shape = ["n"] }'
# Edits that make the kernel an unscheduled function, and keep the catalog's lines.
AS_FUNCTION = [
    (TOML, 'cuda = "scale.cu"', 'function = "kernel.py:scale"'),
    (TOML, KNOBS, "#"),
    (TOML, LAUNCH, ""),
    ("kernel.py", "", "def scale(x, factor):\n    raise SystemExit\n"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def request_with(*edits, folder="."):
    return only_request(write_project(folder, *edits))


def test_the_examples_declare_their_signatures_and_checks():
    requests = {request.title: request for request in load_catalog(EXAMPLES / TOML).requests}
    rms_norm, _, rotate, greedy = requests.values()
    assert [case["rows"] for case in rms_norm.cases] == [1, 64, 4096]
    assert rms_norm.signature().attributes == (Attribute("dtype", "float16"),)
    assert rms_norm.signature().scalars == (Scalar("eps", "float32", "1e-06"),)
    assert greedy.signature().operands == (
        Operand("logits", "float16", ("rows", "vocabulary"), is_strided=True),
        Operand("bias", "float32", ("vocabulary",), is_optional=True),
        Operand("token", "int32", ("rows",), "output"),
        Operand("log_probability", "float32", ("rows",), "output"),
    )

    plain, rotated, chosen = (
        read_checks(json.dumps(r.checks())) for r in (rms_norm, rotate, greedy)
    )
    assert (plain.plain, plain.reference) == ("plain", None)
    assert rotated.reference.file == "references.py"
    assert rotated.reference.parameters == ("query", "positions", "cos_sin")
    assert rotated.draws == (Draw("positions", "0", "context"), Draw("cos_sin", -1.0, 1.0))
    assert chosen.scalars == {"temperature": 0.7, "banned": 1}
    assert chosen.tolerances == (Tolerance("token", 0), Tolerance("log_probability", 1e-4))


def test_attributes_make_an_operator_for_each_combination():
    attributes = 'attributes = { fold = [1, 2], index = ["int32", "int64"] }'
    index = 'at = { shape = "n // fold", dtype = "index", range = [0, "n"], distinct = true }'
    edits = [(TOML, KNOBS, f"{KNOBS}\n{attributes}"), (TOML, X, f"{X}\n{index}")]
    requests = load_catalog(write_project(".", *edits)).requests
    operands = [request.signature().operands[1] for request in requests]
    assert [(item.dtype, item.shape_at({"n": 8})) for item in operands] == [
        ("int32", (8,)),
        ("int64", (8,)),
        ("int32", (4,)),
        ("int64", (4,)),
    ]
    assert requests[0].signature().sizes[0][:2] == Size("n", varies=True)[:2]
    assert len({item.programs[0].name for r in requests for item in offered(r)}) == 8


def test_a_catalog_is_rendered_as_it_was_read():
    catalog = load_catalog(write_project(".", (TOML, "[[op", '[wheel]\nname = "mine"\n[[op')))
    Path("again.toml").write_text(render_catalog(catalog))
    again = load_catalog(Path("again.toml"))
    assert again.wheel == catalog.wheel
    assert again.requests[0].declared.signature == catalog.requests[0].declared.signature
    assert offered(again.requests[0]) == offered(catalog.requests[0])


def test_files_as_windows_saves_them_give_the_same_operator():
    clean = request_with()
    for name, text in SCALE.items():
        Path(name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    saved = only_request(Path(TOML))
    assert (saved.attributes, saved.checks()) == (clean.attributes, clean.checks())
    assert offered(saved) == offered(clean)
    Path(HEADER).write_text(SCALE[HEADER], encoding="utf-16")
    with pytest.raises(PrecastError, match=r"^parts/times.cuh:1: not UTF-8 text"):
        load_catalog(Path(TOML))


def toml(old, new):
    return [(TOML, old, new)]


def added(line):
    """A key on line 11."""
    return toml(KNOBS, f"{KNOBS}\n{line}")


def x_with(keys):
    return toml(X, f'x = {{ shape = ["n"], {keys} }}')


MISTAKES = [
    (toml("cuda =", "cude ="), "catalog.toml:8", 'did you mean "cuda"'),
    (toml('cuda = "scale.cu"', ""), "catalog.toml:4", "it names no kernel"),
    (added('template = "a.py:b"'), "catalog.toml:11", "`cuda` already names its kernel"),
    (toml("scale.cu", "absent.cu"), "catalog.toml:8", "there is no file absent.cu"),
    (toml('name = "scale"', 'name = "linear"'), "catalog.toml:6", 'of the kind "linear"'),
    (toml('name = "scale"', 'name = "a;b"'), "catalog.toml:6", "cannot be a name"),
    (toml('dtype = "float32"\n', "\n"), "catalog.toml:15", "x.dtype: missing"),
    (toml("y = {", "out = {"), "catalog.toml:16", "`out` has a meaning of its own"),
    (toml("factor = {", "x = {"), "catalog.toml:19", "`x` is already an operand"),
    (toml(X, 'x = "float32[n]"'), "catalog.toml:15", "expected { shape ="),
    (toml(X, 'x = { shape = ["m"] }'), "catalog.toml:15", "`m` has no whole-number value"),
    (toml(X, 'x = { shape = ["n - 1000"] }'), "catalog.toml:15", "it is [0] at n = 1000"),
    (toml(X, 'x = { shape = ["n", "n", "n"] }'), "catalog.toml:15", "the limit is 2,147,483,647"),
    (toml(X, 'x = { shape = ["2 * n"] }'), "catalog.toml:11", "a call could not tell `n`"),
    (toml(', role = "output"', ""), "catalog.toml:14", "none is written"),
    (toml('"output"', '"output", optional = true'), "catalog.toml:16", "has every output"),
    (x_with("alignment = 12"), "catalog.toml:15", "no power of two"),
    (x_with('may_be = "x"'), "catalog.toml:15", "name an output"),
    (x_with("strided = true"), "catalog.toml:15", "no launch takes its strides"),
    (x_with("tolerance = 0.1"), "catalog.toml:15", "an input is not compared"),
    (x_with("range = [1, 0]"), "catalog.toml:15", "it is empty"),
    (x_with('dtype = "int32"'), "catalog.toml:15", "which integers are valid"),
    (x_with('dtype = "int8", range = [0, "n"]'), "catalog.toml:15", "within [-128, 128]"),
    (x_with('dtype = "int32", range = [0, 9], distinct = true'), "catalog.toml:15", "too few"),
    (toml(", default = 2.0", ""), "catalog.toml:19", "add a `default`, or an `example`"),
    (toml("2.0", "nan"), "catalog.toml:19", "expected a finite number"),
    (toml("4096] }", "4096] }, { m = 1 }"), "catalog.toml:12", "the sizes of the first case: n"),
    (toml("[128, 256]", "[2048, 4096]"), "catalog.toml:21", "would need 2048 <= 1024"),
    (toml("[128, 256]", '["a b"]'), "catalog.toml:10", "cannot be a name"),
    (toml("[128, 256]", str([*range(257)])), "catalog.toml:10", "the limit is 256"),
    (toml("[1000, 4096]", str([*range(1, 10_002)])), "catalog.toml:12", "the limit is 10,000"),
    (
        [*toml("[1000, 4096]", str([*range(1, 1001)])), *toml("[128, 256]", str([*range(1, 102)]))],
        "catalog.toml:10",
        "over 100,000 pairs",
    ),
    (added("attributes = { Threads = 1 }"), "catalog.toml:10", "already makes the macro THREADS"),
    (added('requires = "n % threads == 0"'), "catalog.toml:13", "no variant meets `n % threads"),
    (added('scratch = "-n"'), "catalog.toml:11", "it is negative at n = 1000"),
    (toml(LAUNCH, ""), "catalog.toml:4", "launches: missing"),
    (toml("ceil_div(n, threads)", "n // 2000"), "catalog.toml:23", "it is [0, 1, 1] at n = 1000"),
    (toml('block = "threads"', 'block = "factor"'), "catalog.toml:24", "no whole-number value"),
    (toml('"factor"]', '"facter"]'), "catalog.toml:25", "did you mean `factor`"),
    (toml('"y", "n"', '"n"'), "catalog.toml:16", "no launch could write it"),
    (toml('"y", "n"', '"y", "n * n * n"'), "catalog.toml:25", 'write "int64(n * n * n)"'),
    (toml('"factor"]', '"scratch + 4"]'), "catalog.toml:4", "scratch: missing"),
    (toml(LAUNCH, LAUNCH + TABLE.replace("1000", "9")), "catalog.toml:28", "already defines scale"),
    (toml(LAUNCH, LAUNCH + TABLE.replace("2.0", "3.0")), "catalog.toml:28", "has other operands"),
    (toml('reference = "reference.py:scale"', ""), "catalog.toml:4", "reference: missing"),
    (toml(".py:scale", ".py"), "catalog.toml:9", 'expected "FILE.py:FUNCTION"'),
    (toml(".py:scale", ".py:other"), "catalog.toml:9", "Its functions: scale"),
    ([(REFERENCE, "x * factor", "x *")], "reference.py:2", "invalid syntax"),
    ([(REFERENCE, "factor):", "\n y):")], "reference.py:2", "scale takes `y`"),
    (
        [(REFERENCE, "    return", "    import torch\n    return")],
        "reference.py:2",
        "imports torch",
    ),
    ([(HEADER, "\n", '\n#include "/a.h"\n')], "parts/times.cuh:2", "absolute path /a.h"),
    ([*AS_FUNCTION, (TOML, "#", KNOBS)], "catalog.toml:10", "goes with `template` or `cuda`"),
    ([*AS_FUNCTION, *x_with("strided = true")], "catalog.toml:15", "only a kernel in `cuda`"),
    ([*AS_FUNCTION, ("kernel.py", "scale", "other")], "catalog.toml:8", "does not define `scale`"),
    (
        [*AS_FUNCTION, ("kernel.py", "", "import a\n"), ("a.py", "", "\n(")],
        "a.py:2",
        "never closed",
    ),
    (toml("[[op", '[wheel]\nname = "Precast"\n[[op'), "catalog.toml:5", "in the place of Precast"),
    (toml("[[op", '[wheel]\nsummary = "a\\nName: b"\n[[op'), "catalog.toml:5", "one line"),
    (toml("[[op", "[wheel]\nversion = 1.2\n[[op"), "catalog.toml:5", "is not a version"),
]


@pytest.mark.parametrize(("edits", "place", "cause"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_gets_one_message_with_its_file_and_line(edits, place, cause, capsys):
    assert main(["pack", str(write_project(".", *edits)), "-o", "dist"]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith(f"precast-build: {place}: ")
    assert cause in message


def test_an_output_never_replaces_a_kernels_file(capsys):
    write_project(".")
    for command in ("build", "candidates"):
        assert main([command, TOML, "-o", HEADER]) == 1
        assert "would replace the input parts/times.cuh" in capsys.readouterr().err


def test_reading_and_planning_run_no_file(capsys):
    trap = "open('ran', 'w')\n"
    edits = [("kernel.py", "", f"import helper\n{trap}"), ("helper.py", "", trap)]
    write_project(".", *AS_FUNCTION, *edits, (REFERENCE, "", trap))
    assert main(["emit", "--list", TOML]) == 0
    assert "scale_default" in capsys.readouterr().out
    assert not Path("ran").exists()
    assert "helper" not in sys.modules


def test_only_a_custom_table_can_name_a_file():
    for path in (DEFAULT_CATALOG, ROOT / "tests/catalogs/routines.toml"):
        assert load_catalog(path).files == ()
    text = (ROOT / "tests/catalogs/routines.toml").read_text()
    tiny = (ROOT / "tests/catalogs/tiny.toml").read_text()
    text += tiny[tiny.index("[[operator]]") :]
    for kind in ("matmul", "linear", "batch_matmul", "conv2d", "chain"):
        for key in ("function", "template", "cuda", "reference", "make_inputs"):
            line = f'kind = "{kind}"'
            Path(TOML).write_text(text.replace(line, f'{line}\n{key} = "kernel.py:f"'))
            with pytest.raises(PrecastError, match=f'unknown key "{key}"'):
                load_catalog(Path(TOML))


def test_the_words_of_c_mean_what_they_do_there():
    edits = toml('"float32"', '"double"') + toml('"float32"', '"float"') + x_with('role = "inout"')
    signature = request_with(*edits).signature()
    x, factor = signature.operands[0], signature.scalars[0]
    assert (x.dtype, x.role, factor.dtype) == ("float64", "updated", "float32")


def test_a_function_cannot_share_an_inputs_array_with_an_output():
    with pytest.raises(PrecastError, match=r'catalog.toml:15: .*may_be: .*role = "updated"'):
        request_with(*AS_FUNCTION, *x_with('may_be = "y"'))


def test_a_function_carries_the_modules_that_it_imports():
    modules = {"parts/__init__.py": "", "parts/a.py": "from . import b\n", "parts/b.py": "B = 1\n"}
    edits = [(name, "", text) for name, text in (modules | {"unused.py": "("}).items()]
    request = request_with(*AS_FUNCTION, ("kernel.py", "", "from parts.a import b\n"), *edits)
    assert dict(offered(request)[0].programs[0].definition.modules) == modules


def test_only_an_operator_without_a_reference_packs_its_plain_variant():
    for edits, has_plain in (([], False), (toml('reference = "reference.py:scale"', ""), True)):
        catalog = load_catalog(write_project(".", *AS_FUNCTION, *edits))
        for policy in (planner.for_shipping([]), planner.for_tuning(None)):
            (lineup,) = planner.plan(catalog, policy, [SM_90A])
            assert ("plain" in lineup.variants) == has_plain
            assert all(v.name != "plain" for row in lineup.candidates.values() for v in row)


def test_the_tuner_gets_every_fitting_knob_and_a_pack_serves_every_size():
    knobs = "knobs = { threads = [64, 128, 256, 2048], vector = [8, 4, 2, 1] }"
    requires = 'requires = ["n % vector == 0", "vector != 2"]'
    catalog = load_catalog(write_project(".", (TOML, KNOBS, f"{knobs}\n{requires}")))
    (tuned,) = planner.plan(catalog, planner.for_tuning(None), [SM_90A])
    assert len(tuned.candidates[Case.of({"n": 1000})]) == 3 * 3
    (shipped,) = lineups_of(catalog)
    fitting = {
        n: [name for name, v in shipped.variants.items() if not evaluate(v.unfit, {"n": n})]
        for n in (7, 12)
    }
    assert fitting == {7: ["threads64_vector1"], 12: ["threads64_vector4", "threads64_vector1"]}
    assert shipped.variants["threads64_vector4"].needs == "n % vector == 0, where vector = 4"


def record_of(request, variant="threads256"):
    setting = {"device": "GPU", "architecture": "sm_90a", "compiler": "13.0.88", "processors": 132}
    problem = {"attributes": json_text(request.attributes), "case": json_text({"n": 1000})}
    return Record(
        **setting, **problem, operator="custom", variant=variant, microseconds=1, source=""
    )


@pytest.mark.parametrize(
    ("edit", "is_shared"),
    [
        ((CUDA, "\n\n", "\n// A comment.\n\n\n"), True),
        ((TOML, "[128, 256]", "[64, 128, 256]"), True),
        ((TOML, "4096]", "8192]"), True),
        ((REFERENCE, "x * factor", "factor * x"), True),
        ((CUDA, "i < n", "n > i"), False),
        ((HEADER, "a * b", "a + b"), False),
        ((TOML, '"scale"', '"other"'), False),
        ((TOML, '"float32"', '"float64"'), False),
        ((TOML, KNOBS, f"{KNOBS}\nfast_math = true"), False),
        ((TOML, KNOBS, f"{KNOBS}\nattributes = {{ kind = 1 }}"), False),
    ],
)
def test_a_record_serves_only_the_kernel_that_was_measured(edit, is_shared):
    record = record_of(request_with(folder="first"))
    catalog = load_catalog(write_project("second", edit))
    (lineup,) = lineups_of(catalog, [record])
    assert bool(lineup.winners[Case.of({"n": 1000})]) == is_shared
    assert (record_of(catalog.requests[0]).place == record.place) == is_shared


ODD_VALUES = ["0", "-1", "1.5", "inf", "true", '""', '"rows"', '"x.y"', '"1 % 0"', "2026-01-01"]
ODD_VALUES += ["[]", "[[]]", '["a", 1]', "{}", "{ a = [] }", "[{}]", "9" * 30, '"\\u0000"']


def test_an_odd_value_anywhere_is_read_or_refused_with_a_line():
    shutil.copytree(EXAMPLES, "project")
    text, rng, refused = (EXAMPLES / TOML).read_text(), random.Random(0), 0
    values = [
        found
        for pattern in (r'"[^"]*"', r"(?<== )[\w.-]+", r"(?<== )\[[^][]*\]", r"\{[^{}]*\}")
        for found in re.finditer(pattern, text)
    ]
    for _ in range(300):
        start, end = rng.choice(values).span()
        Path("project", TOML).write_text(text[:start] + rng.choice(ODD_VALUES) + text[end:])
        try:
            lineups_of(load_catalog(Path("project", TOML)))
        except PrecastError as error:
            assert re.match(r"project/\w+\.\w+(:\d+: |: not valid TOML.* line)", str(error))
            refused += 1
    assert 200 < refused < 300
