"""What the three kinds of kernel have in common, and the knobs and conditions of any of them."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from precast_build.core.errors import BuildError
from precast_build.operators.case import Case
from precast_build.operators.custom.declaration import Declaration, places_in
from precast_build.operators.custom.expressions import (
    Condition,
    filled,
    is_constant,
    joined,
    read_condition,
    read_number,
)
from precast_build.operators.custom.names import Values, described, integers_of
from precast_build.operators.variant import Variant
from precast_build.targets.cpu.architectures import InstructionSet
from precast_build.targets.cuda.architectures import Architecture

MOST_CONDITIONS = 32


class Kernel(ABC):
    """The source of a user's operator. Nothing here emits, compiles or runs it."""

    @property
    @abstractmethod
    def code(self) -> Sequence[str]:
        """All that tells it from another kernel, or from another version of itself."""

    @abstractmethod
    def variants(self, case: Case, architecture: Architecture) -> list[Variant]:
        """The variants that may serve the case, whether or not they fit it."""

    def general(self, architecture: Architecture) -> list[Variant]:
        """Further variants, for sizes outside the cases."""
        return []

    def plain(self) -> Variant | None:
        """The variant that can stand in for a reference."""
        return None

    @property
    def runs_on_cpu(self) -> bool:
        return False

    def for_cpu(self, instructions: InstructionSet) -> list[Variant]:
        """The first serves wherever no record names another."""
        raise NotImplementedError


@dataclass(frozen=True)
class Setting:
    """One value for each knob, and what follows from them."""

    knobs: Values
    conditions: tuple[Condition, ...]
    scratch: str  # postfix

    def fits(self, values: Mapping[str, int], key: str) -> bool:
        """Whether a call with these values meets its conditions. `key` is its table's place."""
        return all(filled(c.unfit, values, f"{key}.requires") == "0" for c in self.conditions)


def knob_scope(combinations: Sequence[Values]) -> dict[str, str]:
    """The knobs whose every value is a whole number."""
    numbers = [integers_of(knobs) for knobs in combinations]
    return {name: name for name in numbers[0] if all(name in row for row in numbers)}


def read_settings(
    table: Mapping[str, object], declared: Declaration, combinations: Sequence[Values]
) -> list[Setting]:
    """The combinations of knobs that `requires` does not rule out for every call."""
    key, knobs = declared.key, knob_scope(combinations)
    addresses = {operand.name: operand.name for operand in declared.signature.operands}
    written = places_in(table.get("requires", []), f"{key}.requires")
    if len(written) > MOST_CONDITIONS:
        raise BuildError(f"{key}.requires: the limit is {MOST_CONDITIONS} conditions; use fewer")
    scope = declared.call_scope() | addresses | knobs
    required = {place: read_condition(item, place, scope) for item, place in written}
    scope = declared.size_scope() | knobs | {"processors": "processors"}
    scratch = read_number(table.get("scratch", 0), f"{key}.scratch", scope)

    settings = []
    for combination in combinations:
        values = integers_of(combination)
        conditions = open_conditions(
            Condition(item.words, filled(item.unfit, values, place))
            for place, item in required.items()
        )
        if conditions is not None:
            own_scratch = filled(scratch, values, f"{key}.scratch")
            settings.append(Setting(combination, conditions, own_scratch))
    for case, place in declared.cases.items():
        _check_case(settings, declared, case, place, required.values())
    return settings


def open_conditions(conditions: Iterable[Condition]) -> tuple[Condition, ...] | None:
    """The conditions that depend on a call, or None if any of the others is false."""
    found = []
    for condition in conditions:
        if not is_constant(condition.unfit):
            found.append(condition)
        elif condition.unfit != "0":
            return None
    return tuple(found)


def restricted(variant: Variant, setting: Setting) -> Variant:
    """The variant with the setting's conditions before its own."""
    words = [condition.words for condition in setting.conditions]
    if len(words) + bool(variant.needs) > 1:
        words = [f"({text})" if " or " in text else text for text in words]
    needs = " and ".join(filter(None, [*words, variant.needs]))
    named = re.findall(r"\w+", " ".join(words))
    if knobs := tuple(item for item in setting.knobs if item[0] in named):
        needs += f", where {described(knobs)}"
    terms = [condition.unfit for condition in setting.conditions]
    terms += [] if variant.unfit == "0" else [variant.unfit]
    return replace(variant, unfit=joined("max", terms, empty="0"), needs=needs)


def _check_case(
    settings: Sequence[Setting],
    declared: Declaration,
    case: Case,
    place: str,
    required: Iterable[Condition],
) -> None:
    values, key = declared.values_at(case), declared.key
    for setting in settings:
        if setting.fits(values, key):
            scratch = filled(setting.scratch, values | {"processors": 1}, f"{key}.scratch")
            if int(scratch) < 0:
                raise BuildError(f"{key}.scratch: it is negative at {described(case.entries)}")
            return
    words = " and ".join(f"`{condition.words}`" for condition in required)
    raise BuildError(
        f"{place}: no variant meets {words} at {described(case.entries + declared.attributes)}; "
        "change the case, the knobs or `requires`"
    )
