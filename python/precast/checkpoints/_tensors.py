"""Finds each tensor of a checkpoint in its file, and reads it with its type and shape checked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import untouched_zeros
from precast._arrays.safetensors import Entry, SafetensorsFile
from precast._spec.errors import InputError
from precast._weights.parts import check_finite
from precast.checkpoints._arrangements import Arrangement, portable_rows, portable_shape
from precast.checkpoints._files import INDEX_SUFFIX, read_index, weight_files

FLOATS = ("F16", "BF16", "F32")
FP8 = ("F8_E4M3", "F8_E5M2")


class TensorSource(ABC):
    """Named tensors, wherever they are kept."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    @abstractmethod
    def entry(self, name: str) -> Entry: ...

    @abstractmethod
    def read(self, name: str) -> NDArray[Any]:
        """An array that the caller may write to."""

    def codes(self, name: str, arrangement: Arrangement, k: int, bits: int) -> NDArray[np.uint8]:
        """A matrix's codes as portable rows. A source may keep them on a GPU instead, and give
        zeros of the same shape, so a reader passes the result on to `Parts` and never reads it.
        """
        return portable_rows(self.read(name), arrangement, k, bits)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def starting_with(self, prefix: str) -> list[str]:
        names = self._sorted_names
        stop = start = bisect_left(names, prefix)
        while stop < len(names) and names[stop].startswith(prefix):
            stop += 1
        return names[start:stop]

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._names)

    def layers_with(self, *suffixes: str) -> set[str]:
        """The stems of the names that end in one of `suffixes`."""
        return {
            name.removesuffix(suffix)
            for name in self._names
            for suffix in suffixes
            if name.endswith(suffix)
        }

    def layers_with_weight(self, dtypes: Collection[str]) -> Iterator[tuple[str, Entry]]:
        """The layers whose `weight` is a matrix or a stack of one of these types."""
        for layer in self.layers_with(".weight"):
            try:
                entry = self.entry(f"{layer}.weight")
            except InputError:
                continue  # a damaged shard is reported when one of its layers is read
            if entry.dtype in dtypes and len(entry.shape) >= 2:
                yield layer, entry


class WithoutCodes(TensorSource):
    """Another source's tensors with zeros for their codes, to try a scheme on a layer cheaply."""

    def __init__(self, source: TensorSource) -> None:
        super().__init__(source._names)
        self._source = source

    def entry(self, name: str) -> Entry:
        return self._source.entry(name)

    def read(self, name: str) -> NDArray[Any]:
        return self._source.read(name)

    def codes(self, name: str, arrangement: Arrangement, k: int, bits: int) -> NDArray[np.uint8]:
        return untouched_zeros(portable_shape(self.entry(name).shape, arrangement, k, bits))


class Tensors(TensorSource):
    """Every tensor of a checkpoint, as its files were when this was made.

    An index says which shards to open, and their headers say what they hold. A damaged shard is
    reported only when one of the tensors that the index puts in it is needed.
    """

    def __init__(self, folder: Path, path: Path, base_name: object) -> None:
        self._files: dict[Path, SafetensorsFile] = {}
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        self._damage: dict[Path, str] = {}
        self._homes: dict[str, Path] = {}
        super().__init__(self._homes)
        for source in weight_files(folder, path, base_name):
            if source.name.endswith(INDEX_SUFFIX):
                self._add_index(source)
            else:
                for name in self._open(source).entries:
                    self._add(name, source)

    def entry(self, name: str) -> Entry:
        if name not in self._homes:
            raise InputError(f"the tensor {name} is missing: check that the config fits the files")
        home = self._homes[name]
        if home in self._damage:
            raise InputError(self._damage[home])
        if name not in self._files[home].entries:
            raise InputError(
                f"the index puts {name} in {home}, which does not hold it: "
                "download the model again, or remove the index if it is an earlier model's"
            )
        return self._files[home].entries[name]

    def read(self, name: str) -> NDArray[Any]:
        with self._file_of(name) as file:
            return file.read(name)

    def can_read_parts(self, name: str) -> bool:
        """Reading a tensor in parts would pass over its checksum."""
        self.entry(name)
        return not self._files[self._homes[name]].has_checksum(name)

    def read_part(self, name: str, offset: int, into: NDArray[np.uint8]) -> None:
        with self._file_of(name) as file:
            file.read_part(name, offset, into)

    def sound_entries(self) -> dict[str, Entry]:
        """Those of the files that could be opened."""
        return {name: item for file in self._files.values() for name, item in file.entries.items()}

    @contextmanager
    def _file_of(self, name: str) -> Iterator[SafetensorsFile]:
        self.entry(name)
        home = self._homes[name]
        yield self._files[home]
        if stamp_of(home) != self._stamps[home]:
            raise InputError(f"{home} has changed since it was opened: load it again")

    def _open(self, path: Path) -> SafetensorsFile:
        self._stamps[path] = stamp_of(path)
        self._files[path] = SafetensorsFile(path)
        return self._files[path]

    def _add(self, name: str, home: Path) -> None:
        if self._homes.setdefault(name, home) != home:
            raise InputError(
                f"{name} is in both {self._homes[name]} and {home}: "
                "remove the stale file, or pass the path of the one to read"
            )

    def _add_index(self, index: Path) -> None:
        listed = read_index(index)
        shards = sorted(set(listed.values()))
        for shard in shards:
            try:
                self._open(shard)
            except InputError as error:
                self._damage[shard] = str(error)
        if all(shard in self._damage for shard in shards):
            raise InputError(
                f"no shard of {index} can be read, so it may be an earlier model's. "
                f"{self._damage[shards[0]]}"
            )
        held = [(name, s) for s in shards if s in self._files for name in self._files[s].entries]
        agreed = {name for name, shard in held if listed.get(name) == shard}
        for name, shard in held:
            if name not in agreed or listed[name] == shard:  # the index settles duplicates
                self._add(name, shard)
        for name, shard in listed.items():
            # An index often lists a weight that was tied or quantised after it was written.
            if shard in self._damage or not name.endswith(".weight"):
                self._homes.setdefault(name, shard)


@dataclass(frozen=True)
class Layer:
    """The tensors whose names are `name` and a suffix."""

    name: str
    tensors: TensorSource

    def has(self, suffix: str) -> bool:
        return self.name + suffix in self.tensors

    def all_tensors(self) -> list[str]:
        """The full names of the tensors that the files keep under this layer's name."""
        is_bare_parameter = self.has("") or self.has("_blocks")
        separators = "._" if is_bare_parameter else "."
        return [name for s in separators for name in self.tensors.starting_with(self.name + s)]

    def check_absent(self, suffix: str, kind: str) -> None:
        """For a tensor that only other kinds of weight in the same format have."""
        if self.has(suffix):
            raise InputError(
                f"it has a {self._label(suffix)}, which the config's {kind} weights lack: "
                "check that the config fits the files"
            )

    def one_of(self, *suffixes: str) -> str:
        """The spelling that this layer uses for a tensor, or else the usual one."""
        found = [suffix for suffix in suffixes if self.has(suffix)]
        if len(found) > 1:
            raise InputError(f"it has both {found[0]} and {found[1]}: remove the stale one")
        return (found or suffixes)[0]

    def entry(self, suffix: str) -> Entry:
        return self.tensors.entry(self.name + suffix)

    def shape(self, suffix: str, ranks: Collection[int] = (2,)) -> tuple[int, ...]:
        shape = self.entry(suffix).shape
        if len(shape) not in ranks or 0 in shape:
            axes = " or ".join(map(str, ranks))
            raise InputError(
                f"{self._label(suffix)} has shape {list(shape)}, but needs {axes} axes, none empty"
            )
        return shape

    def read(
        self,
        suffix: str,
        dtypes: Collection[str],
        shape: Sequence[int] | None = None,
        because: str = "the config and the other tensors",
    ) -> NDArray[Any]:
        """A tensor that passes `check`, in the shape that was asked for."""
        self.check(suffix, dtypes, shape, because)
        array = self.tensors.read(self.name + suffix)
        return array if shape is None else array.reshape(shape)

    def codes(self, suffix: str, arrangement: Arrangement, k: int, bits: int) -> NDArray[np.uint8]:
        """See `TensorSource.codes`. The tensor has passed `check`."""
        return self.tensors.codes(self.name + suffix, arrangement, k, bits)

    def check(
        self,
        suffix: str,
        dtypes: Collection[str],
        shape: Sequence[int] | None = None,
        because: str = "the config and the other tensors",
    ) -> None:
        """The tensor must have one of these types, and this shape but for axes of length 1."""
        entry, label = self.entry(suffix), self._label(suffix)
        if entry.dtype not in dtypes:
            raise InputError(
                f"{label} is {entry.dtype}, but the config's format needs {' or '.join(dtypes)}"
            )
        if shape is not None and _squeezed(entry.shape) != _squeezed(shape):
            raise InputError(
                f"{label} has shape {list(entry.shape)}, but {because} call for {list(shape)}: "
                "check that the config fits the files"
            )

    def factor(
        self, suffix: str, shape: Sequence[int] = (), *, divides: bool = False
    ) -> NDArray[np.float32]:
        """A scale for a whole matrix, as a multiplier."""
        scale = self.read(suffix, FLOATS, shape).astype(np.float32)
        check_finite(scale, self._label(suffix))
        return reciprocal(scale, self._label(suffix)) if divides else scale

    def _label(self, suffix: str) -> str:
        return suffix[1:] if suffix.startswith(".") else self.name.rpartition(".")[2] + suffix


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def reciprocal(scales: NDArray[Any], name: str) -> NDArray[np.float32]:
    """Scales that divide, as multipliers."""
    check_finite(scales, name)
    with np.errstate(divide="ignore", over="ignore"):
        factors = np.asarray(np.float32(1) / scales.astype(np.float32))
    check_finite(factors, f"1 / {name}")
    return factors


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """What changes when a file is written or replaced, even by a copy that keeps its date."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
