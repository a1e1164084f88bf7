"""The kernels of model files outside a model: in the backend, and in `precast check`."""

import sys
from pathlib import Path

import pytest

from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog
from support.machine import Machine

FORMULA = """
version = 1
architectures = ["sm_90a", "avx2"]

[[operator]]
kind = "formula"
name = "ones"
dtype = "float32"
sizes = []
inputs = []
axes = ["8"]
windows = []
steps = [["number", "float", "1.0"]]
"""
ATTENTION = """
version = 1
architectures = ["sm_90a"]

[[operator]]
kind = "dense_attention"
dtypes = "float16"
head_sizes = 24
cases = [{ batch = 1, heads = 1, kv_heads = 1, queries = 1, keys = 1 }]
"""
PROGRAM = """
import pathlib, sys, torch
from precast import _driver
from precast._arrays.device import Lane
from precast._operators.matmul import preparation
from precast._packs.pack import Pack
from precast.torch import _model_kernels, _routines

packs, device = (Pack(pathlib.Path(sys.argv[1])),), _driver.device(0)
preparation.packs_in_use = lambda: packs
_model_kernels.resolve_device, _routines.current_stream = lambda place: place, lambda place: 0
wanted = _model_kernels.Wanted("_dense_attention", {"dtype": "float16", "head_size": 24})
sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "queries": 1, "keys": 70}
call = _model_kernels.bind(wanted, sizes, torch.device("cuda", 0))
empty = Lane(device, _driver.stream_of(device)).empty
x = empty((2, 70, 4, 24), "float16").swapaxes(1, 2)
arrays = {"q": x[:, :, :1], "k": x[:, :2], "v": x[:, 2:], "y": empty((2, 1, 4, 24), "float16")}
for given in (arrays, arrays | {"mask": empty((2, 4, 1, 70), "float32")}):
    call(**{name: item.described for name, item in given.items()}, scale=0.5, is_causal=1)
"""


def built(text, folder):
    (catalog := folder / "catalog.toml").write_text(text)
    (pack := folder / "kernels.pack").write_bytes(build_pack(load_catalog(catalog), []))
    return pack


@pytest.mark.slow
def test_attention_is_bound_before_its_strides_are_known(fake_driver, tmp_path):
    pack = built(ATTENTION, tmp_path)
    with Machine(sys.executable, fake_driver, tmp_path) as machine:
        result = machine.run(sys.executable, "-c", PROGRAM, pack)
        assert result.returncode == 0, result.stderr
        assert [item.kernel for item in machine.launches()] == ["dense_attention_float16_24"] * 2


@pytest.mark.slow
def test_check_names_what_it_has_no_reference_for(fake_driver, tmp_path):
    pack = built(FORMULA, tmp_path)
    with Machine(Path(sys.executable), fake_driver, tmp_path) as machine:
        on_gpu, on_cpu = (
            machine.precast("check", "--pack", pack, f"--device={d}") for d in ("0", "cpu")
        )
    assert "formula of a model file was not checked: it has no reference" in on_gpu.stdout
    assert "formula was not checked: it has no reference" in on_cpu.stdout
