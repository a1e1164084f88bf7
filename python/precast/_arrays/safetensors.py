"""Reads and writes safetensors files.

The safetensors package cannot give NumPy the 8-bit float types, and it refuses a truncated file
as a whole, without saying which tensors are lost. The files written here hold a checksum of each
tensor in their metadata, which other readers pass over.
"""

import io
import json
import math
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import BFLOAT16, E4M3, E5M2, E8M0
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.files import replacing

DTYPES: dict[str, np.dtype[Any]] = {
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(np.bool_),
    "BF16": BFLOAT16,
    "F8_E4M3": E4M3,
    "F8_E5M2": E5M2,
    "F8_E8M0": E8M0,
}

_LENGTH = struct.Struct("<Q")
_LARGEST_HEADER = 100_000_000  # the format's own limit
_CHECKSUMS_KEY = "precast_checksums"


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


def as_path(path: object) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"path is a {type(path).__name__}: pass a str or a pathlib.Path")
    # Absolute, because a lazy reader may outlive the working directory.
    return Path(os.path.expanduser(os.fsdecode(path))).absolute()  # noqa: PTH111 (never raises)


class SafetensorsFile:
    """A file's header. Tensors are read on demand, and no handle or mapping is kept open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self._stamp = _stamp(file.fileno())
                lead = file.read(_LENGTH.size)
                length = _LENGTH.unpack(lead.ljust(_LENGTH.size, b"\0"))[0]
                if length > _LARGEST_HEADER:
                    cause = "a Git LFS pointer" if lead == b"version " else "not a safetensors file"
                    raise InputError(f"{path} is {cause}: download the real file")
                text = file.read(length)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}") from error
        if len(lead) < _LENGTH.size or len(text) < length:
            raise InputError(f"{path} is truncated inside its header: download it again")
        self._data_start = _LENGTH.size + length
        try:
            header = json.loads(text)
            self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
            self.entries = {name: _parse_entry(entry) for name, entry in header.items()}
            self._checksums = dict(json.loads(self.metadata.get(_CHECKSUMS_KEY, "{}")))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} has a damaged header ({error}): download it again") from error

    def read(self, name: str) -> NDArray[Any]:
        """A tensor, as a new array."""
        entry = self.entries[name]
        with self._opened_at(name) as file:
            data = np.empty(entry.stop - entry.start, np.uint8)
            self._fill(data, file)
        if name in self._checksums and self._checksums[name] != _checksum(entry, data):
            raise InputError(
                f"{self.path} is damaged: {name} does not match its checksum. "
                "Copy or save the file again"
            )
        return data.view(DTYPES[entry.dtype]).reshape(entry.shape)

    def has_checksum(self, name: str) -> bool:
        return name in self._checksums

    def read_part(self, name: str, offset: int, into: NDArray[np.uint8]) -> None:
        """Some of a tensor's bytes, which no checksum can vouch for."""
        with self._opened_at(name) as file:
            file.seek(offset, os.SEEK_CUR)
            self._fill(into, file)

    @contextmanager
    def _opened_at(self, name: str) -> Iterator[io.BufferedReader]:
        entry = self.entries[name]
        if entry.dtype not in DTYPES:
            raise UnsupportedError(f"{name} has the type {entry.dtype}, which is not supported")
        size = entry.stop - entry.start
        if size != math.prod(entry.shape) * DTYPES[entry.dtype].itemsize:
            raise InputError(
                f"{self.path} is damaged: {name} is {entry.dtype} {list(entry.shape)}, "
                f"but has {size} bytes"
            )
        try:
            with self.path.open("rb") as file:
                stamp = _stamp(file.fileno())
                if stamp[0] < self._data_start + entry.stop:
                    raise InputError(
                        f"{self.path} is truncated: it has {stamp[0]} bytes, but {name} ends at "
                        f"byte {self._data_start + entry.stop}. Download it again"
                    )
                if stamp != self._stamp:
                    raise self._changed()
                file.seek(self._data_start + entry.start)
                yield file
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}") from error

    def _fill(self, data: NDArray[np.uint8], file: io.BufferedReader) -> None:
        if file.readinto(data.data) != data.nbytes:
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(f"{self.path} has changed since it was opened: load it again")


def write_safetensors(
    path: Path, tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]
) -> None:
    """A failure leaves an earlier file of that name as it was."""
    try:
        with replacing(path) as file:
            write_tensors(file, tensors, metadata)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error


def write_tensors(
    file: BinaryIO, tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]
) -> None:
    """Writes the content of a safetensors file, from start to end."""
    type_names = {dtype: name for name, dtype in DTYPES.items()}
    # With the widest types first, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    entries, checksums, start = {}, {}, 0
    for name, array in ordered:
        entry = Entry(type_names[array.dtype], array.shape, start, start + array.nbytes)
        span = [entry.start, entry.stop]
        entries[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": span}
        checksums[name] = _checksum(entry, _bytes_of(array))
        start = entry.stop
    header = {"__metadata__": {**metadata, _CHECKSUMS_KEY: json.dumps(checksums)}, **entries}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(_LENGTH.pack(len(text)) + text)
    for _, array in ordered:
        file.write(_bytes_of(array).data)


def _parse_entry(entry: dict[str, Any]) -> Entry:
    start, stop = entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (start, stop, *entry["shape"])):
        raise ValueError("a size or an offset is not a whole number")
    return Entry(str(entry["dtype"]), tuple(entry["shape"]), start, stop)


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _checksum(entry: Entry, data: NDArray[np.uint8]) -> int:
    """The CRC-32 of a tensor's type and shape, written as `F16[2, 3]`, and then of its bytes."""
    return zlib.crc32(data.data, zlib.crc32(f"{entry.dtype}{list(entry.shape)}".encode()))


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
