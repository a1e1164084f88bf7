"""How queries and keys are normalised and rotated, for both `rope` and `attention`."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from precast._operators.operands import Arrays, as_number, check_array, type_of
from precast._spec.errors import InputError


@dataclass(frozen=True, eq=False)
class Rotary:
    """What happens to each head of q and k: an optional RMSNorm, and then RoPE.

    `table` is float32 [positions, R]. A row has R / 2 cosines and then as many sines, and turns a
    head's first R elements. Element i pairs with i + R / 2, or with its neighbour if they are
    `interleaved`. `q_norm` and `k_norm` are weights [D] that normalise each head, or [heads * D]
    that normalise all of a token's heads together.
    """

    table: Any
    _: KW_ONLY
    interleaved: bool = False
    q_norm: Any = None
    k_norm: Any = None
    eps: float = 1e-6


def rotary_arrays(rotary: object) -> dict[str, Any]:
    if not isinstance(rotary, Rotary):
        raise InputError(f"rotary is a {type(rotary).__name__}: pass a precast.Rotary")
    as_number(rotary.eps, "eps", least=0)
    norms = {"q_norm": rotary.q_norm, "k_norm": rotary.k_norm}
    return {"table": rotary.table} | {name: w for name, w in norms.items() if w is not None}


def check_rotary(arrays: Arrays, kv_heads: int) -> None:
    *_, heads, size = arrays["q"].shape
    check_array(arrays, "table", ("float32",), ("positions", "R"))
    positions, width = arrays["table"].shape
    if positions == 0 or width % 2 or not 0 < width <= size:
        raise InputError(
            f"table has shape {[positions, width]}: pass a row of cosines and as many sines for "
            f"each position, together at most the head size, {size}"
        )
    for name, count in (("q_norm", heads), ("k_norm", kv_heads)):
        check_array(arrays, name, (type_of(arrays["q"]), "float32"), (size,), (count * size,))
