"""A damaged model file is refused by its name. test_fuzzing.py mutates one under sanitizers."""

import os
import struct
import zipfile

import pytest

import precast
from precast import InputError, PackError
from support.model_files import edited, read_model
from support.model_graphs import classifier
from support.small_classifier import assert_classifies, images

PROGRAM = "stages.0.programs.0"


@pytest.fixture
def path(model_pack, tmp_path):
    classifier().write(path := tmp_path / "small.precast", model_pack, targets=["cpu"])
    return path


def refusal(path, content=None):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(PackError) as caught:
        precast.load_model(path, "cpu")
    assert str(path) in str(caught.value)
    return str(caught.value)


def places_in(path):
    """All of the header, and some of every other part."""
    size, constants = path.stat().st_size, len(read_model(path).constants)
    return [*range(24), *range(24, 3000, 97), *range(3000, size, 9973)] + [
        size - back for back in range(1, constants, 19)
    ]


def test_a_file_of_any_other_length_is_refused(path):
    content = path.read_bytes()
    for length in places_in(path):
        assert "is damaged" in refusal(path, content[:length])
    assert f"has {len(content) + 1} bytes, and should have" in refusal(path, content + b"\n")


def test_a_changed_bit_anywhere_is_refused(path):
    content = path.read_bytes()
    for at in places_in(path):
        changed = bytearray(content)
        changed[at] ^= 1 << at % 8
        assert "compile it again" in refusal(path, changed)
    assert "the weight logits.bias fails its checksum" in refusal(path, content[:-1] + b"\1")


def test_a_failure_on_a_call_that_is_no_check_is_refused(path):
    parts = read_model(path)
    index = edited(parts.index, f"{PROGRAM}.calls.0.failure", "it fails")
    assert "is no check" in refusal(path, parts._replace(index=index).content())


def test_a_copy_in_text_mode_is_refused(path):
    assert "is damaged" in refusal(path, path.read_bytes().replace(b"\n", b"\r\n"))


def test_a_later_format_asks_for_an_upgrade(path):
    content = path.read_bytes()
    later = content[:8] + struct.pack("<I", 2) + content[12:]
    assert "version 2, and this release reads version 1: upgrade" in refusal(path, later)


def test_other_files_are_named_for_what_they_are(path, model_pack, tmp_path):
    with zipfile.ZipFile(program := tmp_path / "model.pt2", "w") as archive:
        archive.writestr("version", "1")
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "run `precast-build compile` on it" in refusal(program)
    assert "is really a kernel pack" in refusal(path, model_pack)
    assert "git lfs pull" in refusal(path, b"version https://git-lfs.github.com/spec/v1\n")
    assert "No such file" in refusal(tmp_path / "absent.precast")
    assert "a folder, a pipe or a device" in refusal(tmp_path)
    assert "a folder, a pipe or a device" in refusal(pipe)
    for wrong in (None, 3, "a\0b"):
        with pytest.raises(InputError, match=r"pass that of a \.precast file"):
            precast.load_model(wrong, "cpu")


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (f"{PROGRAM}.calls.0.arguments.0.offset", "1", "lies beyond its buffer"),
        (f"{PROGRAM}.calls.0.arguments.0.offset", "-4", "lies beyond its buffer"),
        (f"{PROGRAM}.calls.0.arguments.0.strides", ("25", "1"), "lies beyond its buffer"),
        (f"{PROGRAM}.calls.0.sizes.0.value", "batch 1 +", "lies beyond its buffer"),
        (f"{PROGRAM}.calls.0.sizes.0.value", "depth", "unknown word"),
        (f"{PROGRAM}.calls.0.arguments.0.buffer", 99, "out of range"),
        (f"{PROGRAM}.calls.0.arguments.0.name", "y", "writes what it may only read"),
        (f"{PROGRAM}.calls.0.arguments.1.name", "y", "writes what it may only read"),
        (f"{PROGRAM}.setup.0.arguments.1.buffer", 0, "needs what only a call has"),
        (f"{PROGRAM}.buffers.0.above", (0,), "out of range"),
        (f"{PROGRAM}.buffers.0.dtype", "float16", "has another type"),
        (f"{PROGRAM}.target", "rocm", "newer precast-build, since it has the target 'rocm'"),
        ("dimensions.0.axis", 4, "no input shows"),
        ("stages.0.reads", (1,), "reads what nothing has written"),
        ("stages", (), "no stage writes a result"),
    ],
)
def test_a_fault_under_right_checksums_is_refused(path, place, value, cause):
    parts = read_model(path)
    assert cause in refusal(path, parts._replace(index=edited(parts.index, place, value)).content())


def test_a_loaded_model_needs_its_file_no_longer(path):
    model = precast.load_model(path, "cpu")
    path.write_bytes(b"")
    assert_classifies(model(images(77)), images(77))
