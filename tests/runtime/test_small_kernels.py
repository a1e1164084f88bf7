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
