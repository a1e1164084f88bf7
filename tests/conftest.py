"""Fixtures for several folders. tests/gpu loads this file too, so it needs nothing but pytest."""

import importlib.util
import os
import subprocess
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")
# What `precast tune` has found on this machine must not change the choices that tests expect.
os.environ["PRECAST_TUNING_DIR"] = os.devnull


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    """The folder that holds the stand-in for libcuda.so.1."""
    folder = tmp_path_factory.mktemp("driver")
    cuda = Path(*importlib.util.find_spec("nvidia.cu13").submodule_search_locations)
    source = Path(__file__).parent / "support" / "fake_driver.cc"
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-shared", "-fPIC", source]
    command += ["-I", cuda / "include", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, check=True)
    return folder


@pytest.fixture(scope="session")
def experts_pack(tmp_path_factory):
    """A pack file with the least that runs int4_g128 experts with bfloat16 on an H100."""
    from precast_build.packing.build import build_pack
    from precast_build.packing.catalog import load_catalog
    from support import EXPERTS_CATALOG

    path = tmp_path_factory.mktemp("experts") / "experts.pack"
    path.write_bytes(build_pack(load_catalog(EXPERTS_CATALOG), []))
    return path


@pytest.fixture(scope="session")
def attention_pack(tmp_path_factory):
    """A pack file with attention of bfloat16 heads of 64, and its neighbours, for an H100."""
    from precast_build.packing.build import build_pack
    from precast_build.packing.catalog import load_catalog
    from support import ATTENTION_CATALOG

    path = tmp_path_factory.mktemp("attention") / "attention.pack"
    path.write_bytes(build_pack(load_catalog(ATTENTION_CATALOG), []))
    return path


@pytest.fixture(scope="session")
def model_pack():
    """The bytes of a pack with the operators of model_graphs.py, which costs no compiling."""
    from precast._packs.cpu import supported_instruction_sets
    from support.model_files import read_model
    from support.small_classifier import STORED

    if not supported_instruction_sets():
        pytest.skip("no kernels run on this CPU")
    return read_model(STORED).pack


@pytest.fixture
def no_driver(tmp_path):
    """A folder whose libcuda.so.1 cannot be loaded, and so hides a real one too."""
    (folder := tmp_path / "no-driver").mkdir()
    (folder / "libcuda.so.1").touch()
    return folder


@pytest.fixture
def cpu_reference(monkeypatch):
    """The CPU runs the NumPy reference. tests/cpu compares the kernels with that."""
    monkeypatch.setenv("PRECAST_CPU_KERNELS", "reference")


@pytest.fixture
def no_gradients():
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        yield
