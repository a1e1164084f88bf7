"""The `precast-build` command. test_tuner.py has `tune`."""

import json
import os

import pytest

from precast import __version__
from precast._cli import main as precast_main
from precast._packs.pack import Pack
from precast_build.commands import cli
from precast_build.commands.cli import main
from precast_build.core import cache, compiler, workers
from precast_build.core.database import database_files, read_database, update_database
from precast_build.operators.matmul import programs, space
from precast_build.operators.matmul.problem import Problem
from precast_build.operators.matmul.resources import Registers
from precast_build.packing.catalog import load_catalog, render_catalog
from support import tuning
from support.tuning import ARCHITECTURE, FORMAT, SCHEDULES, K, N, line, record


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "catalog.toml").write_text(render_catalog(tuning.catalog(m=(1, 64))))
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(cache.cache_folder().resolve()))
    monkeypatch.setenv("PRECAST_CATALOG", "catalog.toml")
    monkeypatch.setenv("PRECAST_DATABASE", "database")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(command):
    return main(command.split())


def test_catalog(folder):
    sizes = {"hidden_size": 256, "intermediate_size": 704, "vocab_size": 1000}
    config = {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    assert run("catalog config.json -o new/model.toml --format uint4_g32 --tp 1,2") == 0
    operators = load_catalog(folder / "new" / "model.toml").tables
    assert {format.weight_name for item in operators for format in item.formats} == {"uint4_g32"}
    shapes = {shape for item in operators for shape in item.shapes}
    assert {(512, 256), (1408, 256), (256, 704), (256, 352)} <= shapes


def test_a_build_repeats_byte_for_byte_and_holds_the_listed_kernels(folder, capsys):
    assert run("build -o first.pack") == run("build catalog.toml -o second.pack") == 0
    assert (folder / "first.pack").read_bytes() == (folder / "second.pack").read_bytes()
    assert run("emit --list") == 0
    names = capsys.readouterr().out.split()
    assert Pack(folder / "first.pack").description["kernels"] == len(names)
    assert {programs.parse(n).parameters[1] for n in names if n.startswith("matmul")} == {
        *SCHEDULES
    }


def test_merged_results_reach_the_next_build(folder):
    (folder / "results.jsonl").write_text(line(record()) + line(record(split=2, microseconds=20)))
    assert run("merge results.jsonl") == run("build -o tuned.pack") == 0
    assert read_database(folder / "database") == [record()]
    choices = Pack(folder / "tuned.pack").description["choices"]
    assert choices == {"sm_90a": {"measured": 1, "inherited": 0, "modelled": 1}}


def test_candidates_are_the_models_top(folder):
    assert run("candidates -o candidates.pack --top 2") == 0
    problems = Pack(folder / "candidates.pack").description["problems"]
    assert [problem["m"] for problem in problems] == [1, 64]
    for problem in problems:
        best = space.ranked(Problem(FORMAT, N, K, problem["m"]), ARCHITECTURE, "basic")[:2]
        assert problem["candidates"] == [
            {"schedule": schedule.name, "split": split, "source": record(schedule).source}
            for schedule, split in best
        ]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule.name)
def test_emit_shows_the_launch_facts_and_then_the_source(schedule, capsys):
    kernel = programs.matmul(FORMAT, schedule)
    assert run(f"emit {kernel.name}") == 0
    emitted = compiler.emit(kernel)
    facts, rest = capsys.readouterr().out.split(emitted.source)
    assert (rest, {text[:3] for text in facts.splitlines()}) == ("\n", {"// "})
    assert f"// threads: {Registers(FORMAT, schedule).threads}\n" in facts
    assert f"// shared memory: {emitted.launches[0].shared_bytes} bytes\n" in facts
    for argument in emitted.launches[0].arguments:
        assert f"//   {argument.type} {argument.name} = " in facts


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("emit nothing", "there is no kernel 'nothing'; `precast-build emit --list`"),
        (f"emit matmul_{FORMAT.name}_fast", "'fast' is not a schedule"),
        (
            f"emit matmul_{FORMAT.name}_{SCHEDULES[0].name.replace('stages', 'stages99')}",
            "cannot be",
        ),
        ("build absent.toml -o out.pack", "absent.toml: cannot read the catalog"),
        ("merge absent.jsonl", "No such file or directory: 'absent.jsonl'"),
        ("merge catalog.toml", "catalog.toml, line 1"),
        ("merge absent.jsonl --database catalog.toml", "catalog.toml is a file: give --database"),
        ("catalog config.json -o .", ". is a folder"),
        ("build -o .", ". is a folder"),
        ("report -o ..", ".. is a folder"),
        ("pack catalog.toml -o catalog.toml", "catalog.toml is a file: give -o a folder"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(folder, capsys, command, message):
    assert run(command) == 1
    (text,) = capsys.readouterr().err.splitlines()
    assert text.startswith("precast-build: ") and message in text
    assert [path.name for path in folder.iterdir()] == ["catalog.toml"]


@pytest.mark.parametrize("way", ["itself", "symbolic link", "hard link", "detour"])
@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ("catalog model/config.json", "model/config.json"),
        ("catalog model", "model/config.json"),
        ("catalog model/config.json", "model/quantize_config.json"),
        ("catalog model.pt2", "model.pt2"),
        ("build", "catalog.toml"),
        ("build", "database/gpu/records.jsonl"),
        ("build", "database/withdrawn.txt"),
        ("candidates catalog.toml", "catalog.toml"),
        ("report built.pack", "built.pack"),
        ("report other", "other/gpu/records.jsonl"),
    ],
)
def test_no_output_replaces_an_input(folder, capsys, command, victim, way):
    (folder / victim).parent.mkdir(parents=True, exist_ok=True)
    for path in (folder / victim, (folder / victim).with_name("config.json")):
        path.write_text("precious")
    output = {"itself": victim, "detour": f"absent/../{victim}"}.get(way, "link")
    if way.endswith("link"):
        (os.symlink if way == "symbolic link" else os.link)(victim, output)
    assert run(f"{command} -o {output}") == 1
    assert f"would replace the input {victim}" in capsys.readouterr().err
    assert (folder / victim).read_text() == "precious"


def test_results_that_lie_in_the_database_are_not_rewritten(folder, capsys):
    update_database(folder / "database", [record()])
    (results,) = database_files(folder / "database")
    results.write_text(text := line(record()) + line(record(split=2, microseconds=20)))
    assert main(["merge", str(results)]) == 1
    assert results.read_text() == text


def test_both_commands_give_their_version(capsys):
    for command in (main, precast_main):
        with pytest.raises(SystemExit, match="0"):
            command(["--version"])
    assert capsys.readouterr().out == f"precast-build {__version__}\nprecast {__version__}\n"


@pytest.mark.parametrize(
    ("option", "variable", "most"), [("", "", None), ("", "3", 3), ("--jobs 5", "3", 5)]
)
def test_the_number_of_jobs(monkeypatch, option, variable, most):
    monkeypatch.setenv("PRECAST_JOBS", variable)
    monkeypatch.setattr(workers, "in_processes", lambda work, jobs, most: [(jobs[0], most)])
    limits = []

    def build_pack(catalog, records, rejected):
        limits.extend(limit for _, limit in workers.on_every_core(print, [()], "done"))
        return b""

    monkeypatch.setattr(cli, "build_pack", build_pack)
    assert (run(f"build -o out.pack {option}"), limits) == (0, [most])
    monkeypatch.setenv("PRECAST_JOBS", "many")
    assert run("build -o out.pack") == 1


@pytest.mark.parametrize(
    "command", ["", "build -o x -j 0", "emit", "candidates -o x --top 0", "catalog m -o x --tp 1,x"]
)
def test_wrong_usage(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(command)
    assert capsys.readouterr().err.startswith("usage: precast-build")


def test_a_build_without_its_database_says_so(capsys):
    assert main(["build", "--database=typo", "--output=modelled.pack"]) == 0
    assert "no database at typo, so every choice is modelled" in capsys.readouterr().err


def test_a_catalog_of_only_a_decoders_step_has_nothing_to_tune(tmp_path, capsys):
    catalog = tmp_path / "step.toml"
    catalog.write_text('version = 1\narchitectures = ["sm_90a"]\n[[operator]]\nkind = "sample"\n')
    for command in (["candidates", "-o", str(tmp_path / "out.pack")], ["tune"]):
        assert main([*command, str(catalog)]) == 1
        assert "has nothing to tune" in capsys.readouterr().err
