"""A damaged pack is refused before any of the damage reaches the driver."""

import random
import shutil
import struct
import zlib

import pytest

from precast import PackError
from precast_build.core.compiler import compile_all
from precast_build.operators.matmul import programs
from precast_build.packing.build import build_pack
from precast_build.spec.pack_index import FORMAT_VERSION, MAGIC
from support import tuning
from support.pack_files import HEADER, flipped
from support.tuning import K, N


@pytest.fixture(scope="module")
def pack():
    return build_pack(tuning.catalog(), [tuning.record()])


@pytest.fixture
def use(process, tmp_path):
    def use(content):
        (tmp_path / "kernels.pack").write_bytes(content)
        return process.choices(tmp_path / "kernels.pack", N, K, [1])

    return use


def test_the_undamaged_pack_works(pack, use):
    assert [choice.origin for choice in use(pack)] == ["measured"]


def test_a_pack_that_is_cut_short(pack, use):
    sizes = random.Random(0).sample(range(len(pack)), 30)
    for size in (0, 7, HEADER.size - 1, HEADER.size, len(pack) - 1, *sizes):
        with pytest.raises(PackError, match=r"kernels.pack is damaged .*: copy or build it again"):
            use(pack[:size])


def test_a_flipped_bit_in_the_header_or_the_index(machine, pack, use):
    generator, index_size = random.Random(0), HEADER.unpack_from(pack)[-1]
    for offset in (*range(HEADER.size), *generator.sample(range(HEADER.size + index_size), 50)):
        with pytest.raises(PackError, match=r"kernels.pack .*copy or build it again"):
            use(flipped(pack, offset, generator.randrange(8)))
    assert machine.calls() == []


def test_an_index_that_ends_early_under_a_right_checksum(pack, use):
    size = HEADER.unpack_from(pack)[-1]
    index, images = pack[HEADER.size : HEADER.size + size], pack[HEADER.size + size :]
    for cut in (0, size - 1, *random.Random(0).sample(range(size), 30)):
        header = HEADER.pack(MAGIC, FORMAT_VERSION, zlib.crc32(index[:cut]), cut)
        with pytest.raises(PackError, match="it ends too soon"):
            use(header + index[:cut] + images)


def test_a_newer_pack(pack, use):
    newer = MAGIC + struct.pack("<I", FORMAT_VERSION + 1) + pack[len(MAGIC) + 4 :]
    message = f"version {FORMAT_VERSION + 1}, .* reads versions 1 to {FORMAT_VERSION}: upgrade"
    with pytest.raises(PackError, match=message):
        use(newer)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), (".", "Is a directory")])
def test_a_path_that_is_no_file(process, tmp_path, name, cause):
    with pytest.raises(PackError, match=f"cannot read the kernel pack .*{cause}.*check the path"):
        process.description(tmp_path / name)


def test_an_endless_file(process):
    with pytest.raises(PackError, match=r"/dev/zero is damaged .it does not start like a pack"):
        process.description("/dev/zero")


def install_damaged(machine, package, damage):
    """A damaged copy of the installed package comes first on the machine's import path."""
    machine.imports.insert(0, machine.folder / "damaged")
    library = shutil.copytree(package, machine.imports[0] / "precast") / "lib" / "libprecast.so"
    library.write_bytes(damage(library.read_bytes()))


@pytest.mark.parametrize(
    "kernel",
    [
        programs.Helpers.of(tuning.FORMAT, tuning.FORMAT).gather,
        programs.matmul(tuning.FORMAT, tuning.SCHEDULES[-1]),
    ],
    ids=["gather", "matmul"],
)
def test_a_flipped_bit_in_a_cubin_of_the_installed_library(machine, package, kernel):
    (compiled,) = compile_all([(kernel, tuning.ARCHITECTURE)]).compiled.values()
    middle = len(compiled.image) // 2
    install_damaged(machine, package, lambda old: flipped(old, old.index(compiled.image) + middle))
    message = f"({kernel.name} fails its checksum): reinstall the precast wheel"
    with pytest.raises(PackError) as raised:
        machine.start().prepare(N, K)
    assert str(raised.value) == f"the built-in kernel pack is damaged {message}"
    result = machine.precast("check")
    assert (result.returncode, result.stderr) == (1, f"precast: {raised.value}\n")
    assert machine.launches() == []


def test_a_flipped_bit_in_the_index_of_the_installed_library(machine, package):
    install_damaged(machine, package, lambda old: flipped(old, old.index(b'"architectures"')))
    with pytest.raises(PackError, match=r"its index fails its checksum\): reinstall"):
        machine.start().prepare(N, K)
