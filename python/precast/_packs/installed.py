"""Finds the kernel packs that data-only wheels have installed. docs/packs.md has the rules."""

from __future__ import annotations

import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from precast import _driver
from precast._packs.pack import BUILT_IN, Pack, built_in_pack, name_of
from precast._spec.errors import InputError, PackError
from precast._spec.pack_files import PACK_FOLDER, PACK_SUFFIX


class Found(NamedTuple):
    packs: tuple[Pack, ...]  # by name
    refusals: dict[Path, str]  # each with its cause and its fix


@functools.cache
def installed_packs() -> Found:
    """The packs on `sys.path`, where the first of one name hides the others, as with modules.

    It opens no driver.
    """
    packs, refusals, paths = [], {}, dict[str, Path]()
    # Not through importlib.metadata, whose import alone would slow the first call.
    for folder in (Path(entry, PACK_FOLDER) for entry in sys.path if isinstance(entry, str)):
        try:
            for path in _pack_files(folder):
                paths.setdefault(path.stem, path)
        except OSError as error:
            refusals[folder] = f"cannot list {folder} ({error.strerror}): check its permissions"
    for _, path in sorted(paths.items()):
        try:
            packs.append(_open(path))
        except PackError as error:
            refusals[path] = str(error)
    return Found(tuple(packs), refusals)


def loadable_packs() -> Found:
    """The installed packs, without those that the driver is too old for."""
    installed, refusals = installed_packs()
    packs, refusals = [], dict(refusals)
    for pack in installed:
        if refusal := driver_refusal(pack):
            refusals[Path(pack.path or "")] = refusal
        else:
            packs.append(pack)
    return Found(tuple(packs), refusals)


def driver_refusal(pack: Pack) -> str | None:
    """Why the driver cannot load the pack's kernels, if it cannot."""
    built, driver = pack.description["cuda"], _driver.cuda_version()
    if pack.path is None or _major(built) <= _major(driver):
        return None
    return (
        f"{pack.label} was built with CUDA {built}, and the driver is for CUDA {driver}: "
        "update the driver, or build the pack with an older compiler"
    )


def known_packs() -> tuple[Pack, ...]:
    """The installed packs, and then the built-in one. This opens no driver."""
    return *installed_packs().packs, built_in_pack()


def named_pack(name: str) -> Pack:
    """Anything but the name of the built-in pack or of an installed one is a path."""
    packs = [pack for pack in known_packs() if pack.name == name]
    if len(packs) > 1:
        paths = " or ".join(str(pack.path) for pack in packs)
        raise InputError(f"two installed packs are named {name!r}: give the path {paths}")
    if packs:
        return packs[0]
    refusals = {name_of(path): reason for path, reason in installed_packs().refusals.items()}
    if name in refusals:
        raise PackError(refusals[name])
    if Path(name).name == Path(name).stem and not Path(name).exists():
        names = ", ".join([BUILT_IN, *(pack.name for pack in installed_packs().packs), *refusals])
        raise InputError(f"no pack is named {name!r}: use {names}, or a file's path")
    path = Path(name)
    if not path.is_file():
        return Pack(path)  # which says what is wrong
    status = path.stat()
    return _pack_file(path, (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=64)
def _pack_file(path: Path, version: tuple[int, ...]) -> Pack:
    """A file is opened once for each `version` of it, since loaded kernels are never unloaded."""
    return Pack(path)


@functools.cache
def serving_packs() -> tuple[Pack, ...]:
    """The loadable packs. Each of the others gets one warning."""
    packs, refusals = loadable_packs()
    for reason in refusals.values():
        warnings.warn(f"{reason}. Precast carries on without it", RuntimeWarning, stacklevel=2)
    return packs


def precedence(packs: Sequence[Pack], distance: Callable[[Pack], float]) -> list[Pack]:
    """`packs` ends with the built-in one. `distance` is from a problem to a pack's catalog.

    An installed pack goes before the built-in one only for what its catalog lists, so that a pack
    for one model leaves the others as they were.
    """

    def rank(pack: Pack) -> tuple[float, bool]:
        gap, is_built_in = distance(pack), pack is packs[-1]
        if gap < math.inf:  # Its catalog lists the problem, so an installed pack wins a tie.
            return gap, is_built_in
        return gap, not is_built_in  # Among the other packs, the built-in one is first.

    return sorted(packs, key=rank) if len(packs) > 1 else list(packs)


def _pack_files(folder: Path) -> Iterator[Path]:
    if os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises if a parent cannot be searched
        yield from (path.absolute() for path in folder.iterdir() if path.suffix == PACK_SUFFIX)


def _open(path: Path) -> Pack:
    if not path.name.isprintable():
        raise PackError(f"the kernel pack {str(path)!r} has an unprintable name: rename it")
    if not os.path.isfile(path):  # noqa: PTH113 - likewise. Reading a pipe might never end
        raise PackError(f"the kernel pack {path} is not a file: remove it, or install it again")
    pack = Pack(path)
    pack.description  # noqa: B018 - damage must show now, while another pack can still serve
    pack.native.verify()
    return pack


def _major(release: str) -> int:
    return int(release.partition(".")[0])
