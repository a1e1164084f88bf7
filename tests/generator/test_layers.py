"""The builder's folders import only downwards, and the cache's keys follow those imports."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from precast_build.core import folders
from precast_build.core.folders import PACKAGE
from precast_build.packing.operator_table import OPERATORS
from support import own_kernels

LAYERS = ("spec", "core", "targets", "operators", "packing", "commands")  # from the bottom
SHARED_BY_OPERATORS = {"operators", "operators/matmul", "operators/routines", "operators/fixed"}
FOLDERS = sorted(
    {
        folders.folder_of(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        for path in PACKAGE.glob("*/**/*.py")
    }
    - {"starter"}  # which is copied, and never imported
)

# Emits one program of each class, and prints the files that were imported or read for it.
WATCHING = """
import json, sys
opened = set()
sys.addaudithook(lambda event, arguments: event == "open" and opened.add(str(arguments[0])))
from importlib import import_module
from precast_build.targets.cuda.architectures import ARCHITECTURES

module, table = sys.argv[1], json.loads(sys.argv[2])
operator = import_module(module).OPERATORS[0]
request = operator.read_table(table, "operator").requests()[-1]
case = next(iter(request.cases), None)
target = ARCHITECTURES["sm_90a"]
if not request.runs_on(target):
    target = import_module("precast_build.targets.cpu.architectures").INSTRUCTION_SETS["neon"]
search = request.search_on(target, {})
programs = [item for variant in search.offered(case) for item in variant.programs]
by_class = {type(item): item for item in [*search.helpers(True), *reversed(programs)]}
for program in by_class.values():
    program.emit()
files = {getattr(item, "__file__", None) or "" for item in list(sys.modules.values())} | opened
print(json.dumps([[item.__module__ for item in by_class], sorted(files)]))
"""
TABLES = {
    "matmul": {
        "kind": "matmul",
        "formats": "int4_g128",
        "activations": "bf16",
        "shapes": [64, 256],
    },
    "moe": {
        "formats": "fp8_e4m3_block",
        "activations": "fp8_e4m3_g128",
        "layers": {"hidden": 256, "inner": 128, "experts": 4, "top_k": 2},
        "search": "minimal",
    },
    "attention": {"dtypes": "float16", "head_sizes": 64, "caches": "fp8_e4m3"},
    "gated": {},
    "decoder": {},
    "cpu": {},
    "products": {"dtype": "float32", "cases": {"m": 8, "n": 64, "k": 512}},
    "chain": {"dtype": "fp16", "inputs": ["float16[a]"], "steps": ["neg v0"], "cases": {"a": 8}},
    "dense": {"dtypes": "float16"},
    "formula": {
        **{"name": "copy", "dtype": "int8", "sizes": [], "inputs": [["int8", "8"]], "axes": ["8"]},
        **{"windows": [], "steps": [["index", "0", "i0", "1"], ["load", "0", "v0"]]},
    },
    "custom": own_kernels.EXAMPLE_TABLES["greedy_token"],
}


def may_import(folder, other):
    layer, other_layer = (LAYERS.index(name.partition("/")[0]) for name in (folder, other))
    if layer != other_layer:
        return other_layer < layer
    if folder in ("operators", "operators/fixed"):
        return other == "operators"
    if folder == "operators/matmul":
        return other in ("operators", "operators/fixed")
    return other in SHARED_BY_OPERATORS and folder.startswith("operators/")


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_downwards(folder):
    assert [name for name in folders.imported_folders(folder) if not may_import(folder, name)] == []


def test_no_import_hides_from_the_scan():
    """Only spec/ has relative imports, and they stay inside it."""
    for path in PACKAGE.glob("*/**/*.py"):
        parts = path.relative_to(PACKAGE).parts
        most_levels = len(parts) - 1 if parts[0] == "spec" else 0
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= most_levels, path
        if parts[0] != "commands":
            assert "import_module" not in path.read_text(), path


def test_only_an_operators_folder_compares_its_name():
    paths = [*PACKAGE.glob("operators/*.py"), *PACKAGE.glob("operators/routines/*.py")]
    for layer in ("core", "targets", "packing", "commands"):
        paths += PACKAGE.glob(f"{layer}/**/*.py")
    for path in paths:
        nodes = ast.walk(ast.parse(path.read_text()))
        for comparison in (node for node in nodes if isinstance(node, ast.Compare)):
            constants = [item for item in ast.walk(comparison) if isinstance(item, ast.Constant)]
            assert not OPERATORS.keys() & {item.value for item in constants}, path


def test_every_operators_folder_is_watched_below():
    assert {path.parent.name for path in PACKAGE.glob("operators/*/operator.py")} == set(TABLES)


@pytest.mark.parametrize(
    "name",
    [name if name == "matmul" else pytest.param(name, marks=pytest.mark.slow) for name in TABLES],
)
def test_a_key_covers_every_file_that_emitting_reads(name):
    arguments = [f"precast_build.operators.{name}.operator", json.dumps(TABLES[name])]
    environment = os.environ | {"PYTHONPATH": str(PACKAGE.parent)}
    output = subprocess.check_output(
        [sys.executable, "-c", WATCHING, *arguments], env=environment, cwd=own_kernels.EXAMPLES
    )
    modules, files = json.loads(output)
    used = {
        path
        for path in map(Path, files)
        if PACKAGE in path.parents and "__pycache__" not in path.parts
    }
    used -= {PACKAGE / "__init__.py", PACKAGE / "targets/__init__.py"}  # which hold no code
    assert any(path.suffix == ".cuh" or path.name == "ir.py" for path in used)
    for module in modules:
        assert used - set(folders.files_behind(module)) == set(), module


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("operators/chain/new.py", {"chain"}),
        ("operators/products/cutlass/add.cuh", {"products"}),
        ("operators/routines/stages.py", {"products", "chain"}),
        (
            "operators/matmul/templates/decoder.py",
            {"matmul", "moe", "decoder", "gated", "products"},
        ),
        ("targets/cpu/floats.py", {"cpu", "custom", "dense", "formula"}),
        ("targets/cuda/functions.cuh", set(TABLES)),
        ("spec/expression.py", set(TABLES)),
        ("packing/planner.py", set()),
    ],
)
def test_an_edit_changes_the_keys_of_the_operators_behind_it(
    tmp_path, monkeypatch, edited, changed
):
    def digests():
        compute = folders.code_digest.__wrapped__
        return {name: compute(f"precast_build.operators.{name}.operator") for name in TABLES}

    before = digests()
    ignored = shutil.ignore_patterns("tuning", "__pycache__")
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=ignored)
    with (copy / edited).open("a") as file:
        file.write("\n")
    monkeypatch.setattr(folders, "PACKAGE", copy)
    assert {name for name, digest in digests().items() if digest != before[name]} == changed
