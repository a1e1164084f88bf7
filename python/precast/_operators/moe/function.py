"""The function between a layer's two products."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real

import numpy as np

from precast._operators.matmul.epilogues import Floats, apply_function
from precast._spec.errors import InputError
from precast._spec.experts import FUNCTION_CODES

_WITH_A_SLOPE = ("silu", "swiglustep", "situ")


@dataclass(frozen=True)
class Function:
    """docs/experts.md has each one's formula."""

    name: str = "silu"
    limit: float = math.inf
    slope: float = 1.0
    offset: float = 0.0

    @classmethod
    def checked(
        cls, name: object, limit: object, slope: object, offset: object, is_gated: bool
    ) -> Function:
        if not isinstance(name, str) or name not in FUNCTION_CODES:
            raise InputError(f"function is {name!r}: use one of {', '.join(FUNCTION_CODES)}")
        is_unlimited = limit is None or (isinstance(limit, Real) and limit == math.inf)
        function = cls(
            name,
            math.inf if is_unlimited else _number(limit, "limit", is_positive=True),
            _number(slope, "slope", is_positive=True),
            _number(offset, "offset", is_positive=False),
        )
        if function.slope != 1 and name not in _WITH_A_SLOPE:
            raise InputError(f"{name} has no slope: leave it out, or use silu")
        if function.offset and not is_gated:
            raise InputError("offset is added to the up half, but there is no gate: leave it out")
        return function

    @property
    def scalars(self) -> tuple[int, float, float, float]:
        """As the operator takes them."""
        return FUNCTION_CODES[self.name], self.limit, self.slope, self.offset

    def apply(self, gate: Floats, up: Floats | None) -> Floats:
        """Experts without a gate have only the first operand."""
        with np.errstate(all="ignore"):
            values = self._of_gate(gate)
            return values if up is None else values * (self._of_up(up) + self.offset)

    def _of_gate(self, gate: Floats) -> Floats:
        if self.name == "situ":
            return _softly_within(gate, self.slope) * apply_function("sigmoid", gate)
        if self.name == "swiglustep":
            return np.minimum(gate * apply_function("sigmoid", self.slope * gate), self.limit)
        gate = np.minimum(gate, self.limit)
        if self.name == "silu":
            return gate * apply_function("sigmoid", self.slope * gate)
        if self.name == "relu2":
            return np.square(apply_function("relu", gate))
        return apply_function(self.name, gate)

    def _of_up(self, up: Floats) -> Floats:
        if self.name == "situ":
            return _softly_within(up, self.limit)
        return np.clip(up, -self.limit, self.limit)


def _softly_within(values: Floats, limit: float) -> Floats:
    return values if limit == math.inf else limit * np.tanh(values / limit)


def _number(value: object, name: str, is_positive: bool) -> float:
    """As the kernels have it, in float32."""
    with suppress(OverflowError), np.errstate(over="ignore", under="ignore"):
        rounded = float(np.float32(float(value))) if isinstance(value, Real) else math.nan
        if math.isfinite(rounded) and (rounded > 0 or not is_positive):
            return rounded
    raise InputError(f"{name} is {value!r}: pass a finite number{' above 0' * is_positive}")
