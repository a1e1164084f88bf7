"""The decoder's small kernels, called through the dispatcher and run on a simulated GPU."""

import os
import subprocess
import sys

from precast_build.core import compiler
from precast_build.operators.decoder.programs import LlmKernels, NormKernels, SamplingKernels
from support import ROOT
from support.machine import PATIENCE, driver_environment
from support.simulator.ptx import compile_kernels


def test_the_cases_that_a_gpu_runs_too(fake_driver, tmp_path):
    modules = [compiler.emit(kernels()) for kernels in (NormKernels, SamplingKernels, LlmKernels)]
    library = compile_kernels(modules, tmp_path, fake_driver)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/support/simulated_cases.py"],
        env=os.environ | driver_environment(fake_driver) | {"SIMULATED_KERNELS": str(library)},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_call_may_start_early_in_little_shared_memory(run):
    _, launches = run("""
        x, weight = lane.empty((2, 4096), "bfloat16"), lane.empty(4096, "float32")
        for dependent_launch in (True, False):
            precast.rms_norm(x, weight, dependent_launch=dependent_launch)
            precast.sample(x, dependent_launch=dependent_launch)
    """)
    assert [launch.overlaps for launch in launches] == [1, 1, 1, 0, 0, 0]
    assert max(launch.shared_bytes for launch in launches) <= 12 * 1024


def test_only_rows_of_whole_aligned_runs_are_held_in_registers(run):
    _, launches = run("""
        x, weight = lane.empty((2, 20000), "float16"), lane.empty(20000, "float16")
        for first, width in ((8, 16384), (0, 16392), (4, 4096), (0, 4100)):
            precast.rms_norm(x[:, first : first + width], weight[:width])
    """)
    assert ["held" in launch.kernel for launch in launches] == [True, False, False, False]


def test_a_pack_without_the_kernels_names_the_table_to_add(run, experts_pack):
    run(f"""
        pack = precast._packs.pack.Pack({str(experts_pack)!r})
        precast._operators.matmul.preparation.built_in_pack = lambda: pack
        with pytest.raises(precast.UnsupportedError, match='the table `kind = "sample"`'):
            precast.sample(lane.empty((1, 8), "float32"))
    """)
