"""The function that builds each role's kernel from its parameters."""

from __future__ import annotations

from collections.abc import Callable

from precast_build.operators.matmul.templates import (
    compare,
    matmul,
    prepare_codes,
    prepare_terms,
    quantize,
    staging,
)
from precast_build.targets.cuda import ir

TEMPLATES: dict[str, Callable[..., ir.Function]] = {
    "matmul": matmul.matmul,
    "prepare_codes": prepare_codes.prepare_codes,
    "prepare_terms": prepare_terms.prepare_terms,
    "gather": staging.gather,
    "quantize": quantize.quantize,
    "compare": compare.compare,
}
