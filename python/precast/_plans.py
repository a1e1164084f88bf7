"""Opens kernel packs, and makes one native plan for each kind of weight."""

from __future__ import annotations

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precast import _native

DTYPE_CODES = {"float16": 1, "bfloat16": 2, "float32": 3}  # precast_dtype in precast.h


@dataclass(frozen=True)
class WeightKind:
    dtype: str
    group_size: int | None
    activation: str
    n: int
    k: int
    group_offset: int = 0
    batch_invariant: bool = False
    dependent_launch: bool = False

    @classmethod
    def of_format(cls, name: str, n: int, k: int) -> WeightKind:
        """From a format's name in a pack, such as `int4_g128_bfloat16`."""
        dtype, grouping, activation = name.split("_")
        return cls(dtype, None if grouping == "channel" else int(grouping[1:]), activation, n, k)


class Pack:
    def __init__(self, path: Path | None = None) -> None:
        self.native = _native.Pack(None if path is None else os.fsencode(path))

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        return dict(json.loads(self.native.description()))

    def plan(
        self, kind: WeightKind, ordinal: int, schedule: str | None = None, split: int = 1
    ) -> _native.Plan:
        """With a `schedule`, the plan runs that one at every M."""
        sizes = (kind.n, kind.k, kind.group_size or 0, kind.group_offset)
        activation = DTYPE_CODES[kind.activation]
        options = kind.batch_invariant | kind.dependent_launch << 1  # precast_option in precast.h
        return _native.Plan(
            self.native, kind.dtype, *sizes, activation, ordinal, options, schedule, split
        )


@functools.cache
def built_in_pack() -> Pack:
    return Pack()


@functools.lru_cache(maxsize=1024)
def shared_plan(kind: WeightKind, ordinal: int) -> _native.Plan:
    return built_in_pack().plan(kind, ordinal)
