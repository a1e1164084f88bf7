"""A C program that is built from nothing but the wheel's header and library."""

import os
import subprocess
from pathlib import Path

import pytest

from precast_build.kernels.layout import Layout
from support.machine import HOPPER
from support.tuning import FORMAT

CODES, SCALES, PREPARED, X, Y, WORKSPACE = (index << 40 for index in range(1, 7))
INPUT_ERROR, UNSUPPORTED_ERROR, DRIVER_ERROR, PACK_ERROR = 1, 2, 3, 4


@pytest.fixture(scope="module")
def program(package, tmp_path_factory):
    path, library = tmp_path_factory.mktemp("c") / "program", package / "lib"
    command = [os.environ.get("CC", "cc"), "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    command += [Path(__file__).with_name("c_program.c"), "-I", package / "include", "-o", path]
    subprocess.run([*command, "-L", library, "-lprecast", f"-Wl,-rpath,{library}"], check=True)
    return path


@pytest.mark.parametrize(("n", "k", "m"), [(100, 256, 3), (262144, 8192, 1), (2**20, 2**14, 300)])
def test_it_prepares_and_multiplies(machine, program, n, k, m):
    result = machine.run(program, n, k, m)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"{Layout(FORMAT).total_bytes(n, k)} 0\n"
    *preparation, product = launches = machine.launches()
    assert {launch.stream for launch in launches} == {7}
    assert preparation[-1].values("codes", "scales", "weight") == (CODES, SCALES, PREPARED)
    product.assert_follows_facts(
        **{"M": m, "N": n, "K": k, "split": product.cluster, "processors": HOPPER.processors},
        **{"x": X, "x_stride": k, "y": Y, "y_stride": n, "weight": PREPARED},
    )


def test_it_is_told_what_workspace_to_bring(machine, program):
    workspace_bytes = int(machine.run(program, 100, 250, 3).stdout.split()[1])
    gather, product = machine.launches()[-2:]
    assert workspace_bytes == 3 * 256 * 2
    assert gather.values("x", "y", "y_stride") == (X, WORKSPACE, 256)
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
        ((100, 250, 3, "null"), INPUT_ERROR, "desc is null"),
        ((100, 250, 3, "zeros"), INPUT_ERROR, "pass codes, scales and no zeros"),
        ((100, 250, 3, "alignment"), INPUT_ERROR, "prepared is null or unaligned"),
        ((100, 250, 3, "small workspace"), INPUT_ERROR, "has 1535 bytes: pass the 1536"),
        ((100, 250, 3, "shared workspace"), INPUT_ERROR, "workspace overlaps an argument"),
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
