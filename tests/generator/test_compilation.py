"""Every template becomes plain CUDA, and machine code for each architecture that it serves."""

import re
import subprocess

import pytest

from precast_build.architectures import ARCHITECTURES
from precast_build.build import plan_families
from precast_build.catalog import load_catalog
from precast_build.emit import compiler, toolchain
from precast_build.errors import BuildError
from precast_build.kernels import kernel as kernels
from precast_build.kernels.schedule import Schedule, SharedMemory, why_illegal
from precast_build.problem import FORMATS, Format
from precast_build.tune import space
from support import SMALL_CATALOG
from support.tuning import FORMAT

SMALL_KERNELS = {
    kernel
    for family in plan_families(load_catalog(SMALL_CATALOG), [])
    for kernel, _ in family.targets()
}
SCHEDULES = sorted({s for a in ARCHITECTURES.values() for s in space.schedules(FORMAT, a, "basic")})
TEMPLATES = [(a.name, template) for a in ARCHITECTURES.values() for template in a.templates]
ONE_OF_EACH = {
    (kernel.role, kernel.schedule and kernel.schedule.template): kernel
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
    templates = {kernel.schedule.template for kernel in SMALL_KERNELS if kernel.schedule}
    assert templates == {template for _, template in TEMPLATES}


@pytest.mark.parametrize("kernel", ONE_OF_EACH.values(), ids=lambda kernel: kernel.name)
def test_emission_repeats_and_needs_no_tvm_header(kernel):
    from precast_build.emit.lowering import lower

    emitted = compiler.emit(kernel)  # by another process, when the wheel was built
    assert lower(kernel) == lower(kernel) == (emitted.source, emitted.launch)
    headers = re.findall(r'#\s*include\s*[<"](.*)[>"]', emitted.source)
    assert [name for name in headers if re.search("tvm|tirx|dlpack|dmlc", name)] == []
    assert (
        len(re.findall(rf"__global__ [^;]*\b{emitted.launch.symbol}\([^;]*{{", emitted.source)) == 1
    )
    if schedule := kernel.schedule:
        assert emitted.launch.threads == schedule.threads
        assert emitted.launch.shared_bytes == SharedMemory(kernel.format, schedule).total


@pytest.mark.parametrize(("architecture", "template"), TEMPLATES)
def test_instructions_are_counted_as_nvdisasm_counts_them(architecture, template, tmp_path):
    legal = (s for s in SCHEDULES if not why_illegal(FORMAT, s, ARCHITECTURES[architecture]))
    kernel = kernels.matmul(FORMAT, next(s for s in legal if s.template == template))
    (compiled,) = compiler.compile_all([(kernel, architecture)]).values()
    (tmp_path / "kernel.cubin").write_bytes(compiled.cubin)
    command = [toolchain.find_tool("nvdisasm"), "--print-code", tmp_path / "kernel.cubin"]
    listing = subprocess.check_output(command, text=True)
    assert re.search(rf"\.target\s+{architecture}\n", listing)
    counts = {name: len(re.findall(rf"\s{name}\.", listing)) for name in toolchain.OPCODES}
    assert {name: toolchain.count_instructions(compiled.cubin, name) for name in counts} == counts
    assert [name for name in counts if counts[name]] == [kernel.matrix_instruction]


def test_a_spill_fails_the_build():
    with pytest.raises(
        BuildError, match=r"(?s)big for sm_90a spills.* [1-9]\d* bytes spill stores"
    ):
        toolchain.compile_cubin("big", SPILLING, "sm_90a", None)


@pytest.mark.parametrize("instruction", toolchain.OPCODES)
def test_a_missing_matrix_instruction_fails_the_build(instruction):
    source = compiler.emit(kernels.GATHER).source
    with pytest.raises(BuildError, match=f"lacks the matrix instruction {instruction}: fix"):
        toolchain.compile_cubin("gather", source, "sm_90a", instruction)


def test_a_compiler_error_names_the_kernel():
    with pytest.raises(BuildError, match=r"(?s)nvcc failed on broken for sm_80.*nonsense"):
        toolchain.compile_cubin("broken", "nonsense x;", "sm_80", None)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_basic_schedules_of_every_format_compile(architecture):
    targets = {
        (kernels.matmul(format, schedule), architecture.name)
        for format in FORMATS.values()
        for schedule in space.schedules(format, architecture, "basic")
    }
    assert compiler.compile_all(targets).keys() == targets


def test_the_environment_cannot_add_compiler_flags(monkeypatch):
    source = 'extern "C" __global__ void kernel(int* y) { *y = 1; }'
    plain = toolchain.compile_cubin("kernel", source, "sm_80", None)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    assert toolchain.compile_cubin("kernel", source, "sm_80", None) == plain


@pytest.mark.parametrize(
    "schedule", ["mma_m16_n32x1_slices4_stages2", "wgmma_m64_n16x8_slices1_stages4"]
)
def test_templates_allow_a_scale_for_every_16_columns(schedule):
    target = kernels.matmul(Format("uint4", 16, "float16"), Schedule.parse(schedule)), "sm_90a"
    cubin = compiler.compile_all([target])[target].cubin
    assert toolchain.count_instructions(cubin, target[0].matrix_instruction) >= 8
