"""What the wheel needs from a machine, and what it does to one."""

import json
import re
import subprocess

import pytest

from support.pages import python_blocks

SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|pthread|gcc_s|stdc\+\+)\.so\.\d|ld-linux.*")

WATCHED = """
import json, os, sys
effects = []

def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    starts = ("subprocess.", "os.exec", "os.fork", "os.posix_spawn", "os.system")
    if writes or event.startswith((*starts, "os.mkdir", "socket.")):
        effects.append(f"{event} {arguments}")

sys.dont_write_bytecode = True
sys.addaudithook(watch)
%s
print(json.dumps({"effects": effects, "driver": "libcuda" in open("/proc/self/maps").read()}))
"""


def watched(machine, program):
    result = machine.run(machine.python, "-c", WATCHED % program)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_it_installs_only_numpy_and_ml_dtypes(package):
    installed = {path.name.split("-")[0] for path in package.parent.glob("*.dist-info")}
    assert installed == {"precast", "numpy", "ml_dtypes"}


def test_it_names_its_licence_and_holds_the_notices_of_what_it_embeds(package):
    (info,) = package.parent.glob("precast-*.dist-info")
    assert "License-Expression: Apache-2.0\n" in (info / "METADATA").read_text()
    texts = {path.name: path.read_text() for path in (info / "licenses").iterdir()}
    assert "Wenzel Jakob" in texts["LICENSE.pybind11.txt"]
    assert "DLPack" in texts["NOTICE"]
    assert texts.keys() >= set(re.findall(r"(?:LICENSE|NOTICE)(?:\.\w+\.txt)?", texts["NOTICE"]))


@pytest.mark.parametrize("module", ["torch", "tvm", "tvm_ffi", "precast_build"])
def test_the_clean_environment_lacks(machine, module):
    result = machine.run(machine.python, "-c", f"import {module}")
    assert f"No module named '{module}'" in result.stderr


@pytest.mark.parametrize(
    "program",
    [
        "import precast",
        "import numpy, precast; w = precast.prepare(precast.quantize(numpy.ones((4, 32)), 'int4'),"
        " 'cpu', 'fp16'); precast.matmul(numpy.ones((1, 32), 'float16'), w)",
    ],
    ids=["import", "cpu"],
)
def test_no_driver_process_or_file_is_touched(machine, program):
    assert watched(machine, program) == {"effects": [], "driver": False}
    assert list(machine.folder.iterdir()) == []


def test_the_first_use_of_the_readme_needs_no_gpu_and_no_torch(machine, no_driver):
    machine.driver, program = no_driver, python_blocks("../README.md")[0]
    check = "np.testing.assert_allclose(y[15], weight.dequantize().sum(1), rtol=2**-10, atol=1e-3)"
    result = machine.run(machine.python, "-W", "error", "-c", program + check)
    assert (result.stderr, result.stdout) == ("", program.rpartition("# ")[2])


def test_the_first_call_starts_no_process_and_writes_no_file(machine):
    program = "from support import child; sys.modules['cupy'] = child.fake_cupy\n"
    program += "child.first_call(1000, 1056)"
    assert watched(machine, program) == {"effects": [], "driver": True}
    assert machine.launches()[-1].role == "matmul"
    assert list(machine.folder.iterdir()) == []


def test_it_links_only_system_libraries(package):
    foreign = {}
    for library in package.rglob("*.so"):
        dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
        foreign[library.name.split(".")[0]] = [n for n in needed if not SYSTEM_LIBRARY.fullmatch(n)]
        assert set(re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", dynamic)) <= {"$ORIGIN/lib"}
    assert foreign == {"_native": ["libprecast.so"], "libprecast": []}


def test_the_library_exports_its_header_and_no_foreign_name(package):
    command = ["nm", "-D", "--defined-only", package / "lib" / "libprecast.so"]
    exported = set(subprocess.check_output(command, text=True).split()[2::3])
    declared = re.findall(r"\b(precast_\w+)\(", (package / "include" / "precast.h").read_text())
    assert {name for name in exported if not name.startswith("precast_private_")} == set(declared)
