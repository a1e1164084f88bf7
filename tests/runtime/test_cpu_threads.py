"""The CPU's threads: how many there are, whose they are, and that no result depends on them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from precast._packs.cpu import supported_instruction_sets
from support import ROOT

CORES = len(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(
    CORES < 2 or not supported_instruction_sets(), reason="it needs two cores that run the kernels"
)

PREAMBLE = """
import hashlib, os, pathlib, numpy as np, precast

random = np.random.default_rng(0)
def normal(*shape):
    return random.standard_normal(shape, np.float32).astype("bfloat16")

weight = precast.prepare(precast.quantize(normal(700, 512), "int4"), "cpu")
stacks = (precast.quantize(normal(4, n, 128), "int4") for n in (256, 128))
experts, ids = precast.prepare_experts(*stacks, "cpu"), random.integers(0, 4, (70, 2))
x, q, k, shares = normal(70, 512), normal(1, 70, 4, 64), normal(1, 70, 2, 64), normal(70, 2)

def digest():
    results = [precast.matmul(x, weight), precast.matmul(x[0], weight), precast.rms_norm(x, x[0])]
    results += [precast.attention(q, k, k), precast.moe(x[:, :128], experts, ids, shares)]
    return hashlib.sha256(b"".join(y.tobytes() for y in results)).hexdigest()

def workers():
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    return sum(name.read_text() == "precast\\n" for name in names)
"""


def run(program, threads="2"):
    environment = os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", PREAMBLE + program]
    return subprocess.check_output(command, env=environment, text=True, timeout=120).split()


@pytest.fixture(scope="module")
def alone():
    digest, workers = run("print(digest(), workers())", threads="1")
    assert workers == "0"
    return digest


def test_bits_are_the_same_on_two_threads_for_many_callers_and_after_a_fork(alone):
    program = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(3) as callers:
    print(*{*callers.map(lambda _: digest(), range(60))}, workers(), flush=True)
    busy = callers.map(lambda _: digest(), range(60))
    if (child := os.fork()) == 0:
        print(workers(), *{digest() for _ in range(60)}, workers(), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and len({*busy}) == 1
"""
    assert run(program) == [alone, "1", "0", alone, "1"]


def test_torch_s_threads_work_on_its_tensors_except_after_a_fork():
    program = """
import torch
x = x * x.dtype.type(1e-39)  # whose results a thread that flushes to zero would lose
with precast.cpu_kernels("avx2" if os.uname().machine == "x86_64" else "best"):
    weight = precast.prepare(precast.quantize(normal(700, 512), "int4"), "cpu")
tensor = torch.from_numpy(x.view("int16")).view(torch.bfloat16)
def product():
    return precast.matmul(tensor, weight).view(torch.int16).numpy().tobytes()

first = product()
torch.set_flush_denormal(True)
print(any(first), all(product() == first for _ in range(30)), workers(), flush=True)
if (child := os.fork()) == 0:
    print(all(product() == first for _ in range(30)), workers(), flush=True)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    assert run(program) == ["True", "True", "0", "True", "1"]


def test_a_call_releases_the_gil_and_leaves_no_file(tmp_path):
    """Only a release lets the other thread run, since Python would not switch by itself."""
    program = """
import sys, threading
from precast._operators.cpu_steps import steps_of
(step,) = steps_of(lambda: precast.matmul(x, weight))
sys.setswitchinterval(1000)
go, ran = threading.Event(), []
threading.Thread(target=lambda: go.wait() and ran.append(True)).start()
files = len(os.listdir("/proc/self/fd"))
go.set()
for _ in range(20000):
    if ran:
        break
    step()
print(*ran)
digest()
print(len(os.listdir("/proc/self/fd")) - files, "memfd" in open("/proc/self/maps").read())
"""
    assert run(program) == ["True", "0", "False"]


@pytest.fixture(scope="module")
def limits_program(tmp_path_factory):
    program, runtime = tmp_path_factory.mktemp("limits") / "limits", ROOT / "csrc" / "runtime"
    sources = [Path(__file__).with_name("cpu_limits.cc"), runtime / "targets/cpu/processor.cc"]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++17", "-I", runtime, *sources, "-o", program], check=True)
    return program


@pytest.mark.parametrize(
    ("groups", "files", "variable", "threads"),
    [
        ("", {}, "", CORES),
        ("", {}, "1,2", 1),
        ("", {}, "many", CORES),
        ("", {}, "100000", CORES),
        ("0::/", {"cpu.max": "max 100000"}, "", CORES),
        ("0::/", {"cpu.max": "50000 100000"}, "2", 1),
        ("0::/", {"cpu.max": "150000 100000"}, "", 2),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}, "", 1),
        ("0::/a", {"other/cpu.max": "100000 100000"}, "", CORES),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "100000"}, "", 1),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1"}, "", CORES),
    ],
)
def test_threads_keep_to_every_limit(limits_program, tmp_path, groups, files, variable, threads):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": groups, "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    command, environment = [limits_program, tmp_path], os.environ | {"OMP_NUM_THREADS": variable}
    assert int(subprocess.check_output(command, env=environment)) == threads
    core = str(min(os.sched_getaffinity(0)))
    assert int(subprocess.check_output(["taskset", "-c", core, *command], env=environment)) == 1
