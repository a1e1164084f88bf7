"""compute-sanitizer on every schedule of a few formats that differ as much as possible."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import precast
from support import racecheck
from support.gpu import families

# Driver allocations have exact sizes, so memcheck sees what a caching allocator would hide.
RUN_EVERY_SCHEDULE = """
import os, sys
from dataclasses import replace
from pathlib import Path
from precast import _driver
from precast._operators.matmul.cases import pinned_schedules
from precast._bench.matmul.trial import Trial
from precast._packs.pack import Pack

path = os.environ.get("PRECAST_TEST_PACK")
pack, device = Pack(Path(path) if path else None), _driver.device(0)
for format in sys.argv[1:]:
    kind = pack.kind(format, 75, 128 * 34 + 50)
    family = pack.family(kind, 0)
    trial = Trial(pack, kind, device, 19, cold=False)
    for schedule, split in pinned_schedules(family, 2):
        assert trial.fault(pack.plan(kind, 0, schedule, split), 19, repeats=1) is None
    if trial.can_quantize:
        assert trial.fault(trial.plan, 19, repeats=1, quantize=True) is None
    # More of the largest tiles than SMs, so that a persistent block reuses its ring.
    tiles = {name: (s["tokens"], s["rows"]) for name, s in family["schedules"].items()}
    largest = max(tiles.values())
    kind = replace(kind, n=largest[1] * device.processors + 75, k=256, dependent_launch=True)
    trial = Trial(pack, kind, device, 3, cold=False)
    for schedule in (name for name, tile in tiles.items() if tile == largest):
        assert trial.fault(pack.plan(kind, 0, schedule), 3, repeats=1) is None
    print("ran", format)
"""


FORMATS = {
    "int4_g128_bfloat16",
    "uint4_g32_float16",
    "int3_g128_bfloat16",
    "int8_channel_int8",
    "fp8_e4m3_block_fp8_e4m3_g128",
}

pytestmark = pytest.mark.slow


def sanitize(tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    formats = FORMATS & set(families())
    command = ["compute-sanitizer", f"--tool={tool}", "--print-limit=0"]
    command += [sys.executable, "-c", RUN_EVERY_SCHEDULE, *formats]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    assert result.stdout.count("ran ") == len(formats) > 0
    return result.stdout


def test_memcheck_finds_nothing():
    report = sanitize("memcheck")
    assert "ERROR SUMMARY: 0 errors" in report, report[:4000]


def test_racecheck_finds_no_race(tmp_path):
    report = sanitize("racecheck")
    (hazards,) = re.findall(r"RACECHECK SUMMARY: (\d+) hazard", report)
    assert int(hazards) == report.count("Race reported between"), report[:4000]
    library = Path(precast.__file__).parent / "lib" / "libprecast.so"
    pack_bytes = Path(os.environ.get("PRECAST_TEST_PACK", library)).read_bytes()
    architecture = next(iter(families().values()))["architecture"]
    for kernel, *accesses in racecheck.races(report):
        code = racecheck.disassemble(pack_bytes, kernel, architecture, tmp_path)
        assert "_mma_" in kernel, report[:4000]
        assert racecheck.is_ordered(code, *accesses), report[:4000]
