"""The order in which a kernel works out a formula's steps, which both targets share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from precast_build.operators.formula.formula import FLOAT, REDUCTIONS, Formula, Step

_LEAST_INTEGER = -(2**63) + 1  # C cannot spell the very least


def start_of(reduction: Step) -> float:
    if reduction.operation == "sum":
        return 0
    return -math.inf if reduction.type == FLOAT else _LEAST_INTEGER


class Walk(ABC):
    """A step is worked out once in each loop that needs it, unless an outer one has its value."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self._known: ChainMap[str, Any] = ChainMap()

    def name(self, axis: str, value: Any) -> None:
        self._known[axis] = value

    def value(self, name: str | int) -> Any:
        """Of an axis or a window, or of a step by its name or its number."""
        name = f"v{name}" if isinstance(name, int) else name
        if name not in self._known:
            number = int(name[1:])
            step = self.formula.steps[number]
            work = self.reduce if step.operation in REDUCTIONS else self.compute
            self._known[name] = work(number, step)
        return self._known[name]

    def inside(self, axis: str, value: Any) -> Iterator[None]:
        """The body of a `for` over this is that of a loop, whose values end with it."""
        self._known = self._known.new_child({axis: value})
        yield
        self._known = self._known.parents

    def compute_what_rows_share(self) -> None:
        """That includes the reductions of a row, each of which is a pass over it."""
        for number, step in enumerate(self.formula.steps):
            if not self.formula.varies(number) and not any(a[0] == "k" for a in step.axes):
                self.value(number)

    @abstractmethod
    def compute(self, number: int, step: Step) -> Any:
        """Adds the statements of a step that is no reduction, and gives its value."""

    @abstractmethod
    def reduce(self, number: int, step: Step) -> Any:
        """The same for a reduction."""
