"""Faults of other kernel libraries that no test of a single feature would find."""

import json
import re
import struct
import zlib

import numpy as np
import pytest

from precast import InputError, QuantizedWeight, quantize
from precast._arrays.safetensors import write_safetensors
from precast_build.core import compiler
from precast_build.packing.catalog import load_catalog
from precast_build.packing.planner import units_of
from support import SMALL_CATALOG
from support.fake_cupy import Device, ndarray
from support.machine import HOPPER
from support.planning import lineups_of

X = 2**40
PYPI_LIMIT, RELEASE_KERNELS = 100_000_000, 3500


@pytest.fixture(scope="module")
def library(package):
    return (package / "lib" / "libprecast.so").read_bytes()


@pytest.fixture(scope="module")
def cubins(library):
    """Each ELF image for a GPU, up to the end of its tables."""
    found = []
    for match in re.finditer(rb"\x7fELF.{14}\xbe\x00", library, re.DOTALL):
        header = struct.unpack_from("<32x2Q6x4H", library, match.start())
        programs, sections, program_size, program_count, section_size, section_count = header
        size = max(programs + program_size * program_count, sections + section_size * section_count)
        found.append(library[match.start() : match.start() + size])
    return found


def test_every_kernel_is_machine_code_for_every_advertised_chip(library, cubins):
    def chip_and_kernels(cubin):
        (flags,) = struct.unpack_from("<I", cubin, 48)
        names = re.findall(rb"\.text\.(\w+_kernel)\0", cubin)
        return flags >> 8 & 0xFF, frozenset(name.decode() for name in names)

    def symbols(program):
        return frozenset(launch.symbol for launch in compiler.emit(program).launches)

    units = units_of(lineups_of(load_catalog(SMALL_CATALOG)))
    needed = {(architecture.capability, symbols(program)) for program, architecture in units}
    assert needed <= set(map(chip_and_kernels, cubins))
    assert b".target sm_" not in library, "no PTX is shipped"


def test_a_release_of_such_kernels_fits_pypi(cubins):
    assert len(zlib.compress(b"".join(cubins))) / len(cubins) * RELEASE_KERNELS < PYPI_LIMIT


def test_a_checkpoint_loads_with_no_cuda_file(machine, no_driver, tmp_path):
    tensors = {"a.weight": np.full((4, 8), 3, np.int8), "a.weight_scale": np.float32([[2]] * 4)}
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}
    config = {"format": "int-quantized", "config_groups": {"only": group}}
    write_safetensors(tmp_path / "model.safetensors", tensors, {})
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    machine.driver = no_driver
    program = "import precast; print(precast.load_checkpoint('.')['a'].dequantize().mean())"
    assert machine.run(machine.python, "-c", program).stdout == "6.0\n"


def test_tensors_on_a_gpu_that_is_not_current(machine):
    process, weight = (
        machine.start(gpus=[HOPPER, HOPPER]),
        quantize(np.ones((4096,) * 2), "uint4", 64),
    )
    first, second = (process.prepare_weight(weight, "float16", f"cuda:{i}") for i in (0, 1))
    on_first, on_second = (
        ndarray(X + 2, (4, 4096), dtype="float16", device=Device(i)) for i in (0, 1)
    )
    process.matmul_from(0, on_first, first)
    before, _ = len(process.allocated()), machine.calls()
    _, current = process.matmul_from(0, on_second, second)
    launched = [(launch.role, launch.device) for launch in machine.launches()]
    assert (launched, current) == ([("gather", 1), ("matmul", 1)], 0)
    assert [array.device.id for array in process.allocated()[before:]] == [1, 1]
    with pytest.raises(InputError, match="x is on cuda:0, but the weight is on cuda:1"):
        process.matmul(on_first, second)


@pytest.mark.slow
def test_a_million_calls_take_no_memory(machine):
    process = machine.start(log="")
    host, gpu = process.growth_over_calls(1_000_000, process.prepare(64, 256), 64, 256)
    assert host < 2**19, "that is half a byte a call"
    assert gpu == 0


def test_the_last_of_2_to_the_31_elements_in_a_stack_of_experts(machine, process):
    packed, scales = np.zeros((128, 4096, 2048), np.uint8), np.zeros((128, 4096, 32), np.float16)
    packed[-1, -1, -1], scales[-1, -1, -1] = 0xF8, 2  # pages that are not written take no memory
    stack = QuantizedWeight._from_packed(packed, scales, None, dtype="int4", k=4096, group_size=128)
    assert stack[127].dequantize()[-1, -3:].tolist() == [-16, 0, 14]
    process.matmul(ndarray(X, (1, 4096)), process.prepare_weight(stack[127]))
    assert machine.launches()[-1].values("N", "K") == (4096, 4096)
