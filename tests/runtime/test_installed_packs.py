"""Packs beside the built-in one: which serves what, and what happens to a bad one."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest

import precast
from precast_build.commands.cli import main
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import render_catalog
from precast_build.spec.pack_index import FORMAT_VERSION, MAGIC
from support import ROOT, tuning
from support.fake_cupy import ndarray
from support.machine import AMPERE, HOPPER, driver_environment
from support.pack_files import built_in_bytes, described, flipped, install, with_text
from support.routine_packs import LINEAR, PLAIN, routine, variant, with_operators, write_pack
from support.tuning import FORMAT, SCHEDULES, K, N


@pytest.fixture(scope="module")
def pack():
    """For Hopper, and one shape that the built-in pack does not list."""
    return build_pack(tuning.catalog(), [tuning.record()])


@pytest.fixture
def site(machine):
    machine.imports.append(folder := machine.folder / "site")
    return folder


def listing(content, *shapes, format=FORMAT.name):
    return described(content, matmuls=[{"formats": [format], "shapes": shapes}])


def server(process, n, k, format=FORMAT.name, **place):
    return process.explain(process.prepare(n, k, format, **place), 1).pack


def server_of(process, weight):
    return process.explain(process.prepare_weight(weight), 1).pack


def test_from_a_catalog_through_pip_to_a_call(machine, site, tmp_path):
    (catalog := tmp_path / "My Model.toml").write_text(render_catalog(tuning.catalog()))
    (results := tmp_path / "results.jsonl").write_text(tuning.line(tuning.record(SCHEDULES[-1])))
    database = f"--database={tmp_path / 'database'}"
    assert main(["merge", str(results), database]) == 0
    assert main(["pack", str(catalog), "-o", str(tmp_path / "dist"), database]) == 0
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--target", site]
    subprocess.run([*pip, *(tmp_path / "dist").iterdir()], check=True)

    _, listed = json.loads(machine.precast("info", "--json").stdout)["packs"]
    assert (listed["name"], listed["formats"], listed["error"]) == ("my_model", [FORMAT.name], None)
    assert listed["choices"] == {"sm_90a": {"measured": 1, "inherited": 0, "modelled": 0}}
    assert f"\npack my_model ({listed['path']}): " in machine.precast("info").stdout
    process = machine.start()
    choice = process.explain(weight := process.prepare(N, K), 1)
    assert (choice.pack, choice.origin) == ("my_model", "measured")
    assert choice.schedule == SCHEDULES[-1].name
    process.matmul(ndarray(2**40, (1, K)), weight)
    assert machine.launches()[-1].role == "matmul"


@pytest.mark.slow
def test_a_model_becomes_a_tuned_pack_outside_the_checkout(machine, site, fake_driver, tmp_path):
    pip, tools = [sys.executable, "-m", "pip", "install", "--no-deps", "--target"], tmp_path / "bin"
    source = shutil.copytree(ROOT / "generator", tmp_path / "source")
    subprocess.run([*pip, tools, source], check=True)
    shutil.rmtree(source)
    environment = os.environ | driver_environment(fake_driver) | {"PYTHONPATH": str(tools)}
    environment["PRECAST_CACHE_DIR"] = str(tuning.scratch_cache(tmp_path / "cache"))
    environment |= {"XDG_DATA_HOME": str(tmp_path / "data"), "PRECAST_DATABASE": ""}

    def run(*arguments):
        command = [sys.executable, tools / "bin" / "precast-build", *arguments]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    sizes = {"num_attention_heads": 4, "hidden_size": N, "intermediate_size": K}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes))
    catalog = tmp_path / "mine $(touch made).toml"
    run("catalog", "config.json", "-o", catalog, "--format=int4_g128", "--activation=bfloat16")
    text = catalog.read_text().replace('"full"', '"basic"')  # whose kernels are in the cache
    catalog.write_text(re.sub(r"(?m)^m = .*", "m = [1]", text.replace('"sm_89", ', "")))
    shipped = sorted(tools.rglob("*.jsonl"))
    run("tune", catalog, "--top=2")
    run("pack", catalog, "-o", "dist")
    subprocess.run([*pip, site, *(tmp_path / "dist").iterdir()], check=True)

    assert shipped and shipped == sorted(tools.rglob("*.jsonl"))
    assert not (tmp_path / "made").exists()
    process = machine.start()
    choice = process.explain(process.prepare(N, K), 1)
    assert (choice.pack, choice.origin) == ("mine_touch_made", "measured")


def test_the_order_of_precedence_for_matmuls(machine, site, pack):
    install(site, b=listing(pack, (N, K), (N, 512), (4096, 4096)), a=pack)
    process = machine.start(gpus=[HOPPER, AMPERE])
    assert server(process, N, K) == "a"  # both list it
    assert server(process, N, 512) == "b"
    assert server(process, 4096, 4096) == "b"  # which the built-in pack lists too
    assert server(process, N, 2048) == "built-in"  # none lists it
    assert server(process, N, K, "int4_channel_bfloat16") == "built-in"
    assert server(process, N, K, device="cuda:1") == "built-in"


def test_groups_that_fit_come_before_a_listed_shape(machine, site, wide_packs):
    wide = wide_packs["sm_90a"].read_bytes()
    install(site, wide=listing(wide, (N, K), format="int4_g32_bfloat16"))
    process, ones = machine.start(), np.ones((N, K), np.float32)
    assert server_of(process, precast.quantize(ones, "int4", 128)) == "built-in"
    assert server_of(process, precast.quantize(ones, "int4", 32)) == "wide"
    # The built-in pack could run this only by padding each group to 128 columns.
    codes, groups = np.zeros((N, 512), np.int8), np.arange(512) % 16
    ordered = precast.QuantizedWeight.from_codes(
        codes, ones[:, :16], dtype="int4", group_size=32, group_index=groups
    )
    assert server_of(process, ordered) == "wide"
    assert server_of(process, precast.quantize(ones[:, :512], "nf4", 64)) == "wide"
    with pytest.raises(precast.UnsupportedError, match="there are no kernels for int2_g128"):
        process.prepare_weight(precast.quantize(ones, "int2", 128))


def test_the_order_of_precedence_for_routines(machine, site, tmp_path):
    def case(m, n=64):
        return {"m": m, "n": n, "k": 64} | PLAIN

    def content(*cases, unfit="0"):
        entry = routine(LINEAR, variant("only", unfit=unfit), cases=cases)
        return write_pack(tmp_path / "made.pack", entry).read_bytes()

    install(site, a=content(case(8), case(8, 32), unfit="m 8 %"), b=content(case(8), case(64)))
    (own := tmp_path / "own.pack").write_bytes(content(case(8), case(1024), unfit="n 128 /"))
    process = machine.start()
    process.use_pack(own)
    expected = [
        (case(8), "a"),  # all list it
        (case(48), "b"),  # the nearest m
        (case(512), "own"),
        (case(7), "b"),  # a's kernel does not fit
        (case(8, 32), "a"),
        (case(8, 16), "own"),  # none lists it
        (case(8, 128), "a"),  # and the built-in kernel does not fit
    ]
    assert [(item, process.routine_server(LINEAR, item)) for item, _ in expected] == expected
    assert process.routine_server(LINEAR | {"dtype": "float32"}, case(8)) is None


def test_the_first_of_a_name_on_the_path_hides_the_others(machine, site, pack):
    machine.imports.append(install(machine.folder / "later", mine=b"never read"))
    install(site, mine=pack)
    packs = json.loads(machine.precast("info", "--json").stdout)["packs"]
    assert [item["path"] for item in packs] == [None, str(site / "precast_packs" / "mine.pack")]


def test_bad_packs_are_refused_by_name_and_the_others_serve(machine, site, pack):
    newer = MAGIC + struct.pack("<I", FORMAT_VERSION + 1) + pack[len(MAGIC) + 4 :]
    bad = {
        "a_cubin": (flipped(pack, len(pack) - 1), "fails its checksum"),
        "a_cut": (pack[:1000], "it ends too soon"),
        "a_later_cuda": (described(pack, cuda="14.0.1"), "the driver is for CUDA 13.0"),
        "a_newer": (newer, "upgrade precast"),
        "a_text": (with_text(pack, b"\xff"), "is damaged"),
        "a_type": (described(pack, formats=[]), "its description cannot be read"),
    }
    install(site, good=pack, **{name: content for name, (content, _) in bad.items()})
    os.mkfifo(site / "precast_packs" / "a_pipe.pack")
    causes = {name: cause for name, (_, cause) in bad.items()} | {"a_pipe": "is not a file"}

    info = machine.precast("info", "--json")
    errors = {item["name"]: item["error"] for item in json.loads(info.stdout)["packs"]}
    assert (info.returncode, errors.pop("built-in"), errors.pop("good")) == (0, None, None)
    assert errors.keys() == causes.keys()
    assert all(f"{name}.pack" in text and causes[name] in text for name, text in errors.items())

    program = "from support.child import *; print(*(explain(prepare(256, k), 1).pack for k in %r))"
    used = machine.run(machine.python, "-W", "always", "-c", program % [K, 2 * K])
    assert used.stdout == "good built-in\n"
    assert [used.stderr.count(f"RuntimeWarning: {text}") for text in errors.values()] == [1] * 7

    checked = machine.precast("check", "--format", FORMAT.name)
    lines = checked.stdout.splitlines()
    ok = f"{FORMAT.name}: {len(SCHEDULES)} kernels ok"
    assert lines[:4] == ["pack built-in:", ok, "pack good:", ok]
    assert sorted(lines[4:-1]) == sorted(f"REFUSED: {text}" for text in errors.values())
    assert lines[-1] == f"Precast works on {HOPPER.name}, without the refused packs."
    assert checked.returncode == 1


def test_check_takes_a_packs_name_and_passes_over_one_for_another_gpu(machine, site, pack):
    install(site, mine=pack, torn=pack[:100])
    alone = machine.precast("check", "--pack", "mine")
    assert alone.stdout.splitlines()[:-1] == [f"{FORMAT.name}: {len(SCHEDULES)} kernels ok"]
    assert alone.returncode == 0
    assert "torn.pack is damaged" in machine.precast("check", "--pack", "torn").stderr
    assert "use built-in, mine, torn, or" in machine.precast("check", "--pack", "min").stderr
    elsewhere = machine.precast("check", "--format", FORMAT.name, gpus=[AMPERE])
    assert "pack mine: nothing to check on this GPU" in elsewhere.stdout.splitlines()


def test_check_goes_on_when_only_a_packs_routines_run_on_the_gpu(machine, site, pack):
    entry = routine(LINEAR, variant("only")._replace(steps=()), capability=80, is_exact=False)
    install(site, mine=with_operators(pack, entry))
    checked = machine.precast("check", "--pack", "mine", gpus=[AMPERE])
    assert (checked.returncode, checked.stderr) == (0, "")
    assert "routines were not checked: torch is not installed" in checked.stdout


WATCHED = """
import sys
seen = []

def watch(event, what):
    if event in ("os.listdir", "os.scandir", "open", "import") and "precast_packs" in str(what[0]):
        seen.append(event)

sys.addaudithook(watch)
import precast
from support import child
assert not seen, seen
child.prepare(256, 1024)
assert seen in (["os.listdir"], ["os.scandir"]), seen
"""


def test_nothing_is_sought_at_import_and_no_code_of_a_pack_runs(machine, site, pack):
    (install(site, mine=pack) / "precast_packs" / "__init__.py").write_text("raise SystemExit(3)")
    result = machine.run(machine.python, "-c", WATCHED)
    assert (result.returncode, result.stderr) == (0, "")


# torch has no CUDA here, so this goes through what its tensors would.
LAYOUTS = """
import json, sys, numpy, precast
from precast._operators.matmul import preparation
from precast.torch import _binding, _layout, _preparing

weight = precast.quantize(numpy.ones((256, 1024)), "int4")
request = preparation.requested_kind(weight, "bfloat16", None, False, False)
print(_preparing._for_gpu(weight._parts, request, preparation.packs_in_use(), 0)[1])
for layout in sys.argv[1:]:
    try:
        print(_binding.writer_of(_layout.parse_layout(layout), 0).name)
    except precast.UnsupportedError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_torch_layout_stays_with_the_pack_that_wrote_it(machine, site, pack):
    def run(*layouts):
        return machine.run(sys.executable, "-c", LAYOUTS, *layouts).stdout.splitlines()

    (before,) = run()
    install(site, mine=pack)
    after, writer = run(before)
    assert (writer, "of pack mine " in after) == ("built-in", True)
    install(site, mine=built_in_bytes(), other=pack)
    assert "laid out for the kernels sm_90a of pack mine " in run(after)[1]
