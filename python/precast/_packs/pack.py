"""Opens kernel packs, and makes one native plan for each kind of weight."""

from __future__ import annotations

import functools
import json
import os
import struct
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precast import _driver, _native
from precast._packs.tuned import Results, Subject, results_in_use
from precast._spec import pack_version_1
from precast._spec.dtypes import ACTIVATION_TYPES, DTYPE_CODES
from precast._spec.errors import PackError, UnsupportedError
from precast._spec.operator_table import Operator, encode_operators, read_operators
from precast._spec.rows import Reader
from precast._spec.weight_types import KERNEL_WEIGHT_TYPES

BUILT_IN = "built-in"  # the name of the wheel's own pack
_BATCH_INVARIANT, _DEPENDENT_LAUNCH = 1, 2  # precast_option in precast.h

_DESCRIBED = ("cuda", "architectures", "kernels", "formats", "families")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, struct.error)

_READING_RESULTS = threading.Lock()

Family = dict[str, Any]  # from a pack's description


@dataclass(frozen=True)
class WeightKind:
    """precast_weight_desc in precast.h."""

    dtype: str
    group_size: int | None
    activation: str
    n: int
    k: int
    group_offset: int = 0
    block_rows: int = 1
    activation_group_size: int | None = None
    ordered_columns: int = 0
    integer_sums: bool = False  # whether the weight's scales allow integer results
    batch_invariant: bool = False
    dependent_launch: bool = False

    def desc(self, ordinal: int) -> dict[str, Any]:
        """The struct's fields, for the GPU of this ordinal."""
        options = _BATCH_INVARIANT if self.batch_invariant else 0
        if self.dependent_launch:
            options |= _DEPENDENT_LAUNCH
        return {name: value or 0 for name, value in vars(self).items()} | {
            "activation": DTYPE_CODES[self.activation],
            "device": ordinal,
            "options": options,
        }


@dataclass(frozen=True, slots=True)
class Site:
    """Where one kind of weight is multiplied: a GPU, and the kernels that are loaded on it."""

    plan: _native.Plan
    ordinal: int
    pack: Pack


def name_of(path: Path) -> str:
    """A wheel with a distribution name of its own installs NAME.own.pack."""
    return path.stem.removesuffix(".own")


class Pack:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.native = _native.Pack(None if path is None else os.fsencode(path))
        self.name = BUILT_IN if path is None else name_of(Path(path))
        self.label = "the built-in kernel pack" if path is None else f"the kernel pack {path}"
        self._tuned: dict[tuple[str, int], Results] = {}  # by a GPU's name and SMs
        if self.native.format_version() == 1:
            with self._reading("its routines"):
                self.operators = pack_version_1.operators_of(self.description)
                self.native.add_operators(encode_operators(self.operators))

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """The builder's account of the pack."""
        with self._reading("its description"):
            description = dict(json.loads(self.native.description()))
            if missing := [key for key in _DESCRIBED if key not in description]:
                raise self._damaged(f"its description lacks `{missing[0]}`")
            for format in description["formats"].values():
                self._require_known("weight type", format["weight"], KERNEL_WEIGHT_TYPES)
                self._require_known("activation type", format["activation"], ACTIVATION_TYPES)
        return description

    @functools.cached_property
    def operators(self) -> tuple[Operator, ...]:
        with self._reading("its operators"):
            return read_operators(Reader(self.native.operator_table()))

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        """The index has passed its checksum, so only a faulty writer leaves a part malformed."""
        try:
            yield
        except PackError:
            raise
        except _MALFORMED:
            raise self._damaged(f"{part} cannot be read") from None

    def _require_known(self, noun: str, name: str, known: Container[str]) -> None:
        if name not in known:
            raise PackError(
                f"{self.label} is from a newer precast-build, since it has the {noun} {name!r}, "
                f"which precast {_native.version} does not know: upgrade precast, or build the "
                "pack without it"
            )

    def kind(self, format: str, n: int, k: int) -> WeightKind:
        """A weight in one of the pack's formats, such as `int4_g128_bfloat16`."""
        facts = self.description["formats"][format]
        return WeightKind(
            facts["weight"],
            facts["group_size"] or None,
            facts["activation"],
            n,
            k,
            block_rows=facts["block_rows"],
            activation_group_size=facts["activation_group_size"] or None,
        )

    def serves(self, kind: WeightKind, ordinal: int) -> bool:
        try:
            self.resolve(kind, ordinal)
        except UnsupportedError:
            return False
        return True

    def family(self, kind: WeightKind, ordinal: int) -> Family:
        """The family whose kernels would run this weight on that GPU."""
        architecture, name = self._served_format(kind, ordinal)
        families: list[Family] = self.description["families"]
        for family in families:
            if family["architecture"] == architecture and name in family["serves"]:
                return family
        raise self._damaged(f"its description lacks the family of {kind.dtype} weights")

    def lists(self, kind: WeightKind, ordinal: int) -> bool:
        """Whether its catalog has the weight's shape, in the format that would serve it."""
        _, name = self._served_format(kind, ordinal)
        return any(
            name in matmul["formats"] and [kind.n, kind.k] in matmul["shapes"]
            for matmul in self.description.get("matmuls", ())
        )

    def resolve(self, kind: WeightKind, ordinal: int) -> tuple[str, int, int]:
        """The architecture, group size and block rows that would serve the weight."""
        return _native.resolve(self.native, kind.desc(ordinal))

    def _served_format(self, kind: WeightKind, ordinal: int) -> tuple[str, str | None]:
        """The names of the architecture and of the format."""
        architecture, group_size, block_rows = self.resolve(kind, ordinal)
        served = {"weight": kind.dtype, "group_size": group_size, "block_rows": block_rows}
        served["activation"] = kind.activation
        served["activation_group_size"] = kind.activation_group_size or 0
        formats = self.description["formats"].items()
        names = (name for name, facts in formats if facts.items() >= served.items())
        return architecture, next(names, None)

    def _damaged(self, what: str) -> PackError:
        return PackError(f"{self.label} is damaged ({what}): copy or build it again")

    def plan(
        self, kind: WeightKind, ordinal: int, schedule: str | None = None, split: int = 1
    ) -> _native.Plan:
        """With a `schedule`, the plan runs that one at every M, even if it has failed."""
        winners = [] if schedule else self._tuned_winners(kind, ordinal)
        failed = [] if schedule else self.failed_schedules(kind, ordinal)
        desc = kind.desc(ordinal)
        return _native.Plan(self.native, desc, kind.integer_sums, schedule, split, winners, failed)

    def tuned(self, device: _driver.Device) -> Results:
        """What `precast tune` has found. It is read once, so a process keeps to its choices."""
        model = device.name, device.processors
        with _READING_RESULTS:
            if model not in self._tuned:
                self._tuned[model] = results_in_use(self, device)
        return self._tuned[model]

    def failed_schedules(self, kind: WeightKind, ordinal: int) -> list[str]:
        """Those of the weight's family that have failed in `precast tune`, at any size."""
        if not (failures := self.tuned(_driver.device(ordinal)).failures):
            return []
        subject = self._subject(kind, ordinal)
        return [kernel.name for kernel in failures if kernel.subject == subject]

    def _tuned_winners(self, kind: WeightKind, ordinal: int) -> list[tuple[int, str, int]]:
        winners = self.tuned(_driver.device(ordinal)).winners
        shape = kind.n, kind.ordered_columns or kind.k
        if not (found := [problem for problem in winners if problem.shape == shape]):
            return []
        subject = self._subject(kind, ordinal)
        return [
            (problem.batch, winners[problem]["schedule"], winners[problem]["split"])
            for problem in found
            if problem.subject == subject
        ]

    def _subject(self, kind: WeightKind, ordinal: int) -> Subject:
        family = self.family(kind, ordinal)
        return Subject(family["architecture"], family["format"], None)


@functools.cache
def built_in_pack() -> Pack:
    return Pack()


@functools.lru_cache(maxsize=1024)
def shared_site(pack: Pack, kind: WeightKind, ordinal: int) -> Site:
    return Site(pack.plan(kind, ordinal), ordinal, pack)
