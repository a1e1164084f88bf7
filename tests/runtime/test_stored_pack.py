"""A pack that a release built still serves its matmuls and its routines."""

import json
import zipfile

import pytest

from support import STORED
from support.fake_cupy import ndarray
from support.routine_packs import PLAIN

RMS_NORM = {
    "kind": "chain",
    "dtype": "float16",
    "inputs": ["float16[a,b]", "float16[1,b]"],
    "steps": ["mul v0 v0", "mean v2", "add v3 1e-05", "rsqrt v4", "mul v0 v5", "mul v6 v1"],
}
IMAGES = {"batch": 2, "height": 14, "width": 14, "channels": 64, "filters": 64}
WINDOW = {"kernel": [3, 3], "stride": [1, 1], "padding": [1, 1], "dilation": [1, 1]}


@pytest.fixture
def machine(machine):
    with zipfile.ZipFile(STORED / "precast_pack_stored-1-py3-none-any.whl") as wheel:
        wheel.extractall(machine.folder / "site")
    machine.imports.append(machine.folder / "site")
    return machine


def test_it_is_listed(machine):
    _, listed = json.loads(machine.precast("info", "--json").stdout)["packs"]
    assert (listed["name"], listed["error"]) == ("stored", None)
    assert listed["formats"] == ["dense_channel_float16", "int4_g128_bfloat16"]


def test_it_serves_its_matmul(machine, process):
    weight = process.prepare(4096, 4096)
    assert process.explain(weight, 1).pack == "stored"
    process.matmul(ndarray(2**40, (1, 4096)), weight)
    assert machine.launches()[-1].role == "matmul"


@pytest.mark.parametrize(
    ("identity", "case"),
    [
        ({"kind": "linear", "dtype": "float16"}, {"m": 16, "n": 256, "k": 512} | PLAIN),
        ({"kind": "conv2d", "dtype": "float16"}, IMAGES | WINDOW | PLAIN | {"epilogue": "relu"}),
        (RMS_NORM, {"a": 128, "b": 576}),
    ],
)
def test_it_serves_its_routines(process, identity, case):
    assert process.routine_server(identity, case) == "stored"


def test_its_routines_launch_what_the_release_launched(machine, process):
    """The release's own dispatcher wrote `launches.json`, from the same calls."""
    path = machine.folder / "site" / "precast_packs" / "stored.pack"
    names = ("x", "weight", "operand", "y", "input0", "input1", "scratch")
    addresses = {name: number << 36 for number, name in enumerate(names, start=1)}
    ran = process.run_every_variant(path, **addresses)
    keys = ("kernel", "grid", "threads", "cluster", "overlaps", "shared_bytes", "arguments")
    launches = [{key: getattr(call, key) for key in keys} for call in machine.launches()]
    assert {"variants": ran, "launches": launches} == json.loads(
        (STORED / "launches.json").read_text()
    )


def test_its_routines_can_be_called_by_name(machine, process):
    x, weight = (ndarray(n << 36, (rows, 576), dtype="float16") for n, rows in ((1, 128), (2, 1)))
    assert process.call_operator("chain", {}, x, weight).shape == (128, 576)
    (call,) = machine.launches()
    assert {x.address, weight.address} <= set(call.arguments)
