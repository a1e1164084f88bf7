"""A pack's JSON description may be wrong, or from a later release, under a right checksum."""

import json
import re

import pytest

from precast import PackError
from precast._inventory import print_pack
from precast._packs.pack import Pack
from precast_build.packing.build import build_pack
from support import tuning
from support.pack_files import described, description_of, with_text
from support.routine_packs import LINEAR, routine, write_pack


@pytest.fixture(scope="module")
def pack():
    return build_pack(tuning.catalog(), [])


@pytest.mark.parametrize(
    "text", [b"", b"{", b"\xff", b"{}\0", b"[]", b"1" * 9999, b"[" * 10**6], ids=lambda t: t[:4]
)
def test_text_that_is_no_description(pack, tmp_path, text):
    (tmp_path / "odd.pack").write_bytes(with_text(pack, text))
    with pytest.raises(PackError, match=r"odd.pack is damaged .*: copy or build it again"):
        Pack(tmp_path / "odd.pack").description  # noqa: B018


@pytest.mark.parametrize("name", ["int4", "bfloat16"])
def test_a_type_from_a_later_release_is_refused_by_name(pack, tmp_path, name):
    text = json.dumps(description_of(pack))
    text = re.sub(rf'"{name}\b', '"novel', text)
    (tmp_path / "later.pack").write_bytes(with_text(pack, text.encode()))
    with pytest.raises(PackError, match=r"later.pack is from a newer .*'novel'.*upgrade precast"):
        Pack(tmp_path / "later.pack").description  # noqa: B018


def test_an_operands_type_from_a_later_release_is_refused_by_name(tmp_path):
    path = write_pack(tmp_path / "later.pack", routine(LINEAR | {"dtype": "novel"}))
    with pytest.raises(PackError, match=r"later.pack is from a newer .*'novel'.*upgrade precast"):
        Pack(path)


def test_a_packs_text_cannot_steer_a_terminal(tmp_path, capsys):
    path = write_pack(tmp_path / "odd.pack", routine(LINEAR, name="a\x1b[2Jb"))
    path.write_bytes(described(path.read_bytes(), cuda="13.0\x1b[2J"))
    print_pack("title", Pack(path))
    printed = capsys.readouterr().out
    assert printed.count("[2J") == 2 and printed.replace("\n", "").isprintable()
