"""Opens a GGUF file, and the other parts of its model if it is split."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

import numpy as np
from gguf import Keys
from numpy.typing import NDArray

from precast._spec.errors import InputError
from precast.checkpoints._files import GGUF_PART_NAME
from precast.checkpoints._gguf.header import Header, Value
from precast.checkpoints._tensors import stamp_of


class GgufFile:
    """A file's header. Tensors are read on demand, and no handle or mapping is kept open."""

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, stamp_of(path)
        with self._opened() as file:
            self.header = Header(path, file)

    def read(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes, as a new array."""
        tensor = self.header.tensors[name]
        data = np.empty(tensor.size, np.uint8)
        with self._opened() as file:
            file.seek(self.header.data_start + tensor.offset)
            if file.readinto(data.data) != tensor.size or stamp_of(self.path) != self._stamp:
                raise InputError(f"{self.path} has changed since it was opened: load it again")
        return data

    def read_list(self, key: str) -> list[Value]:
        with self._opened() as file:
            items = self.header.read_array(key, self.path, file)
        if stamp_of(self.path) != self._stamp:
            raise InputError(f"{self.path} has changed since it was opened: load it again")
        return items

    def split_setting(self, key: str) -> int:
        value = self.header.metadata.get(key, 0)
        if type(value) is not int:
            raise InputError(f"{self.path} is damaged ({key} is no integer): download it again")
        return value

    @contextmanager
    def _opened(self) -> Iterator[BufferedReader]:
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}") from error


def open_parts(path: Path) -> list[GgufFile]:
    """All the files of the model that `path` is any part of, in order."""
    given = GgufFile(path)
    count = given.split_setting(Keys.Split.LLM_KV_SPLIT_COUNT)
    if count <= 1:  # merging leaves a count of 0
        return [given]
    match = GGUF_PART_NAME.fullmatch(path.name)
    if match is None or int(match["count"]) != count or not 1 <= int(match["number"]) <= count:
        raise InputError(
            f"{path} is one of {count} parts, but its name does not lead to the others: "
            f"give them back their names, such as model-00001-of-{count:05}.gguf"
        )
    parts = []
    for index in range(count):
        part_path = path.with_name(f"{match['stem']}-{index + 1:05}{match['end']}")
        if not part_path.exists():
            raise InputError(
                f"{part_path} is missing: download all {count} parts of the model into that folder"
            )
        part = given if part_path == path else GgufFile(part_path)
        place = Keys.Split.LLM_KV_SPLIT_NO, Keys.Split.LLM_KV_SPLIT_COUNT
        if tuple(map(part.split_setting, place)) != (index, count):
            raise InputError(
                f"{part_path} is not part {index + 1} of {count}, as its name says: "
                "download it again"
            )
        parts.append(part)
    _check_one_model(parts)
    return parts


def _check_one_model(parts: list[GgufFile]) -> None:
    names = [name for part in parts for name in part.header.tensors]
    totals = {part.split_setting(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT) for part in parts}
    if totals != {len(names)} or len(set(names)) != len(names):
        raise InputError(
            f"the parts of {parts[0].path} do not hold each of its tensors once, so they come "
            "from different models or splits: download them all again"
        )
