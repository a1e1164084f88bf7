"""`precast-build compile`, from a folder that `--keep` would fill."""

import dataclasses

import pytest

import precast
from precast._packs.cpu import supported_instruction_sets
from precast_build.commands import cli, exported
from precast_build.commands.compiling import command
from precast_build.core.errors import BuildError
from precast_build.spec.model_graph import View
from support.model_files import read_model
from support.model_graphs import classifier, doubling, write_catalog
from support.small_classifier import assert_classifies, images

CPU = ["--architecture", "cpu"]
SPLIT = ["--split", "hidden", "--devices", "cpu,cuda"]


@pytest.fixture
def lowered(monkeypatch, tmp_path, model_pack):
    """Every program is the small classifier. The list gets the architectures of each."""
    asked = []

    def lower_program(path, sizes, architectures, folder, cuts, devices):
        asked.append(architectures)
        write_catalog(folder, [supported_instruction_sets()[-1], "sm_90a"])
        classifier().write_folder(folder)
        return "an account"

    monkeypatch.setattr(exported, "lower_program", lower_program)
    monkeypatch.setattr(command, "build_pack", lambda *arguments: model_pack)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.pt2").touch()
    return asked


def compile(*options, source="model.pt2"):
    return cli.main(["compile", source, "-o", "out/model.precast", *options])


def test_a_kept_folder_gives_the_same_file_again(lowered, tmp_path, capsys):
    path = tmp_path / "out" / "model.precast"
    assert compile(*CPU, "--keep", "work") == 0
    assert "Calls: 4 on cpu or 4 on cuda." in capsys.readouterr().out
    assert_classifies(precast.load_model(path, "cpu")(images(3)), images(3))
    content = path.read_bytes()
    path.unlink()
    assert (compile(source="work"), path.read_bytes(), len(lowered)) == (0, content, 1)


@pytest.mark.parametrize(
    ("options", "architectures"),
    [
        (["--architecture", "sm_86", "--architecture", "CPU"], ["sm_80", "cpu"]),
        (["--architecture", "neon,sm_90,avx2"], ["sm_90a", "neon", "avx2"]),
        (["--architecture", "sm_90a", *SPLIT], ["sm_90a", "cpu"]),
    ],
)
def test_devices_become_a_catalogs_architectures(lowered, options, architectures):
    assert (compile(*options), lowered) == (0, [architectures])


def test_each_stage_has_only_its_own_weights_and_arrays(lowered, tmp_path):
    assert compile("--architecture", "sm_90a", *SPLIT) == 0
    index = read_model(tmp_path / "out" / "model.precast").index
    assert [port.name for port in index.ports] == ["image", "logits", "features", "hidden"]
    assert [(stage.reads, stage.writes) for stage in index.stages] == [((0,), (3,)), ((3,), (1, 2))]
    (first,), (second,) = (stage.programs for stage in index.stages)
    assert (first.target, [call.node for call in first.setup]) == ("cpu", ["hidden.turned"])
    assert (second.target, [call.node for call in second.setup]) == ("cuda", ["logits.turned"])


def test_tuning_comes_before_the_build(lowered, monkeypatch, tmp_path):
    events, build = [], command.build_pack
    monkeypatch.setattr(command.steps, "tune", lambda *given: events.append(given[2:4]))
    monkeypatch.setattr(command, "build_pack", lambda *given: events.append("built") or build())
    options = ["--tune", "--device", "1", "--database", str(tmp_path / "records")]
    assert compile("--architecture", "sm_90a", *options) == 0
    assert events == [(1, tmp_path / "records"), "built"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "name the devices that will run it"),
        (["--architecture", "h100"], "--architecture"),
        ([*CPU, *SPLIT], "name the devices that will run it"),
        ([*CPU, "--split", "hidden"], "--split makes 2 stages, and --devices names 0"),
        ([*CPU, "--devices", "cpu"], "--devices is for stages"),
        ([*CPU, *SPLIT[:3], "cpu,gpu"], "--devices has 'gpu'"),
        (["--architecture", "sm_90a", *SPLIT[:3], "cpu,cpu"], "no stage runs on sm_90a"),
        (["--split", "hiden", "--devices", "cpu,cpu"], "no node hiden: name one such as hidden"),
        (["--split", "logits", "--devices", "cpu,cpu"], "stage 2 would compute nothing"),
        (["--split=doubled", "--split=hidden", "--devices=cpu,cpu,cpu"], "stage 2 would compute"),
        ([*CPU, "--device", "0"], "--device is the GPU of --tune"),
        ([*CPU, "--keep", "."], "is in use"),
        ([*CPU, "--keep", "work", "-o", "work"], "--keep writes work too"),
        ([*CPU, "--keep", "work", "-o", "work/catalog.toml"], "--keep writes work/catalog.toml"),
        ([*CPU, "-o", "model.pt2"], "would replace the input"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(lowered, tmp_path, capsys, options, message):
    assert compile(*options) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt2"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("graph.json", "graph.json is damaged"), ("constants.bin", "constants.bin ends too soon")],
)
def test_a_damaged_folder_leaves_the_earlier_file(lowered, tmp_path, capsys, name, message):
    assert compile(*CPU, "--keep", "work") == 0
    content, damaged = (tmp_path / "out" / "model.precast").read_bytes(), tmp_path / "work" / name
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert (compile(source="work"), compile(source="out")) == (1, 1)
    first, second = capsys.readouterr().err.splitlines()
    assert message in first and "out is no folder that --keep filled" in second
    assert (tmp_path / "out" / "model.precast").read_bytes() == content


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"operator": "thrice"}, "calls thrice with {}, of which its catalog has 0 for cuda"),
        ({"sizes": {}}, "twice needs the size n"),
        ({"scalars": {"factor": 3.0}}, "twice has no scalar factor"),
        ({"targets": ()}, "on cuda, step0 is read before it is written"),
        ({"operands": {"x": View("step1"), "y": View("step0")}}, "step1 is read before"),
    ],
)
def test_a_wrong_call_is_named(model_pack, tmp_path, change, message):
    sketch = doubling(times=2)
    sketch.calls[1] = dataclasses.replace(sketch.calls[1], **change)
    with pytest.raises(BuildError, match=message):
        sketch.write(tmp_path / "model.precast", model_pack)
