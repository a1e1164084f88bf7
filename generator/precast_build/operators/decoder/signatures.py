"""What the signatures of these operators share."""

from __future__ import annotations

from typing import Any

from precast_build.operators.decoder.sizes import MOST_THREADS, RUN
from precast_build.operators.fixed.conditions import is_positive
from precast_build.operators.variant import Call, Script
from precast_build.spec.signature import LARGEST_INT32, Operand, Scalar

DEPENDENT_LAUNCH = Scalar("dependent_launch", "int32", "1")
# So that a block's last runs, which may lie beyond the row, still have 32-bit columns.
MOST_COLUMNS = LARGEST_INT32 - MOST_THREADS * RUN
_ANY_SIZE = 2**48  # elements, since these kernels' addresses have 64 bits


def operand(name: str, dtype: str, *shape: Any, **facts: Any) -> Operand:
    return Operand(name, dtype, tuple(map(str, shape)), most_elements=_ANY_SIZE, **facts)


def strided(name: str, dtype: str, *shape: Any, **facts: Any) -> Operand:
    return operand(name, dtype, *shape, is_strided=True, **facts)


def is_too_wide(columns: Any) -> Any:
    return is_positive(columns - MOST_COLUMNS)


def script(*calls: Call, scratch: Any = 0) -> Script:
    return Script(calls, str(scratch), DEPENDENT_LAUNCH.name)
