"""C and C++ programs that are built from nothing but the wheel's header and library."""

from collections import Counter

import pytest

from precast_build.operators.matmul.layout import Layout
from support.c_programs import compiled
from support.machine import HOPPER
from support.tuning import FORMAT

CODES, SCALES, PREPARED, X, Y, WORKSPACE, ZEROS, OPERAND = (index << 40 for index in range(1, 9))
INPUT_ERROR, UNSUPPORTED_ERROR, DRIVER_ERROR, PACK_ERROR, INTERNAL_ERROR = 1, 2, 3, 4, 5


@pytest.fixture(scope="module")
def program(package, tmp_path_factory):
    return compiled("c_program.c", package, tmp_path_factory)


@pytest.fixture(scope="module")
def preparer(package, tmp_path_factory):
    return compiled("c_prepare.c", package, tmp_path_factory)


@pytest.mark.parametrize(("n", "k", "m"), [(100, 256, 3), (262144, 8192, 1), (2**20, 2**14, 300)])
def test_it_prepares_and_multiplies(machine, program, n, k, m):
    result = machine.run(program, n, k, m)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"{Layout(FORMAT).total_bytes(n, k)} 0\n"
    terms, codes, product = launches = machine.launches()
    assert {launch.stream for launch in launches} == {7}
    assert terms.values("scales", "weight") == (SCALES, PREPARED)
    assert codes.values("codes", "weight") == (CODES, PREPARED)
    product.assert_follows_facts(
        **{"M": m, "N": n, "K": k, "split": product.split, "processors": HOPPER.processors},
        **{"x": X, "x_stride": 2 * k, "y": Y, "y_stride": 2 * n, "y_dtype": 2, "weight": PREPARED},
    )


def test_a_plan_from_after_a_device_reset_works(machine, program):
    plain = machine.run(program, 100, 256, 3), machine.launches()
    result = machine.run(program, 100, 256, 3, "reset")
    assert (result.returncode, result.stderr, machine.launches()) == (0, "", plain[1])


def test_an_epilogue_reaches_the_kernel(machine, program):
    assert machine.run(program, 100, 256, 3, "gated").returncode == 0
    values = machine.launches()[-1].values("epilogue", "operand_kind", "operand", "operand_stride")
    assert values == (4, 2, OPERAND, 200)


@pytest.mark.parametrize("version", ["version 1", "version 2"])
def test_a_program_that_was_built_with_an_older_header(machine, program, version):
    """Its structs end sooner, and whatever follows them must not be read."""
    new = machine.run(program, 100, 250, 3), machine.launches()
    old = machine.run(program, 100, 250, 3, version), machine.launches()
    assert (old[0].returncode, old[0].stdout, old[1]) == (0, new[0].stdout, new[1])
    assert [launch.role for launch in old[1][-2:]] == ["gather", "matmul"]


@pytest.mark.parametrize(
    ("struct", "needed", "whole"), [("desc", 48, 72), ("prepare", 56, 96), ("args", 64, 96)]
)
def test_every_shorter_struct_reads_as_zeros_beyond_its_end(
    machine, program, struct, needed, whole
):
    """This program sets no field after the first `needed` bytes."""
    machine.run(program, 100, 256, 3)
    expected = machine.launches()
    for size in range(8, whole + 1, 8):
        result = machine.run(program, 100, 256, 3, f"short {struct}", size)
        launches = machine.launches()
        assert "struct_size" not in result.stderr
        if size >= needed:
            assert (result.returncode, launches) == (0, expected)
        else:
            assert result.returncode in (0, INPUT_ERROR, UNSUPPORTED_ERROR)  # and never a crash


def test_it_is_told_what_workspace_to_bring(machine, program):
    workspace_bytes = int(machine.run(program, 100, 250, 3).stdout.split()[1])
    gather, product = machine.launches()[-2:]
    assert workspace_bytes == 3 * 256 * 2
    assert gather.values("x", "y", "y_stride") == (X, WORKSPACE, 512)
    assert product.values("x") == (WORKSPACE,)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((0, 250, 3), INPUT_ERROR, "N and K must be from 1 to"),
        ((100, 2**31, 3), INPUT_ERROR, "N and K must be from 1 to"),
        ((100, 250, -1), INPUT_ERROR, "x has a negative size"),
        ((100, 250, 3, "path"), PACK_ERROR, "cannot read the kernel pack absent.pack"),
        ((100, 250, 3, "group"), UNSUPPORTED_ERROR, "no kernels for int4_g48"),
        ((100, 250, 3, "size"), INPUT_ERROR, "desc->struct_size is 0"),
        ((100, 250, 3, "odd size"), INPUT_ERROR, "desc->struct_size is 60"),
        ((100, 250, 3, "long size"), INPUT_ERROR, "desc->struct_size is 80, not 72"),
        ((100, 250, 3, "null"), INPUT_ERROR, "desc is null"),
        ((100, 250, 3, "zeros"), INPUT_ERROR, "zeros is set, but this int4 weight has none"),
        ((100, 250, 3, "alignment"), INPUT_ERROR, "prepared is null or unaligned"),
        ((100, 250, 3, "small workspace"), INPUT_ERROR, "has 1535 bytes: pass the 1536"),
        ((100, 250, 3, "shared workspace"), INPUT_ERROR, "workspace overlaps an argument"),
        ((100, 250, 3, "residual as workspace"), INPUT_ERROR, "workspace overlaps an argument"),
        ((100, 250, 3, "function"), INPUT_ERROR, "epilogue is 7: pass a precast_epilogue"),
        ((100, 250, 3, "two operands"), INPUT_ERROR, "residual and gate are both given"),
    ],
)
def test_a_mistake_gives_a_status_and_a_message(machine, program, arguments, status, message):
    result = machine.run(program, *arguments)
    assert result.returncode == status
    assert message in result.stderr
    assert not {launch.role for launch in machine.launches()} & {"gather", "matmul"}


def test_it_starts_without_a_driver(machine, program, no_driver):
    machine.driver = no_driver
    result = machine.run(program, 100, 256, 3)
    assert result.returncode == DRIVER_ERROR
    assert result.stderr.startswith("no NVIDIA driver was found")


@pytest.mark.parametrize(
    "fields",
    [
        "int4 codes",
        "int4 codes scales group_size=256 group_offset=255 global_scale",
        "uint4f codes scales group_size=128 offsets",
        "uint4f codes scales group_size=128 float_zeros",
        "nf4 codes scales group_size=64 table",
        "mxfp4 codes scales group_size=32 scale_dtype=9",
        "int4 codes scales group_size=32 ordered_columns=288 column_order",
        "fp8_e4m3 codes scales group_size=128 block_rows=64 activation=6 activation_group_size=128",
    ],
)
def test_other_formats_are_prepared(machine, preparer, wide_packs, fields):
    result = machine.run(preparer, wide_packs["sm_90a"], *fields.split())
    assert (result.returncode, result.stderr) == (0, "")
    assert [launch.role for launch in machine.launches()] == ["prepare_terms", "prepare_codes"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("int4 scales", "codes is null, but this int4 weight needs it"),
        ("int4 codes group_size=128", "scales is null, but this int4 weight needs it"),
        ("int4 codes offsets", "offsets is set, but this int4 weight has none"),
        ("int4 codes float_zeros", "float_zeros is set"),
        ("int4 codes table", "table is set"),
        ("int4 codes column_order", "column_order is set"),
        ("int4 codes ordered_columns=256", "column_order is null"),
        ("int4 codes scales scale_dtype=9", "(fp8_e8m0): pass int4's scales as float16, bfloat16"),
        ("mxfp4 codes scales group_size=32", "(float32): pass mxfp4's scales as fp8_e8m0"),
        ("nf4 codes scales group_size=64", "table is null, but this nf4 weight needs it"),
        ("uint4f codes scales group_size=128", "float_zeros or offsets: pass exactly one"),
        ("uint4f codes scales group_size=128 offsets float_zeros", "pass exactly one"),
        ("uint4f codes scales group_size=128 offsets zeros", "zeros is set"),
        ("int4 group_size=-128", "group_size is -128"),
        ("int4 block_rows=-1", "block_rows is -1"),
        ("int4 ordered_columns=255", "ordered_columns is 255: it must be 0, or from K = 256"),
        ("int4 ordered_columns=256 group_size=32 group_offset=1", "beside a column order"),
    ],
)
def test_a_weight_that_contradicts_itself(machine, preparer, wide_packs, fields, message):
    result = machine.run(preparer, wide_packs["sm_90a"], *fields.split())
    assert result.returncode == INPUT_ERROR
    assert message in result.stderr
    assert machine.launches() == []


def test_threads_share_plans_and_keep_their_own_errors(machine, package, tmp_path_factory):
    result = machine.run(compiled("cpp_threads.cc", package, tmp_path_factory), gpus=[HOPPER] * 2)
    assert (result.returncode, result.stderr) == (0, "")
    launches = machine.launches()
    seen = Counter((item.stream, item.device, *item.values("M", "x")) for item in launches)
    assert seen == {
        (thread, device, m, (thread << 40) + 16 * m): 1
        for thread in range(1, 9)
        for device in (0, 1)
        for m in range(1, 51)
    }


def test_no_exception_leaves_it_when_host_memory_runs_out(machine, package, tmp_path_factory):
    result = machine.run(compiled("cpp_no_memory.cc", package, tmp_path_factory))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        *[f"{INTERNAL_ERROR} the host is out of memory: free some, and call again"] * 2,
        "0",
    ]
