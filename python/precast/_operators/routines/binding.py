"""Binds a routine to a case for the torch.compile backend, which can lay weights out."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from precast import _native
from precast._driver import Device
from precast._operators.routines.copying import Copier, copier_for
from precast._operators.routines.finding import allowed_routines, usual_form
from precast._operators.routines.operands import Case, operand_names, operands_of
from precast._operators.routines.precision import EXACT, Precision
from precast._packs.operators import Binding, Decision, PackedOperator
from precast._packs.pack import Pack, WeightKind
from precast._spec.copies import is_dear
from precast._spec.dtypes import OPERAND_BYTES
from precast._spec.errors import UnsupportedError
from precast._spec.expression import evaluate
from precast._spec.operator_table import Matmul
from precast._spec.signature import LARGEST_INT32

_ALIGNMENT = 256


@dataclass(frozen=True)
class WeightLayout:
    """A matmul family's prepared weight, and after it any bias, in the result's type."""

    key: Hashable
    plan: _native.Plan
    source_bytes: int  # of the weight before it is laid out
    bias_offset: int
    bias_bytes: int

    def size(self, with_bias: bool) -> int:
        return self.bias_offset + with_bias * self.bias_bytes

    def prepare(self, weight: int, target: int, stream: int) -> None:
        self.plan.prepare({"codes": weight}, 0, target, stream)


@dataclass(frozen=True)
class Bound:
    """`binding.run` takes an array or an address for each of `names`, and None for a None."""

    binding: Binding
    decision: Decision
    names: tuple[str | None, ...]  # as `operand_names` gives them
    layout: WeightLayout | None = None  # if set, the weight and the bias are in such a copy
    copier: Copier | None = None  # for a caller that keeps no copies, if the pack has one


def choose_among(
    packs: Sequence[Pack],
    key: str,
    case: Case,
    device: Device,
    precision: Precision = EXACT,
    *,
    keeps_copies: bool = True,
) -> Bound | None:
    """Like `choose`, from the first pack in order of precedence that can run the case.

    `key` is an identity's. The operands are those of that identity, however a pack spells it.
    """
    usual_key, own_order = usual_form(json.loads(key))
    for routine in allowed_routines(packs, usual_key, case, device, precision):
        if bound := choose(routine, case, device, keeps_copies=keeps_copies):
            pairs = zip(usual_form(routine.identity)[1], own_order, strict=True)
            renamed = {f"input{theirs}": f"input{ours}" for theirs, ours in pairs}
            return replace(bound, names=tuple(n and renamed.get(n, n) for n in bound.names))
    return None


def choose(
    routine: PackedOperator, case: Case, device: Device, *, keeps_copies: bool = True
) -> Bound | None:
    """The dispatcher's choice, or None if no variant can run the case.

    Unless the caller `keeps_copies` of weights, the time of laying one out counts too.
    """
    shapes = [operand.shape for operand in operands_of(routine.identity, case).values()]
    if not all(min(shape) > 0 and math.prod(shape) <= LARGEST_INT32 for shape in shapes):
        return None
    try:
        bound = bind(routine, case, device)
    except UnsupportedError:
        return None
    if keeps_copies:
        return bound
    copier = copier_for(routine.pack, device)
    if bound.layout is not None:
        with suppress(UnsupportedError):  # Its catalog may have asked for templates alone.
            bound = _with_copies_counted(bound, routine, case, device, copier)
    return replace(bound, copier=copier)


def _with_copies_counted(
    copying: Bound, routine: PackedOperator, case: Case, device: Device, copier: Copier | None
) -> Bound:
    """The better of `copying`, and of the best variant that reads the weight where it lies."""
    if copier is None:  # Laying a weight out then takes several slow launches.
        return bind(routine, case, device, offers_prepared=False)
    values = routine.signature.sizes_of(case) | {"processors": device.processors}
    variant = copying.decision.variant
    cost, copy_cost = evaluate(variant.cost, values), evaluate(variant.copy_cost, values)
    if not is_dear(copy_cost, cost):
        return copying
    in_place = bind(routine, case, device, offers_prepared=False)
    saves_time = evaluate(in_place.decision.variant.cost, values) < cost + copy_cost
    return in_place if saves_time else copying


def bind(
    routine: PackedOperator,
    case: Case,
    device: Device,
    pinned: int | None = None,
    offers_prepared: bool = True,
) -> Bound:
    """Raises UnsupportedError if no variant, or not the `pinned` one, can run the case."""
    sizes = routine.signature.sizes_of(case)
    binding = Binding(
        routine, device, sizes, pinned=pinned, offers_prepared=offers_prepared, is_flat=True
    )
    decision = binding.decision()
    assert decision is not None  # No case is empty.
    layout = None
    for matmul in filter(None, (step.matmul for step in decision.variant.steps)):
        layout = _layout_of(routine.pack, matmul, sizes["n"], sizes["k"], device.ordinal)
    return Bound(binding, decision, tuple(operand_names(routine.signature, case)), layout)


@functools.lru_cache(maxsize=1024)
def _layout_of(pack: Pack, matmul: Matmul, n: int, k: int, ordinal: int) -> WeightLayout:
    kind = WeightKind(matmul.weight, None, matmul.activation, n, k)
    plan = pack.plan(kind, ordinal, matmul.schedule, matmul.split)
    bias_offset = -(-plan.prepared_bytes() // _ALIGNMENT) * _ALIGNMENT
    key, element_bytes = (pack.native.checksum(), kind, ordinal), OPERAND_BYTES[kind.activation]
    return WeightLayout(key, plan, n * k * element_bytes, bias_offset, n * element_bytes)
