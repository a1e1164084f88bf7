"""Remembers which catalog each pack's wheel came from, so that only that catalog replaces it.

Many catalogs can give one wheel name. A wheel holds no path, so that its bytes repeat on any
machine, and its origin is therefore kept in the cache.
"""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from precast_build.core import cache
from precast_build.core.errors import BuildError
from precast_build.core.outputs import locked
from precast_build.packing import pack_wheel
from precast_build.packing.wheel_facts import WheelFacts


class Origin(NamedTuple):
    catalog: str  # its real path
    title: str  # the pack's name as it was written
    is_named: bool  # whether the command line gave the title

    @classmethod
    def of(cls, catalog: Path, name: str | None, facts: WheelFacts) -> Origin:
        title = name or facts.name or catalog.stem
        return cls(os.path.realpath(catalog), title, is_named=bool(name))

    def is_same_pack(self, other: Origin) -> bool:
        both_named = self.is_named and other.is_named
        return self.title == other.title and (both_named or self.catalog == other.catalog)


def write_own_wheel(pack: bytes, origin: Origin, facts: WheelFacts, folder: Path) -> Path:
    """Writes the wheel, unless it would replace other kernels that came from elsewhere."""
    name, owner = pack_wheel.pack_name(origin.title), origin
    with locked(folder):
        for earlier in pack_wheel.replaced_wheels(name, facts, folder):
            known = _recall(earlier)
            if known and known.is_same_pack(origin):
                continue
            if not pack_wheel.holds(earlier, pack, name, facts):
                source = f"{known.title!r} of {known.catalog}" if known else "an unknown catalog"
                raise BuildError(
                    f"this pack would replace {earlier}, which was made from {source}: "
                    "give it another --name or -o, or delete that wheel"
                )
            owner = known or origin
        wheel = pack_wheel.write_wheel(pack, name, facts, folder)
        cache.write_entry(_entry_of(wheel), json.dumps(owner).encode())
    return wheel


def _recall(wheel: Path) -> Origin | None:
    entry = cache.read_entry(_entry_of(wheel))
    return Origin(*json.loads(entry)) if entry else None


def _entry_of(wheel: Path) -> Path:
    key = hashlib.sha256(os.fsencode(os.path.realpath(wheel)) + wheel.read_bytes()).hexdigest()
    return cache.cache_folder() / "wheels" / f"{key}.json"
