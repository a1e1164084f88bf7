"""A variant: one way to compute an operator, as plain data."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from precast_build.core.cache import digest
from precast_build.core.program import Module, Program
from precast_build.spec.expression import Expression, combine
from precast_build.targets.cuda.architectures import Architecture

HASH_DIGITS = 16


class Call(NamedTuple):
    """One launch of one of a variant's programs."""

    program: Program
    launch: int  # among the program's
    # Postfix for the names in the launch's expressions. One that is not here is the signature's.
    values: tuple[tuple[str, str], ...] = ()
    is_spread: bool = True  # as for a step of the pack


class Script(NamedTuple):
    """Launches that each wait for the kernel before them, so that all may start early."""

    calls: tuple[Call, ...]
    scratch: str = "0"  # postfix: bytes
    dependent: str = "1"  # postfix: 0 for a call that wants ordinary launches


@dataclass(frozen=True)
class Variant:
    name: str  # unique in its request, and the same in every build, since records hold it
    source: str  # what made it, such as cutlass
    unfit: str  # postfix over the case: 0 when the variant can run it
    cost: str  # postfix over the case and `processors`: modelled nanoseconds
    programs: tuple[Program, ...] = ()  # launched in order
    constants: tuple[tuple[str, int], ...] = ()  # further names in the programs' expressions
    group: str = ""  # shared by variants that differ only in how they split K
    copy_cost: str = "0"  # postfix: the nanoseconds of laying the weight out for it
    is_optional: bool = True  # whether a build may go on without it
    needs: str = ""  # `unfit` in words, such as `n % 8 == 0`, for a caller whom no variant fits
    # Without a model of its time, `cost` only ranks it for the builder. A call then takes the
    # variant that was chosen for the nearest case.
    has_model: bool = True
    # If its kernels run more than once or on each other's results, this replaces their order.
    script: Script | None = None

    def source_hash(self, modules: Sequence[Module]) -> str:
        """A hash of all that decides its speed but the compiler, given its programs' modules."""
        parts: list[Any] = [[asdict(module) for module in modules], self.constants]
        if self.script:
            parts.append([(c.program.name, c.launch, c.values) for c in self.script.calls])
        return digest(json.dumps(parts))[:HASH_DIGITS]


def cluster_processors(architecture: Architecture, blocks: int) -> Any:
    """An expression for the SMs that clusters of this many blocks can fill."""
    share = Expression("processors") * architecture.usable_processors(blocks)
    return combine("max", share // architecture.processors, 1)
