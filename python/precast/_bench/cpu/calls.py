"""`precast check` and `precast bench` for the CPU. They make the public calls in this process."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._operators.attention.call import attention
from precast._operators.matmul.call import matmul
from precast._operators.matmul.operands import random_weight, random_x
from precast._operators.matmul.preparation import PreparedWeight, prepare
from precast._operators.moe.call import moe
from precast._operators.moe.preparation import prepare_experts
from precast._operators.norm.call import rms_norm
from precast._operators.rope.rotary import Rotary
from precast._ops import Choice, explain
from precast._packs.cpu import REFERENCE, cpu_kernels
from precast._packs.pack import WeightKind
from precast._spec.dtypes import ACTIVATION_TYPES, HALF_TYPES
from precast._spec.errors import InputError
from precast._spec.weight_types import BLOCK_COLUMNS, BLOCK_ROWS, GROUP_SIZES, KERNEL_WEIGHT_TYPES
from precast._weights import QuantizedWeight

# Of the largest result. The second is two steps of a float16, which rounds on the way.
FLOAT32_TOLERANCE, _FLOAT16_TOLERANCE = 2.0**-17, 2.0**-9
_ROTATED_BYTES, _MOST_COPIES = 200e6, 64  # so that no timed call finds its weight in a cache
_LEAST_CALLS, _LEAST_SECONDS = 5, 0.2
_FORMAT = re.compile(
    f"(?P<weight>{'|'.join(KERNEL_WEIGHT_TYPES)})"
    f"_(?:channel|(?P<block>block)|g(?P<group>{'|'.join(map(str, GROUP_SIZES))}))"
    f"_(?P<activation>{'|'.join(ACTIVATION_TYPES)})(?:_g(?P<activation_group>128))?"
)

Run = Callable[[], NDArray[Any]]  # It makes the same operands each time.


def faults_of(instructions: str) -> Iterator[tuple[str, str | None]]:
    """Each subject's title, with its fault if it has one."""
    for title, run, tolerance in _subjects():
        with cpu_kernels(instructions):
            found = run()
        with cpu_kernels(REFERENCE):
            right = run()
        yield title, fault_of(found, right, tolerance)


def fault_of(found: NDArray[Any], right: NDArray[Any], tolerance: float) -> str | None:
    right = right.astype(np.float64)
    error = np.abs(found.astype(np.float64) - right).max() / np.abs(right).max()
    return None if error <= tolerance else f"it is off by {error:.2g} of its largest result"


def _subjects() -> Iterator[tuple[str, Run, float]]:
    for activation in (*HALF_TYPES, "int8"):
        types = ACTIVATION_TYPES["int8"].weights if activation == "int8" else KERNEL_WEIGHT_TYPES
        for dtype in types:
            size = KERNEL_WEIGHT_TYPES[dtype].group_size
            kind = WeightKind(dtype, 32 if size is None else size or None, activation, 70, 300)
            yield f"{dtype} weights with {activation}", partial(_products, kind), FLOAT32_TOLERANCE
    for title, run in (("experts", _experts), ("rms_norm", _norm), ("attention", _attention)):
        yield title, run, _FLOAT16_TOLERANCE


def _weight(kind: WeightKind, seed: int = 0) -> QuantizedWeight:
    return QuantizedWeight._of(random_weight(kind, np.random.default_rng(seed)))


def _prepared(weight: QuantizedWeight, kind: WeightKind) -> PreparedWeight:
    return prepare(weight, "cpu", kind.activation, activation_group_size=kind.activation_group_size)


def _x(m: int, k: int, activation: str = "float16") -> NDArray[Any]:
    x = random_x(m, k, np.random.default_rng([m, k]))
    return x.astype(activation if activation in HALF_TYPES else "bfloat16")


def _products(kind: WeightKind) -> NDArray[Any]:
    ready, inputs = (
        _prepared(_weight(kind), kind),
        (_x(m, kind.k, kind.activation) for m in (1, 13, 67)),
    )
    return np.vstack([matmul(x, ready, out_dtype="float32", epilogue="silu") for x in inputs])


def _experts() -> Any:
    gate_up, down = (WeightKind("int4", 32, "float16", n, 64) for n in (128, 64))
    first, second = ([_weight(kind, expert) for expert in range(3)] for kind in (gate_up, down))
    ids = np.arange(18).reshape(9, 2) % 4
    return moe(_x(9, 64), prepare_experts(first, second, "cpu", "float16"), ids, _x(9, 2))


def _norm() -> Any:
    return rms_norm(_x(9, 70), _x(1, 70)[0], residual=_x(10, 70)[1:])


def _attention() -> Any:
    q, new = (_x(20, heads * 64).reshape(1, 20, heads, 64) / np.float16(4) for heads in (4, 2))
    k, v = _x(100, 128).reshape(2, 1, 50, 2, 64)
    rotary = Rotary(np.sin(_x(50, 64), dtype=np.float32))
    return attention(q, k, v, new_k=new, new_v=new, rotary=rotary)


def kind_named(format: str, n: int, k: int) -> WeightKind:
    """The CPU runs every format, whichever of them a pack has for a GPU."""
    if (parts := _FORMAT.fullmatch(format)) is None:
        raise InputError(
            f"there is no format {format!r}: name a weight type, its groups and an activation, as "
            "in int4_g128_bfloat16 or int8_channel_int8"
        )
    if parts["weight"] == "dense" and parts["activation"] not in HALF_TYPES:
        raise InputError(f"there is no format {format!r}: give dense weights a 16-bit activation")
    group_size = BLOCK_COLUMNS if parts["block"] else int(parts["group"] or 0)
    if (fixed := KERNEL_WEIGHT_TYPES[parts["weight"]].group_size) not in (None, group_size):
        grouping = f"g{fixed}" if fixed else "channel"
        raise InputError(f"there is no format {format!r}: write {parts['weight']}_{grouping}")
    return WeightKind(
        parts["weight"],
        group_size or None,
        parts["activation"],
        n,
        k,
        block_rows=BLOCK_ROWS if parts["block"] else 1,
        activation_group_size=int(parts["activation_group"] or 0) or None,
    )


def time_layer(kind: WeightKind, batches: Sequence[int]) -> Iterator[tuple[int, float, Choice]]:
    """Each M with the median of its microseconds."""
    weight = _weight(kind)
    count = min(int(_ROTATED_BYTES / weight.nbytes) + 1, _MOST_COPIES)
    copies = [_prepared(weight, kind) for _ in range(count)]
    for m in batches:
        x, times, total = _x(m, kind.k, kind.activation), list[float](), 0.0
        while len(times) < _LEAST_CALLS or total < _LEAST_SECONDS:
            start = time.perf_counter()
            matmul(x, copies[len(times) % count])
            times.append(time.perf_counter() - start)
            total += times[-1]
        yield m, statistics.median(times) * 1e6, explain(copies[0], m)
