"""Takes a model file apart, and puts it together again with right checksums."""

from typing import NamedTuple

from precast_build.commands.compiling.writer import with_header
from precast_build.spec.model_file import HEADER, Index
from precast_build.spec.rows import Reader


class Parts(NamedTuple):
    index: Index
    pack: bytes
    constants: bytes

    def content(self):
        return with_header(self.index) + self.pack + self.constants


def read_model(path):
    content = path.read_bytes()
    start = HEADER.size + HEADER.unpack_from(content)[-1]
    index = Reader(content[HEADER.size : start]).decode(Index)
    end = start + index.pack.size
    return Parts(index, content[start:end], content[end:])


def edited(row, path, value):
    """The row with another value at a path such as "stages.0.reads"."""
    key, _, rest = path.partition(".")
    if not key.isdecimal():
        return row._replace(**{key: edited(getattr(row, key), rest, value) if rest else value})
    at = int(key)
    return (*row[:at], edited(row[at], rest, value) if rest else value, *row[at + 1 :])
