"""The CPU in catalogs and packs, and the linker of its images."""

import io

import pytest
from elftools.elf.elffile import ELFFile

from precast_build.commands import cli
from precast_build.core import compiler
from precast_build.core.errors import BuildError
from precast_build.operators.cpu.formats import Format
from precast_build.operators.cpu.programs import PlainProgram, ProductProgram
from precast_build.operators.cpu.schedules import usual_schedule
from precast_build.packing.catalog import load_catalog, render_catalog
from precast_build.spec import cpu
from precast_build.targets.cpu import linker, lowering
from precast_build.targets.cpu.architectures import INSTRUCTION_SETS

BUILT_IN = '[[operator]]\nkind = "cpu"\n'
MATMUL = '[[operator]]\nkind = "matmul"\nformats = "int4_g128"\nshapes = [64, 128]\n'


def catalog_of(folder, architectures, tables):
    path = folder / "catalog.toml"
    path.write_text(f"version = 1\narchitectures = {architectures}\n{tables}")
    return load_catalog(path)


@pytest.mark.parametrize("machine", cpu.MACHINES)
def test_cpu_stands_for_the_machine_s_instruction_sets(tmp_path, monkeypatch, machine):
    catalog = catalog_of(tmp_path, ["cpu", "sm_80"], BUILT_IN + MATMUL)
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert [target.name for target in catalog.targets] == ["sm_80", *cpu.MACHINES[machine]]
    monkeypatch.setenv("PRECAST_MACHINE", "aarch64")
    assert [target.name for target in catalog.targets] == ["sm_80", "neon"]
    monkeypatch.setenv("PRECAST_MACHINE", "arm")
    with pytest.raises(BuildError, match="PRECAST_MACHINE is 'arm': use x86_64 or aarch64"):
        _ = catalog.targets
    (tmp_path / "again.toml").write_text(render_catalog(catalog))
    assert load_catalog(tmp_path / "again.toml") == catalog


@pytest.mark.parametrize(
    ("architectures", "tables", "message"),
    [
        (["sm_80", "avx2"], MATMUL, 'no table has kernels for "avx2"; remove it, or add a table'),
        (["cpu"], BUILT_IN + '[[operator]]\nkind = "rope"\n', "has kernels only for GPUs; add one"),
        (["sm_80"], BUILT_IN, 'add "cpu" here'),
    ],
)
def test_nothing_is_listed_in_vain(tmp_path, architectures, tables, message):
    with pytest.raises(BuildError, match=rf"catalog.toml:2: architectures: .*{message}"):
        catalog_of(tmp_path, architectures, tables)


@pytest.mark.parametrize(
    ("name", "inputs", "intrinsic"),
    [
        ("avx512", "int8", "x86.avx512.vpdpbusd"),
        ("avx512", "bfloat16", "x86.avx512bf16.dpbf16ps"),
        ("avx2", "int8", "x86.avx2.pmadd.ub.sw"),
        ("neon", "int8", "aarch64.neon.sdot"),
    ],
)
def test_a_product_has_its_instruction_and_the_same_bytes_each_time(name, inputs, intrinsic):
    target = INSTRUCTION_SETS[name]
    format = Format(target, "int4", inputs)
    program = ProductProgram(format, usual_schedule(format))
    module = program.emit()
    assert f"@llvm.{intrinsic}" in module.source
    assert module == program.emit()
    assert program.compile(module, target) == program.compile(module, target)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_the_linker_refuses_what_the_runtime_cannot_give(name):
    source = compiler.emit(PlainProgram(INSTRUCTION_SETS[name], cpu.PLACE)).source
    code = lowering.object_code(source)
    assert ELFFile(io.BytesIO(code)).get_machine_arch() == ("AArch64" if name == "neon" else "x64")
    for addition, message in [
        ("declare void @exit()\ndefine void @f() {\ncall void @exit()\nret void\n}", "calls exit"),
        ("@counter = global i32 1", "an image is read-only"),
    ]:
        with pytest.raises(BuildError, match=message):
            linker.link("mine", lowering.object_code(f"{source}\n{addition}\n"))


def test_emit_shows_a_kernel(tmp_path, capsys):
    catalog_of(tmp_path, ["neon"], BUILT_IN)
    assert (
        cli.main(["emit", "neon_place_queries", "--catalog", str(tmp_path / "catalog.toml")]) == 0
    )
    assert 'target triple = "aarch64' in capsys.readouterr().out
