"""A catalog or a model may come from anyone: its size is limited, and its names stay text."""

import email
import json
import re
import time
import zipfile

import pytest

from precast_build.commands.cli import main
from precast_build.core import cache
from precast_build.core.errors import BuildError
from precast_build.operators.matmul.operator import MOST_PROBLEMS
from precast_build.packing import catalog_limits as limits
from precast_build.packing.catalog import load_catalog, render_catalog
from support import ROOT, SMALL_CATALOG, tuning

# It ends a string or a comment in C++, TOML, a shell and a header, and it leaves a folder.
HOSTILE = '"\'; */ $(touch made) `touch made`\nRequires-Dist: ../../injected\n#include "x"\x1b'
HEAD = 'version = 1\narchitectures = ["sm_90a"]\n'
MATMUL = '[[operator]]\nkind = "matmul"\nformats = "all"\n'
CHAIN = '[[operator]]\nkind = "chain"\ndtype = "float16"\ninputs = ["float16[a]"]\n'
CONFIG = {"model_type": "llama", "num_attention_heads": 4, "hidden_size": 256}
CONFIG |= {"intermediate_size": 512}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(cache.cache_folder().resolve()))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def load(folder, text):
    (folder / "catalog.toml").write_text(text)
    return load_catalog(folder / "catalog.toml")


SHAPES = [[n, 1] for n in range(1, 1001)]
LONG_CHAIN = CHAIN + f"steps = {[f'neg v{number}' for number in range(limits.MOST_STEPS)]}\n"
LONG_CHAIN += "cases = [" + "{ a = 1 }," * (limits.MOST_CASES // 4) + "]\n"
OVERSIZED = {
    "over the limit of 1,048,576 bytes": "#" * limits.MOST_BYTES,
    "2,001 operators": "[[operator]]\n" * (limits.MOST_OPERATORS + 1),
    "matmul problems": f"{LONG_CHAIN}{MATMUL}shapes = {SHAPES}\nm = {list(range(1, 1001))}",
    "10,001 cases": CHAIN + "cases = [" + "{ a = 1 }," * (limits.MOST_CASES + 1) + "]",
    "257 steps": CHAIN + f"steps = {['neg v0'] * (limits.MOST_STEPS + 1)}",
    "nest too deeply|not valid TOML": "operator = " + "[" * 100_000,
    "dotted keys nest too deeply": "a." * 100_000 + "a = 1",
    "not valid TOML": "operator = " + "1" * 100_000,
    "unknown format": MATMUL.replace("all", "int4" * 100_000) + "shapes = [1, 1]",
}


@pytest.mark.parametrize("message", OVERSIZED)
def test_an_oversized_catalog_is_refused_at_once(folder, message):
    start = time.process_time()
    with pytest.raises(BuildError, match=rf"catalog.toml(:\d+)?: .*({message})"):
        load(folder, HEAD + OVERSIZED[message])
    assert time.process_time() - start < 2


def test_a_catalog_at_the_limits_is_read(folder):
    steps = [f"neg v{number}" for number in range(limits.MOST_STEPS)]
    text = f"{HEAD}{CHAIN}steps = {steps}\ncases = [{{ a = 1 }}]\n"
    text += MATMUL.replace("all", "int4_g128") + f"shapes = {SHAPES}\nm = {list(range(1, 501))}\n"
    catalog = load(folder, text.ljust(limits.MOST_BYTES))
    _, operator = catalog.tables
    assert len(operator.formats) * len(operator.shapes) * len(operator.m) == MOST_PROBLEMS


@pytest.mark.parametrize("path", [SMALL_CATALOG, ROOT / "tests" / "catalogs" / "routines.toml"])
def test_no_key_or_string_of_a_catalog_is_free_text(folder, path):
    """So whatever reaches a kernel's source, its name or nvcc's command is from a vocabulary."""
    text = render_catalog(load_catalog(path)).replace("# [N, K]", "")
    words = {match[0]: match for match in re.finditer(r'"[^"]*"|\w+(?= =)', text)}
    assert len(words) > 15
    for word, match in words.items():
        for changed in (word.strip('"') + HOSTILE, HOSTILE + word.strip('"')):
            with pytest.raises(BuildError) as raised:
                load(folder, text[: match.start()] + json.dumps(changed) + text[match.end() :])
            assert str(raised.value).isprintable()
            assert "not valid TOML" not in str(raised.value)


def test_a_models_names_do_not_reach_its_catalog(folder):
    plain = CONFIG | {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}}
    named = plain | {"_name_or_path": HOSTILE, "architectures": [HOSTILE], HOSTILE: HOSTILE}
    catalogs = []
    for name, config in (("plain", plain), (HOSTILE.replace("/", ""), named)):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        assert main(["catalog", name, "-o", "model.toml"]) == 0
        catalogs.append((folder / "model.toml").read_text())
    assert catalogs[0] == catalogs[1]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(CONFIG | {"model_type": "llama" + HOSTILE}),
        json.dumps(CONFIG | {"hidden_size": HOSTILE}),
        json.dumps(CONFIG | {"num_attention_heads": 10**15 + 1, "head_dim": 1}),
        "[" * 100_000,
    ],
    ids=["type", "size", "heads", "depth"],
)
def test_a_hostile_config_is_refused_in_one_line(folder, capsys, text):
    (folder / "config.json").write_text(text)
    assert main(["catalog", "config.json", "--tp", "2", "-o", "model.toml"]) == 1
    assert capsys.readouterr().err.removesuffix("\n").isprintable()
    assert not (folder / "model.toml").exists()


@pytest.mark.slow
def test_a_programs_names_do_not_reach_its_catalog(folder):
    import torch

    catalogs = []
    for name in ("plain", "a b $(touch made) */ #injected"):
        model = torch.nn.Sequential()
        model.add_module(name, torch.nn.Linear(64, 64))
        program = torch.export.export(model.eval().half(), (torch.ones(8, 64).half(),))
        torch.export.save(program, "model.pt2")
        assert main(["catalog", "model.pt2", "-o", "model.toml"]) == 0
        catalogs.append((folder / "model.toml").read_text())
    assert catalogs[0] == catalogs[1]


@pytest.mark.parametrize("way", ["file", "option"])
def test_a_packs_name_is_plain_in_its_wheel(folder, way):
    catalog = folder / f"{HOSTILE.replace('/', '') if way == 'file' else 'plain'}.toml"
    catalog.write_text(render_catalog(tuning.catalog()))
    options = ["--name", HOSTILE] if way == "option" else []
    assert main(["pack", str(catalog), "-o", "dist", "--version", "1", *options]) == 0
    assert {path.name for path in folder.iterdir()} == {catalog.name, "dist"}
    name = "touch_made_touch_made_requires_dist_injected_include_x"
    info = f"precast_pack_{name}-1.dist-info"
    with zipfile.ZipFile(folder / "dist" / f"precast_pack_{name}-1-py3-none-any.whl") as wheel:
        assert {path.split("/")[0] for path in wheel.namelist()} == {"precast_packs", info}
        metadata = email.message_from_bytes(wheel.read(f"{info}/METADATA"))
        assert b"injected" not in wheel.read(f"precast_packs/{name}.pack")
    keys = [key for key in metadata if not key.startswith("License-")]
    assert keys == ["Metadata-Version", "Name", "Version", "Summary"]


@pytest.mark.parametrize("name", ["../..", "模型", "a" * 65])
def test_a_name_that_cannot_be_made_plain(name, capsys):
    assert main(["pack", "absent.toml", "-o", "dist", "--name", name]) == 1
    assert "cannot name a pack: give --name" in capsys.readouterr().err


@pytest.mark.parametrize("version", ["1\nRequires-Dist: x", "1\n", "../1", ""])
def test_a_version_is_only_numbers(version, capsys):
    with pytest.raises(SystemExit):
        main(["pack", "absent.toml", "-o", "dist", "--version", version])
    assert "is not a version" in capsys.readouterr().err
