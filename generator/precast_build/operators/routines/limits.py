"""Parts of the expressions that say what a variant cannot run."""

from __future__ import annotations

from typing import Any

from precast_build.spec.expression import Expression, combine


def distance(size: Expression, baked: int) -> Any:
    return combine("max", size - baked, baked - size)
