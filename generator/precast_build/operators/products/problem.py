"""What a product computes, and the cases that it is tuned for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from precast_build.operators.case import Case
from precast_build.operators.routines.problem import Identity
from precast_build.spec.epilogues import CASE_CODES


@dataclass(frozen=True)
class ProductIdentity(Identity):
    transposed: bool = False  # only for batch_matmul

    def to_json(self) -> dict[str, Any]:
        if self.kind == "batch_matmul":
            return super().to_json() | {"transposed": self.transposed}
        return super().to_json()


class ProductCase(Case):
    """Beside its sizes it has the names of an epilogue and of an operand."""

    def variables(self) -> dict[str, int]:
        """Expressions see those two names as their codes."""
        codes = {key: by_name[self[key]] for key, by_name in CASE_CODES.items()}
        return super().variables() | codes
