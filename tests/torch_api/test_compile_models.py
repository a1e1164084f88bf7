"""Published models through the backend and through `precast-build catalog`, which must agree."""

import io
import json
import os
import re
import subprocess
import sys
import venv
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

from precast import _cli
from precast._spec.catalog_text import catalog_text, tables_of
from precast.torch import coverage, quantize_model
from precast.torch._graph.exported import survey
from precast_build.commands import exported as exported_catalogs
from precast_build.commands.cli import main
from precast_build.packing.catalog import load_catalog
from support.compiling import compile_anew, conv_norm, error, left, taken
from support.planning import routines_of

pytestmark = pytest.mark.usefixtures("no_gradients")


def assert_export_agrees(report, program, folder):
    report.write_catalog(folder / "ran.toml", ["sm_90a"], everything=True)
    assert (folder / "ran.toml").read_text() == catalog_text(
        ["sm_90a"], tables_of(survey(program, {}).problems)
    )
    return load_catalog(folder / "ran.toml")


def test_resnet_50(kernels, tmp_path):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    compiled, image = compile_anew(model, fullgraph=True), torch.randn(2, 3, 64, 64)
    assert error(compiled(image).logits, model(image).logits) < 1e-5
    report = coverage(compiled)
    assert (report.share, left(report)) == (1, {})
    assert sum(row.calls for row in report.rows if "conv2d batch_norm" in row.operators) == 53
    assert sum(row.calls for row in report.rows if row.operators.endswith("add relu")) == 16
    assert_export_agrees(report, torch.export.export(model, (image,)), tmp_path)

    stem = model.resnet.embedder.embedder
    stem.normalization.running_mean.add_(1)
    assert error(compiled(image).logits, model(image).logits) < 1e-5


@pytest.mark.slow
def test_distilbert(tmp_path, kernels):
    model = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    tokens, mask = torch.randint(1000, 2000, (2, 12)), torch.ones(2, 12, dtype=torch.int64)
    mask[1, 8:] = 0
    exact = model(tokens, mask)[0]
    compiled = compile_anew(model.half(), fullgraph=True)
    assert error(compiled(tokens, mask)[0], exact) <= 2 * error(model(tokens, mask)[0], exact)
    report = coverage(compiled)
    assert report.share == 1
    assert set(taken(report)) == {
        "add layer_norm",
        "layer_norm",
        "linear",
        "linear add",
        "linear gelu",
        "scaled_dot_product_attention",
    }
    assert_export_agrees(report, torch.export.export(model, (tokens, mask)), tmp_path)

    kernels.fits = lambda identity, case: False
    uncovered = compile_anew(model)
    assert torch.equal(uncovered(tokens, mask)[0], model(tokens, mask)[0])
    assert coverage(uncovered).share == 0


def test_a_quantised_decoder(tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).half().eval()
    model, tokens = quantize_model(model, "int4", 32), torch.randint(96, (2, 5))
    compiled = compile_anew(model, fullgraph=True)
    assert error(compiled(tokens).logits, model(tokens).logits.float()) < 2**-9
    report = coverage(compiled)
    calls = dict.fromkeys(taken(report), 0)
    for row in (row for row in report.rows if row.variant):
        calls[row.operators] += row.calls
    assert calls["cast pow mean add rsqrt mul cast mul"] == 5
    assert calls["mul slice slice neg cat mul add"] == calls["precast::matmul add"] == 4
    assert calls["precast::matmul silu mul"] == 2
    with torch.enable_grad():  # which puts the rotary tables in a region of their own
        program = torch.export.export(model, (tokens,))
    tables = assert_export_agrees(report, program, tmp_path).tables
    (operator,) = (table for table in tables if table.operator == "matmul")
    assert [format.name for format in operator.formats] == ["int4_g32_float16"]
    assert (operator.shapes, operator.m) == (((32, 64), (64, 64), (64, 96), (96, 64)), (10,))


class Excited(nn.Module):
    """Its chain's identity depends on the layout that the convolution gives."""

    def __init__(self):
        super().__init__()
        self.stem, self.scale = conv_norm(), nn.Parameter(torch.randn(8, 1, 1))

    def forward(self, image):
        h = nn.functional.max_pool2d(self.stem(image), 2)
        return (1 - h * self.scale).tanh().cumsum(1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "model.pt2"
    shapes = {"image": {0: Dim("batch", max=64)}}
    program = torch.export.export(Excited(), (torch.randn(3, 3, 8, 8),), dynamic_shapes=shapes)
    torch.export.save(program, path)
    return path


@pytest.fixture
def in_process(monkeypatch):
    """Runs the builder's `precast` command here, where torch is imported already."""

    def run(arguments):
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as errors:
            try:
                status = _cli.main(arguments)
            except SystemExit as stop:
                status = stop.code
        return subprocess.CompletedProcess(arguments, status, out.getvalue(), errors.getvalue())

    monkeypatch.setattr(exported_catalogs, "_run_precast", run)


@pytest.mark.usefixtures("in_process")
def test_a_catalog_samples_dynamic_sizes_as_the_backend_meets_them(saved, tmp_path, capsys):
    assert main(["catalog", str(saved), "-o", str(tmp_path / "exported.toml")]) == 0
    printed = capsys.readouterr().out
    assert "image.0 = 1, 3, 4, 16, 64" in printed
    assert "cumsum: Precast has no kernel for it" in printed
    compiled = compile_anew(Excited())
    for batch in (1, 3, 4, 16, 64):
        compiled(torch.randn(batch, 3, 8, 8))
    coverage(compiled).write_catalog(tmp_path / "ran.toml")
    exported, ran = (load_catalog(tmp_path / name) for name in ("exported.toml", "ran.toml"))
    assert replace(ran, architectures=exported.architectures) == exported
    assert routines_of(exported)[0].identity.inputs == ("float32[a,b]", "float32[1,b]")


def test_a_program_is_read_without_the_library_of_its_results(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    model = transformers.BertModel(transformers.BertConfig(**sizes, num_attention_heads=2)).eval()
    shapes = ({0: Dim.DYNAMIC, 1: 2 * Dim("pairs", max=16)},)
    program = torch.export.export(
        model, (torch.ones(2, 8, dtype=torch.int64),), dynamic_shapes=shapes
    )
    torch.export.save(program, tmp_path / "bert.pt2")
    command = [sys.executable, "-m", "precast_build", "catalog", "bert.pt2", "-o", "bert.toml"]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | paths, text=True)
    assert "input_ids.0 = 1, 2, 8, 32\ninput_ids.1 = 2, 8, 32\n" in printed
    assert "linear gelu [linear float32: m=1024 n=32 k=16 epilogue=gelu]" in printed
    assert routines_of(load_catalog(tmp_path / "bert.toml"))


def with_entries(saved, path, change):
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))
    return path


@pytest.mark.usefixtures("in_process")
def test_only_the_graph_is_read(saved, tmp_path):
    class Sample:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(Sample(), pickled := io.BytesIO())
    path = with_entries(
        saved,
        tmp_path / "pickles.pt2",
        lambda name, content: content if name.endswith("models/model.json") else pickled.getvalue(),
    )
    assert main(["catalog", str(path), "-o", str(tmp_path / "out.toml")]) == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("expr_str", "open('ran', 'w')"),
        ("expr_str", "Max(\"open('ran', 'w')\", 1)"),
        ("expr_str", "Symbol('s0').__class__"),
        ("target", "torch.os.system"),
        ("name", "x=open('ran', 'w')"),
    ],
)
@pytest.mark.usefixtures("in_process")
def test_code_in_the_graph_is_refused(saved, tmp_path, capsys, monkeypatch, key, text):
    def change(name, content):
        entry = f'"{key}": {json.dumps(text)}'.encode()
        return re.sub(f'"{key}": "[^"]*"'.encode(), lambda _: entry, content)

    monkeypatch.chdir(tmp_path)
    path = with_entries(saved, tmp_path / "code.pt2", change)
    assert main(["catalog", str(path), "-o", "out.toml"]) == 1
    assert "in place of" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("in_process")
def test_sizes_can_be_chosen(saved, tmp_path):
    sizes = ["--sizes", "image.0=7,2", "--sizes", "image.0=1"]
    assert main(["catalog", str(saved), "-o", str(tmp_path / "out.toml"), *sizes]) == 0
    _, convolution, _ = routines_of(load_catalog(tmp_path / "out.toml"))
    assert [case["batch"] for case in convolution.cases] == [1, 2, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sizes", "image.1=4"], "no dynamic axis image.1: use image.0"),
        (["--sizes", "image.0=65"], "does not take 65 as image.0"),
        (["--sizes", "image.0"], "write input_ids.0=1,8,32"),
        (["--format", "int4_g128"], "are for a config"),
    ],
)
@pytest.mark.usefixtures("in_process")
def test_mistakes_in_options(saved, tmp_path, capsys, options, message):
    assert main(["catalog", str(saved), "-o", str(tmp_path / "out.toml"), *options]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.toml").exists()


@pytest.mark.usefixtures("in_process")
def test_files_that_are_not_programs_and_a_missing_torch(saved, tmp_path, capsys, monkeypatch):
    def failure(path):
        assert main(["catalog", str(path), "-o", str(tmp_path / "out.toml")]) == 1
        return capsys.readouterr().err

    assert "no such file" in failure(tmp_path / "absent.pt2")
    torch.save({}, tmp_path / "weights.pt2")
    assert "cannot load it" in failure(tmp_path / "weights.pt2")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "reading a program needs torch" in failure(saved)


def test_a_missing_runtime_is_named_and_the_working_folder_is_not_imported(
    saved, tmp_path, capsys, monkeypatch
):
    venv.create(tmp_path / "bare", symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bare" / "bin" / "python"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "precast.py").write_text("raise SystemExit('imported from the folder')")
    assert main(["catalog", str(saved), "-o", "out.toml"]) == 1
    message = capsys.readouterr().err
    assert "No module named precast" in message
    assert "needs torch and the precast wheel" in message


def test_survey_prints_its_account(saved, capsys):
    assert _cli.main(["survey", str(saved), "--sizes", "image.0=2"]) == 0
    assert capsys.readouterr().out.startswith("image.0 = 2\nTaken:\n")


def test_the_backend_needs_no_import_and_loads_no_compiler():
    program = """
import sys, torch
model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), torch.ones(2, 4)
with torch.no_grad():
    torch.compile(model, backend="eager")(x)
    loaded = set(sys.modules)
    compiled = torch.compile(model, backend="precast")
    compiled(x)
print(sys.modules["precast.torch"].coverage(compiled).rows[0].origin)
print(*(name for name in set(sys.modules) - loaded if not name.startswith("precast.")))
"""
    origin, *names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert origin == "reference"
    compilers = ("tvm", "triton", "precast_build", "torch._inductor", "torch._functorch")
    assert not [name for name in names if name.startswith(compilers)]
