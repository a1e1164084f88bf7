"""The wheel that `ci/test` built, installed where there is nothing else."""

import importlib.metadata
import json
import subprocess
import sys
import textwrap
import venv
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

from precast_build.operators.matmul.catalog import MatmulTable
from precast_build.operators.matmul.problem import FORMATS
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import Catalog
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support.machine import Machine

# One of each kind that the dispatcher treats differently. Most of them share their kernels.
WIDE_FORMATS = {
    "sm_90a": """
        int4_g128_bfloat16 int4_channel_bfloat16 int4_g32_bfloat16 uint4f_g128_bfloat16
        nf4_g64_bfloat16 table4_g64_bfloat16 mxfp4_g32_bfloat16 dense_channel_bfloat16
        int8_channel_int8 int4_channel_int4
        fp8_e4m3_block_fp8_e4m3_g128 fp8_e4m3_g128_fp8_e4m3_g128
    """,
    "sm_80": "int4_channel_int4",  # which reads x's nibbles as they are
}
LANE_PREAMBLE = """
import numpy as np
import pytest

import precast
from precast import _driver
from precast._arrays.device import Lane

device = _driver.device(0)
lane = Lane(device, _driver.Stream(device))
"""


@pytest.fixture(scope="session")
def clean_python(tmp_path_factory):
    origin = json.loads(importlib.metadata.distribution("precast").read_text("direct_url.json"))
    wheel = Path(unquote(urlparse(origin["url"]).path))
    assert wheel.is_file(), "the installed precast came from no wheel on this disk: run ci/test"
    folder = tmp_path_factory.mktemp("clean")
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", wheel], check=True)
    return python


@pytest.fixture(scope="session")
def package(clean_python):
    (folder,) = clean_python.parent.parent.glob("lib/*/site-packages/precast")
    return folder


@pytest.fixture
def machine(clean_python, fake_driver, tmp_path):
    with Machine(clean_python, fake_driver, tmp_path) as machine:
        yield machine


@pytest.fixture
def process(machine):
    return machine.start()


@pytest.fixture(scope="session")
def wide_packs(tmp_path_factory):
    """By architecture. They are not in the wheel, where each kernel is compiled four times."""
    folder = tmp_path_factory.mktemp("packs")
    for architecture, names in WIDE_FORMATS.items():
        formats = tuple(FORMATS[name] for name in names.split())
        operator = MatmulTable(formats, ((256, 1024),), (1,), "minimal")
        catalog = Catalog((ARCHITECTURES[architecture],), (operator,))
        (folder / architecture).write_bytes(build_pack(catalog, []))
    return {architecture: folder / architecture for architecture in WIDE_FORMATS}


@pytest.fixture
def wide(process, wide_packs):
    """A process whose pack has many kinds of format."""
    process.use_pack(wide_packs["sm_90a"])
    return process


@pytest.fixture
def run(fake_driver, tmp_path):
    """Runs a program that has a `lane`. It gives the words printed, and the launches."""

    def run(program):
        with Machine(sys.executable, fake_driver, tmp_path) as machine:
            result = machine.run(sys.executable, "-c", LANE_PREAMBLE + textwrap.dedent(program))
            assert result.returncode == 0, result.stderr
            return result.stdout.split(), machine.launches()

    return run
