"""Users' own kernels, from a project through pip to their launches on the fake driver."""

import json
import struct
import subprocess
import sys

import pytest

import precast
from precast_build.commands.cli import main
from precast_build.core.database import update_database
from precast_build.core.record import Record, json_text
from support import c_example
from support.fake_cupy import ndarray
from support.machine import HOPPER
from support.own_kernels import EXAMPLES, SM_90A, offered, only_request, write_project

X, RESIDUAL, WEIGHT = 2**40, 2**41, 2**42
RUNNING_SUMS = {
    "catalog.toml": """\
version = 1
architectures = ["sm_90a"]

[[operator]]
kind = "custom"
name = "running_sums"
dtype = "float32"
function = "kernel.py:running_sums"
cases = [{ n = 8 }]
operands = { x = { shape = ["n"], role = "updated" } }
""",
    "kernel.py": """\
from tvm.script import tirx as T

def running_sums(n):
    @T.prim_func(s_tir=True)
    def main(x: T.Buffer((n,), "float32")):
        for i in range(n - 1):
            x[i + 1] += x[i]

    return main
""",
}


def install(catalog, machine, *options):
    """Packs the catalog for the fake GPU, and installs the wheel. Returns the pack's facts."""
    dist, site = machine.folder / "dist", machine.folder / "site"
    options = ("-o", dist, "--database", machine.folder / "tuning", *options)
    assert main(["pack", str(catalog), "--architecture=sm_90a", *map(str, options)]) == 0
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--target", site]
    subprocess.run([*pip, *dist.iterdir()], check=True)
    machine.imports.append(site)
    return json.loads(machine.precast("info", "--json").stdout)["packs"][-1]


def float_bits(value):
    return int.from_bytes(struct.pack("<f", value), "little")


def test_a_new_project_is_packed_installed_and_called(machine, tmp_path):
    project = tmp_path / "acme"
    assert main(["new", str(project)]) == 0
    assert install(project / "catalog.toml", machine)["name"] == "acme_kernels"
    assert "residual: updated float16[rows, width], weight: f" in machine.precast("info").stdout
    process, variants = machine.start(), set()
    for rows, width in ((1, 4096), (65, 4096), (3, 1001)):
        x, residual = (ndarray(address, (rows, width)) for address in (X, RESIDUAL))
        arguments = (x, residual, ndarray(WEIGHT, (width,)))
        y = process.call_operator("add_rms_norm", {}, *arguments, eps=0.5, stream=7)
        assert (y.shape, y.dtype) == ((rows, width), "bfloat16")
        launches = machine.launches()
        assert {launch.stream for launch in launches} == {7}
        passed = {value for launch in launches for value in launch.arguments}
        assert passed >= {X, RESIDUAL, WEIGHT, y.address, float_bits(0.5)}
        variants.add(process.explain_operator("add_rms_norm", {}, *arguments).variant)
    assert len(variants) == 2  # one for the catalog's width, and the general one

    # The project's own test finds the wheel. Its calls are skipped, since torch sees no GPU.
    environment = {"PYTHONPATH": str(machine.imports[-1]), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-k", "installed"]
    subprocess.run(command, cwd=project, env=environment, check=True)


def test_a_cuda_kernel_gets_the_launch_that_its_catalog_describes(machine, tmp_path):
    requires = ("catalog.toml", "dynamic", 'requires = "n % 8 == 0"\ndynamic')
    install(write_project(tmp_path / "project", requires), machine)
    process = machine.start()
    y = process.call_operator("scale", {}, ndarray(X, (1032,), dtype="float32"))
    (launch,) = machine.launches()
    assert (launch.kernel, launch.grid, launch.threads) == ("scale", [9, 1, 1], 128)
    assert launch.arguments == [X, y.address, 1032, float_bits(2.0)]

    assert process.call_operator("scale", {}, ndarray(X, (0,), dtype="float32")).shape == (0,)
    with pytest.raises(precast.PrecastError, match="n % 8 == 0"):
        process.call_operator("scale", {}, ndarray(X, (1001,), dtype="float32"))
    with pytest.raises(precast.InputError, match="float32"):
        process.call_operator("scale", {}, ndarray(X, (1032,), dtype="float16"))
    assert machine.launches() == []


def test_a_distribution_and_a_pack_of_one_name_are_both_installed(machine, tmp_path):
    first = write_project(tmp_path / "first")
    second = write_project(tmp_path / "second", ("catalog.toml", "default = 2.0", "default = 3.0"))
    options = ["-o", str(machine.folder / "dist"), "--database", str(machine.folder / "tuning")]
    assert main(["pack", str(first), "--name", "llama", *options]) == 0
    install(second, machine, "--distribution", "llama")
    _, *packs = json.loads(machine.precast("info", "--json").stdout)["packs"]
    assert [pack["name"] for pack in packs] == ["llama", "llama"]

    process, x = machine.start(), ndarray(X, (8,), dtype="float32")
    for settings in ({}, {"pack": "llama"}):
        with pytest.raises(precast.InputError) as caught:
            process.call_operator("scale", settings, x)
        assert all(pack["path"] in str(caught.value) for pack in packs)
    for pack in packs:
        process.call_operator("scale", {"pack": pack["path"]}, x)
    factors = [launch.arguments[-1] for launch in machine.launches()]
    assert factors == [float_bits(2.0), float_bits(3.0)]


def test_a_dtype_does_not_choose_between_two_projects(machine, tmp_path):
    double = write_project(tmp_path / "double", ("catalog.toml", "float32", "float64"))
    options = ["-o", str(machine.folder / "dist"), "--database", str(machine.folder / "tuning")]
    assert main(["pack", str(double), "--name", "theirs", *options]) == 0
    install(write_project(tmp_path / "single"), machine, "--name", "mine")
    process, x = machine.start(), ndarray(X, (8,), dtype="float64")
    with pytest.raises(precast.InputError, match="the packs mine and theirs each have"):
        process.call_operator("scale", {}, x)
    assert machine.launches() == []
    assert process.call_operator("scale", {"pack": "theirs"}, x).dtype == "float64"


@pytest.mark.slow
def test_every_build_says_that_a_function_got_the_plain_schedule(tmp_path, capsys):
    catalog = str(write_project(tmp_path, files=RUNNING_SUMS))
    for _ in range(2):
        assert main(["pack", catalog, "-o", str(tmp_path / "dist")]) == 0
        said = capsys.readouterr().err
        assert said.count("kernel.py:3: running_sums gets a simple schedule") == 1
    assert "emitted" not in said  # The second came from the cache.


def test_a_winner_is_run_and_reported(machine, tmp_path):
    catalog, database = write_project(tmp_path / "project"), tmp_path / "tuning"
    request = only_request(catalog)
    winner = offered(request)[1]
    record = Record(
        device=HOPPER.name,
        architecture=SM_90A.name,
        compiler=SM_90A.compiler_version(),
        operator="custom",
        attributes=json_text(request.attributes),
        case=json_text({"n": 4096}),
        processors=HOPPER.processors,
        variant=winner.name,
        microseconds=123.25,
        source=winner.source_hash([program.emit() for program in winner.programs]),
    )
    update_database(database, [record])
    pack = install(catalog, machine)
    choice = machine.start().explain_operator("scale", {}, ndarray(X, (4096,), dtype="float32"))
    assert (choice.variant, choice.origin) == ("threads256", "measured")

    for subject in (pack["path"], database):
        page = tmp_path / "report.html"
        assert main(["report", str(subject), "--database", str(database), "-o", str(page)]) == 0
        text = page.read_text()
        assert "scale float32" in text and "threads256" in text and "123" in text
        assert "no such kernel" not in text


@pytest.mark.slow
def test_the_examples_are_called_from_c(machine, clean_python, fake_driver, tmp_path):
    pack = install(EXAMPLES / "catalog.toml", machine)
    driver = fake_driver / "libcuda.so.1"
    program = c_example.build(clean_python, driver, tmp_path / "c", EXAMPLES, "call_from_c")
    machine.calls()
    result = machine.run(program, pack["path"])
    # The fake driver computes nothing, and the program must notice.
    assert (result.returncode, result.stderr, result.stdout.count(": wrong\n")) == (1, "", 3)
    rms_norm, rotate, summarise, join = machine.launches()
    assert float_bits(1e-6) in rms_norm.arguments
    assert rotate.grid == [2, 16, 1]
    assert summarise.arguments[1:7] == [1000, 1, 0, 1000, float_bits(1.0), 5]
    assert join.arguments[0] == summarise.arguments[-1] != 0
