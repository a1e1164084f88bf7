"""`precast info`, `check` and `bench` on the CPU, and older processors under an emulator."""

import json
import platform
import re
import shutil
import subprocess
import sys

import pytest

from precast import _cli
from precast._bench.cpu import calls
from precast._operators.matmul import cpu_panels
from precast._packs.cpu import supported_instruction_sets
from precast_build.operators.matmul.problem import FORMATS
from support import ROOT

SUPPORTED = supported_instruction_sets()
pytestmark = pytest.mark.skipif(not SUPPORTED, reason="no kernels run here")
emulated = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="it needs qemu-user"
)


def test_check_runs_each_instruction_set(capsys):
    assert _cli.main(["check", "--device", "cpu"]) == 0
    *lines, verdict = capsys.readouterr().out.splitlines()
    assert [re.sub(r" \d+ cases", "", line) for line in lines] == [f"{n}: ok" for n in SUPPORTED]
    assert verdict == "Precast works on this CPU."


def test_check_finds_a_fault(capsys, monkeypatch):
    def with_one_wrong_code(parts, order, panels):
        write(parts, order, panels)
        if parts.dtype == "ternary":
            panels[0, 0, 0] ^= 1

    write = cpu_panels._write_codes
    monkeypatch.setattr(cpu_panels, "_write_codes", with_one_wrong_code)
    assert _cli.main(["check", "--device", "cpu"]) == 1
    faults = re.findall(r"(\w+) weights with \w+: it is off by", capsys.readouterr().out)
    assert faults == ["ternary"] * 3 * len(SUPPORTED)


def test_the_reference_is_not_checked_against_itself(capsys, monkeypatch):
    monkeypatch.setenv("PRECAST_CPU_KERNELS", "reference")
    assert _cli.main(["check", "--device", "cpu"]) == 1
    assert "PRECAST_CPU_KERNELS asks for the reference" in capsys.readouterr().err


def test_bench_names_the_kernel(capsys):
    assert _cli.main(["bench", "--device", "cpu", "--shape", "64", "128", "--m", "3"]) == 0
    assert re.search(rf"M = 3 +[\d.]+ us +{SUPPORTED[0]}_matmul_", capsys.readouterr().out)


def test_bench_takes_formats_that_the_wheel_lacks_for_a_gpu(capsys):
    for name, format in FORMATS.items():
        kind = calls.kind_named(name, 1, 1)
        found = kind.group_size or 0, kind.block_rows, kind.activation, kind.activation_group_size
        grouping = format.group_size, format.block_rows
        assert found == (*grouping, format.activation, format.activation_group_size or None)
    layer = ["bench", "--device", "cpu", "--shape", "64", "128", "--m", "3", "--format"]
    assert _cli.main([*layer, "uint2_g64_int8_g128"]) == 0
    for name in ("int4", "int4_g0_float16", "mxfp4_g64_float16", "dense_channel_int8"):
        assert _cli.main([*layer, name]) == 1
        assert f"there is no format {name!r}" in capsys.readouterr().err


def on_emulated(model, *arguments):
    command = ["qemu-x86_64", "-cpu", model, sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)


@pytest.mark.slow
@emulated
def test_a_processor_without_avx512_passes_the_cpu_s_tests():
    info = json.loads(on_emulated("Haswell", "-m", "precast", "info", "--json").stdout)
    assert info["cpu"]["instruction_sets"] == ["avx2"]
    summary = on_emulated("Haswell", "-m", "pytest", "-q", "tests/cpu").stdout.splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary


@pytest.mark.slow
@emulated
@pytest.mark.parametrize("model", ["Nehalem", "Haswell,-xsave"])
def test_a_processor_or_a_system_without_avx2_takes_the_reference(model):
    program = """
import numpy as np, precast
ready = precast.prepare(precast.quantize(np.ones((4, 32)), "int8"), "cpu", "float16")
print(precast.explain(ready, 1).origin, *precast.matmul(np.ones(32, "e"), ready).round())
"""
    result = on_emulated(model, "-c", program)
    assert result.stdout.split() == ["reference", *["32.0"] * 4]
    assert result.stderr.count("because this processor has neither AVX2") == 1
