"""The operators that a pack holds, and their bindings."""

from __future__ import annotations

import functools
import json
import math
import threading
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from precast import _native
from precast._driver import Device
from precast._packs.pack import Pack, WeightKind
from precast._packs.tuned import Kernel, subject_of
from precast._spec import experts
from precast._spec.capabilities import runs_on
from precast._spec.expression import evaluate, names_in
from precast._spec.operator_table import Matmul, Operator, Record, Variant
from precast._spec.routines import PRECISION
from precast._spec.signature import OUTPUT, Signature

Sizes = Mapping[str, int]

_LISTING = threading.Lock()


class Decision(NamedTuple):
    """What a call runs."""

    variant: Variant
    origin: str  # measured, inherited or modelled
    record: Record | None
    workspace_bytes: int


@dataclass(frozen=True, eq=False)
class PackedOperator:
    """A row of a pack's table of operators."""

    pack: Pack
    number: int
    row: Operator

    @property
    def signature(self) -> Signature:
        return self.row.signature

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """Its kind and its attributes as results name them, apart from its `precision`."""
        recorded = json.loads(self.row.recorded_as).items()
        return {"kind": self.signature.kind} | {k: v for k, v in recorded if k not in PRECISION}

    @functools.cached_property
    def precision(self) -> dict[str, Any]:
        """Those of the attributes `float32` and `fast_math` that it has."""
        return {k: v for k, v in json.loads(self.row.recorded_as).items() if k in PRECISION}

    def variant_number(self, name: str) -> int:
        return [variant.name for variant in self.row.variants].index(name)

    def tuned_records(self, device: Device) -> list[Record]:
        """The winners of `precast tune`, which tunes no row but those of experts."""
        if self.signature.kind != experts.KIND:
            return []
        subject = subject_of(self.row)
        return [
            Record(
                device=device.name,
                processors=device.processors,
                sizes=self.signature.in_order(self.signature.sizes_of(line["case"])),
                variant=self.variant_number(line["variant"]),
                is_current=True,
            )
            for problem, line in self.pack.tuned(device).winners.items()
            if problem.subject == subject
        ]

    def failed_variants(self, device: Device) -> list[int]:
        """The numbers of those that would run a kernel which has failed in `precast tune`."""
        if not (results := self.pack.tuned(device)).failures:
            return []

        @functools.cache
        def has_failed(matmul: Matmul) -> bool:
            kind = WeightKind(matmul.weight, None, matmul.activation, n=1, k=1)
            return matmul.schedule in self.pack.failed_schedules(kind, device.ordinal)

        def is_ruled_out(variant: Variant) -> bool:
            if self.signature.kind == experts.KIND:
                return results.rules_out(Kernel(subject_of(self.row), variant.name))
            return any(has_failed(step.matmul) for step in variant.steps if step.matmul)

        return [number for number, item in enumerate(self.row.variants) if is_ruled_out(item)]

    def fits(self, variant: Variant, sizes: Sizes) -> bool:
        """For a variant that any GPU, scalars and addresses suit alike."""
        return evaluate(variant.unfit, {**sizes, "processors": 1}) == 0

    def distance_to_catalog(self, sizes: Sizes) -> float:
        """1 if its catalog lists the sizes, and infinite unless only those that vary differ."""
        return min((self._distance(sizes, case) for case in self.row.cases), default=math.inf)

    def _distance(self, sizes: Sizes, case: tuple[int, ...]) -> float:
        distance = 1.0
        for size, listed in zip(self.signature.sizes, case, strict=True):
            value = sizes.get(size.name, listed)
            if size.varies:
                distance *= max(value, listed, 1) / max(min(value, listed), 1)
            elif value != listed:
                return math.inf
        return distance


class Binding(_native.Binding):
    """An operator with its kernels chosen and loaded, for some sizes on one GPU or the CPU.

    With `pinned` it runs only the variant of that number. csrc/runtime/core/binding.h explains the
    other options.
    """

    def __init__(
        self,
        operator: PackedOperator,
        device: Device | None,
        sizes: Sizes,
        *,
        pinned: int | None = None,
        offers_prepared: bool = False,
        is_flat: bool = False,
    ) -> None:
        self.operator = operator
        self._tuned: list[Record] = []
        failed: list[int] = []
        if device is not None and pinned is None:
            self._tuned, failed = operator.tuned_records(device), operator.failed_variants(device)
        super().__init__(
            operator.pack.native,
            operator.number,
            parameters_of([operator.signature]),
            _native.CPU if device is None else device.ordinal,
            dict(sizes),
            pinned,
            offers_prepared,
            is_flat,
            [(record.sizes, record.variant) for record in self._tuned],
            failed,
        )

    def decision(self, values: list[Any] | None = None) -> Decision | None:
        """None for a call that writes nothing. `values` may be left out if every size is bound."""
        if (found := self.decide(values)) is None:
            return None
        row, (variant, origin, record, workspace_bytes) = self.operator.row, found
        winner = None if record is None else (*row.records, *self._tuned)[record]
        return Decision(row.variants[variant], origin, winner, workspace_bytes)


def parameters_of(
    signatures: Iterable[Signature], open_sizes: Collection[str] = (), lifted: Collection[str] = ()
) -> _native.Parameters:
    """For signatures whose parameters have the same names. `open_sizes` vary between calls.

    An operand among `lifted` may lack its first axis, which then has the size 1.
    """
    alike = list(signatures)
    operands = []
    for same in zip(*(signature.operands for signature in alike), strict=True):
        varying_axes = -1
        for operand in same:
            axes = enumerate(map(names_in, operand.shape))
            varying_axes &= sum(1 << axis for axis, names in axes if {*names} & {*open_sizes})
        name, is_output = same[0].name, same[0].role == OUTPUT
        lifted_rank = len(same[0].shape) - 1 if name in lifted else -1
        operands.append((name, is_output, varying_axes, lifted_rank))
    scalars = [(scalar.name, scalar.dtype.startswith("float")) for scalar in alike[0].scalars]
    return _native.Parameters(operands, scalars)


def all_operators(pack: Pack) -> tuple[PackedOperator, ...]:
    """In the order of its table, with those for the runtime's own use."""
    with _LISTING:  # They are compared by identity, so threads must not each make their own.
        return _listed(pack)


@functools.cache
def _listed(pack: Pack) -> tuple[PackedOperator, ...]:
    return tuple(PackedOperator(pack, number, row) for number, row in enumerate(pack.operators))


@functools.cache
def operators_for(pack: Pack, device: Device) -> tuple[PackedOperator, ...]:
    """Of each signature, the row for the newest architecture that this GPU runs."""
    runnable = [
        item
        for item in all_operators(pack)
        if runs_on(item.row.capability, item.row.is_exact, device.capability)
    ]
    best_last = sorted(runnable, key=lambda item: (item.row.is_exact, item.row.capability))
    return tuple({item.signature: item for item in best_last}.values())


def public(operators: Iterable[PackedOperator]) -> list[PackedOperator]:
    return [operator for operator in operators if operator.signature.is_public]
