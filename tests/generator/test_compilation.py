"""Every template becomes plain CUDA, and machine code for each architecture that it serves."""

import re
import subprocess

import pytest

from precast_build.core import compiler, workers
from precast_build.core.database import DEFAULT_DATABASE, read_database
from precast_build.core.errors import BuildError
from precast_build.operators.matmul import programs, space
from precast_build.operators.matmul.problem import FORMATS
from precast_build.operators.matmul.resources import Registers, SharedMemory
from precast_build.operators.matmul.support import is_refused, matmul_format, support
from precast_build.packing.catalog import DEFAULT_CATALOG, load_catalog
from precast_build.packing.planner import units_of
from precast_build.spec.expression import evaluate
from precast_build.targets.cuda import toolchain
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support import SMALL_CATALOG
from support.planning import lineups_of

SMALL_PROGRAMS = {program for program, _ in units_of(lineups_of(load_catalog(SMALL_CATALOG)))}
SMALL_KERNELS = {program for program in SMALL_PROGRAMS if isinstance(program, programs.Instance)}
TEMPLATES = [(a.name, template) for a in ARCHITECTURES.values() for template in a.templates]
ONE_OF_EACH = {
    (kernel.role, kernel.role == "matmul" and kernel.parameters[1].template): kernel
    for kernel in sorted(SMALL_KERNELS, key=lambda kernel: kernel.name)
}

SPILLING = """
extern "C" __global__ void __launch_bounds__(1024, 2) spills(volatile float* data) {
  float values[100];
#pragma unroll
  for (int i = 0; i < 100; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < 100; ++i) data[i] = values[99 - i];
}
"""


def test_the_small_catalog_has_every_template():
    templates = {template for role, template in ONE_OF_EACH if role == "matmul"}
    assert templates == {template for _, template in TEMPLATES}


@pytest.mark.parametrize("kernel", ONE_OF_EACH.values(), ids=lambda kernel: kernel.name)
def test_emission_repeats_and_needs_no_tvm_header(kernel):
    emitted = compiler.emit(kernel)  # by another process, when the wheel was built
    assert kernel.emit() == kernel.emit() == emitted
    headers = re.findall(r'#\s*include\s*[<"](.*)[>"]', emitted.source)
    assert [name for name in headers if re.search("tvm|tirx|dlpack|dmlc", name)] == []
    assert (
        len(re.findall(rf"__global__ [^;]*\b{emitted.launches[0].symbol}\([^;]*{{", emitted.source))
        == 1
    )
    if kernel.role == "matmul":
        assert emitted.launches[0].threads == Registers(*kernel.parameters).threads
        assert emitted.launches[0].shared_bytes == SharedMemory(*kernel.parameters).total


@pytest.mark.parametrize("program", sorted(SMALL_PROGRAMS - SMALL_KERNELS, key=repr), ids=repr)
def test_emission_of_a_decoders_kernels_repeats(program):
    assert program.emit() == compiler.emit(program)


@pytest.fixture(scope="module")
def staged_launch():
    name = "matmul_int4_g128_bfloat16_wgmma_m128_n32x8_slices1_stages3_persistent_staged_halved"
    (launch,) = compiler.emit(programs.parse(name)).launches
    return launch


def argument_of(launch, name):
    return next(argument.value for argument in launch.arguments if argument.name == name)


@pytest.mark.parametrize(
    ("tiles", "whole", "blocks"),
    [(1, 0, 2), (66, 0, 132), (67, 67, 67), (132, 132, 132), (198, 132, 132), (199, 199, 132)],
)
def test_a_last_wave_is_halved_if_every_half_has_an_sm(staged_launch, tiles, whole, blocks):
    sizes = {"M": 128, "N": 256 * tiles, "processors": 132}
    assert evaluate(argument_of(staged_launch, "whole_tiles"), sizes) == whole
    assert evaluate(staged_launch.grid[0], sizes) == blocks


@pytest.mark.parametrize(
    ("y", "stride", "n", "is_staged"),
    [
        (4096, 144, 64, 1),
        (4100, 128, 64, 0),
        (4096, 132, 64, 0),
        (4096, 128, 62, 0),
        (4096, 0, 64, 0),
    ],
)
def test_only_aligned_outputs_are_staged_and_all_have_a_valid_map(
    staged_launch, y, stride, n, is_staged
):
    call = {"y": y, "y_stride": stride, "N": n, "M": 1}
    assert evaluate(argument_of(staged_launch, "stages_y"), call) == is_staged
    y_map = argument_of(staged_launch, "staged_y_map")
    address, width, pitch = (
        evaluate(value, call) for value in (y_map.data, y_map.dims[0], y_map.byte_strides[0])
    )
    assert (address % 16, pitch % 16) == (0, 0)
    assert 0 < width <= pitch


def test_a_block_acquires_at_cluster_scope_what_other_blocks_send_it():
    splitting = [k for k in SMALL_KERNELS if k.role == "matmul" and k.parameters[1].can_split]
    assert splitting
    for kernel in splitting:
        source = compiler.emit(kernel).source
        assert "st.async" in source
        assert "mbarrier.try_wait.parity.relaxed.cluster" in source
        assert "fence.acquire.sync_restrict::shared::cluster.cluster" in source


@pytest.mark.parametrize(("name", "template"), TEMPLATES)
@pytest.mark.parametrize("activation", ["bfloat16", "int8", "fp8_e4m3", "int4"])
def test_machine_code_holds_what_the_table_says(name, template, activation, tmp_path):
    format, architecture = FORMATS[f"int4_g128_{activation}"], ARCHITECTURES[name]
    schedule = next(
        s for s in space.schedules(format, architecture, "full") if s.template == template
    )
    kernel = programs.matmul(matmul_format(format, architecture), schedule)
    if is_refused(format, architecture):
        with pytest.raises(BuildError, match="nvcc failed"):
            toolchain.compile_cubin(kernel.name, compiler.emit(kernel).source, name, None)
        return
    # In this process, since another would import TVM again.
    with workers.running_jobs_with(lambda work, jobs: ((job, work(*job)) for job in jobs)):
        (compiled,) = compiler.compile_all([(kernel, architecture)]).compiled.values()
    (tmp_path / "kernel.cubin").write_bytes(compiled.image)
    command = [toolchain.find_tool("nvdisasm"), "--print-code", tmp_path / "kernel.cubin"]
    listing = subprocess.check_output(command, text=True)
    assert re.search(rf"\.target\s+{name}\n", listing)
    counts = {code: len(re.findall(rf"\s{code}\.", listing)) for code in toolchain.OPCODES}
    assert {code: toolchain.count_instructions(compiled.image, code) for code in counts} == counts
    required = kernel.required_instruction(compiled.module, name)
    assert [code for code in counts if counts[code]] == [required]
    has_four_bits = bool(re.search(r"MMA\S*\.S4", listing))
    assert has_four_bits == (
        support(format, name).status == "native" and format.activation == "int4"
    )


def test_a_spill_fails_the_build():
    with pytest.raises(
        BuildError, match=r"(?s)big for sm_90a spills.* [1-9]\d* bytes spill stores"
    ):
        toolchain.compile_cubin("big", SPILLING, "sm_90a", None)


@pytest.mark.parametrize("instruction", toolchain.OPCODES)
def test_a_missing_matrix_instruction_fails_the_build(instruction):
    source = compiler.emit(programs.parse("gather_16_16")).source
    with pytest.raises(BuildError, match=f"lacks the matrix instruction {instruction}: fix"):
        toolchain.compile_cubin("gather", source, "sm_90a", instruction)


def test_a_compiler_error_names_the_kernel():
    with pytest.raises(BuildError, match=r"(?s)nvcc failed on broken for sm_80.*nonsense"):
        toolchain.compile_cubin("broken", "nonsense x;", "sm_80", None)


@pytest.mark.slow
def test_the_release_catalog_compiles():
    catalog = load_catalog(DEFAULT_CATALOG.with_name("release.toml"))
    units = set(units_of(lineups_of(catalog, read_database(DEFAULT_DATABASE))))
    assert compiler.compile_all(units).compiled.keys() == units


def test_a_cubin_does_not_depend_on_its_temporary_folder():
    source = """static __device__ __noinline__ int twice(int x) { return 2 * x; }
    namespace { __device__ int state; }
    extern "C" __global__ void kernel(int* y) { *y = twice(state++); }"""
    first, second = (toolchain.compile_cubin("kernel", source, "sm_80", None) for _ in range(2))
    assert b"_GLOBAL__N_" in first
    assert first == second


def test_the_environment_cannot_add_compiler_flags(monkeypatch):
    source = 'extern "C" __global__ void kernel(int* y) { *y = 1; }'
    plain = toolchain.compile_cubin("kernel", source, "sm_80", None)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    assert toolchain.compile_cubin("kernel", source, "sm_80", None) == plain
