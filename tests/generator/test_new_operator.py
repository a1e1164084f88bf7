"""A new operator needs only its own code, and a line in the table of operators."""

from pathlib import Path

from precast_build.commands.cli import main
from precast_build.core.record import Record, as_line, json_text
from precast_build.packing.catalog import load_catalog, render_catalog
from precast_build.packing.operator_table import OPERATORS
from precast_build.spec.pack_index import read_description, read_index
from precast_build.targets.cuda import toolchain
from support.toy_operator import Scale

TABLE = '\n[[operator]]\nkind = "scale"\nfactor = 0.5\nm = {}\n'
CATALOG = 'version = 1\narchitectures = ["sm_90a"]\n' + TABLE.format([2, 3]) + TABLE.format([4])


def packed(command):
    assert main([*command.split(), "scale.toml", "-o", "out.pack"]) == 0
    return read_description(Path("out.pack").read_bytes())


def test_every_command_serves_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(OPERATORS, "scale", Scale())
    monkeypatch.setenv("PRECAST_DATABASE", str(tmp_path / "database"))
    monkeypatch.chdir(tmp_path)
    Path("scale.toml").write_text(CATALOG)
    assert render_catalog(load_catalog(Path("scale.toml"))) == CATALOG

    description = packed("candidates")
    offered = [problem["candidates"] for problem in description["routine_problems"]]
    assert offered == [["pairs", "single"], ["single"], ["pairs", "single"]]
    (row,) = read_index(Path("out.pack").read_bytes()).operators
    assert (row.signature.name, row.signature.attribute_values()) == ("scale", {"factor": 0.5})

    winner = Record(
        device="A",
        architecture="sm_90a",
        compiler=toolchain.compiler_version(),
        operator="scale",
        attributes=json_text({"factor": 0.5}),
        case=json_text({"m": 4}),
        processors=132,
        variant="single",
        microseconds=1.5,
        source=row.variants[-1].source_hash,
    )
    Path("results.jsonl").write_text(as_line(winner))
    assert main(["merge", "results.jsonl"]) == 0
    assert packed("build")["choices"] == {"sm_90a": {"measured": 1, "inherited": 0, "modelled": 2}}
    for subject in ("out.pack", "database"):
        assert main(["report", subject]) == 0
        page = Path("report.html").read_text()
        assert "None of 1 record is stale." in page and "1.50" in page
    (problem,) = packed("candidates --winners")["routine_problems"]
    assert (problem["case"], problem["candidates"]) == ({"m": 4}, ["single"])

    assert main(["emit", "pairs", "--catalog=scale.toml"]) == 0
    assert "__global__ void toy(" in capsys.readouterr().out
