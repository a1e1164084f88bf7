"""Pack files that need no compiler, so that tests/gpu can use them too."""

import json
import struct
import zlib
from pathlib import Path

from precast import _native

HEADER = struct.Struct("<8sIIQ")  # magic, version, the index's checksum and its size
_SIZE = struct.Struct("<q")


def description_of(content):
    (size,) = _SIZE.unpack_from(content, HEADER.size)
    return json.loads(content[HEADER.size + _SIZE.size :][:size])


def with_text(content, text):
    """The pack with other bytes for its description, under a right checksum."""
    magic, version, _, size = HEADER.unpack_from(content)
    index, images = content[HEADER.size :][:size], content[HEADER.size + size :]
    index = _SIZE.pack(len(text)) + text + index[_SIZE.size + _SIZE.unpack_from(index)[0] :]
    return HEADER.pack(magic, version, zlib.crc32(index), len(index)) + index + images


def described(content, **changes):
    return with_text(content, json.dumps(description_of(content) | changes).encode())


def flipped(content, offset, bit=0):
    return content[:offset] + bytes([content[offset] ^ 1 << bit]) + content[offset + 1 :]


def built_in_bytes():
    """With the rest of the library after it, which a reader ignores."""
    library = (Path(_native.__file__).parent / "lib" / "libprecast.so").read_bytes()
    pack = _native.Pack(None)
    start = library.index(
        struct.pack("<8sII", b"PRECAST\0", pack.format_version(), pack.checksum())
    )
    return library[start:]


def install(folder, **packs):
    """As pip would, if the folder were site-packages."""
    (folder / "precast_packs").mkdir(parents=True, exist_ok=True)
    for name, content in packs.items():
        (folder / "precast_packs" / f"{name}.pack").write_bytes(content)
    return folder
