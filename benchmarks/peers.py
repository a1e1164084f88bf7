"""Who races Precast in each format, and how far ahead of the best of them it aims to be."""

from __future__ import annotations

import math
from collections.abc import Sequence

from formats import BATCHES
from records import Case

_ANY_M = (1, math.inf)
_SMALL_M = (1, 64)  # beyond which this peer is never within 10% of the best

# Marlin's float16 kernels ship without Hopper machine code, and tinygemm has none.
_W4A16_FP16 = {"humming": _ANY_M, "machete": _ANY_M, "cublas": _ANY_M}
_W4A16 = _W4A16_FP16 | {"marlin": _ANY_M, "tinygemm": (1, 16)}
_HUMMING_AND_MARLIN = {"humming": _ANY_M, "marlin": _SMALL_M}
_W8A8 = {"cutlass": _ANY_M, "humming": _SMALL_M}

# format -> peer -> its least and greatest M
PEERS = {
    "w4a16": _W4A16,
    "w4a16_zp": _W4A16,
    "w4a16_fp16": _W4A16_FP16,
    "w2a16": {"humming": _ANY_M},
    "w2a8_int8": {"humming": _ANY_M},
    "mxfp4": _HUMMING_AND_MARLIN,
    "nvfp4": _HUMMING_AND_MARLIN,
    "w4a8_fp8": {"humming": _ANY_M, "cutlass_w4a8": _ANY_M},
    "nf4": {"bitsandbytes": _ANY_M},
    "w4a8_int8": _HUMMING_AND_MARLIN,
    "w8a16": _HUMMING_AND_MARLIN | {"machete": _ANY_M},
    "wfp8a16": _HUMMING_AND_MARLIN,
    "int8": _W8A8,
    "fp8": _W8A8 | {"scaled_mm": _ANY_M},
    "fp8_block": _W8A8 | {"deepgemm": _ANY_M, "scaled_mm": (16, math.inf)},  # it refuses M = 1
    "bf16": {"cublas": _ANY_M},
}

# The best peer's time over Precast's, at each of BATCHES.
_TARGETS = {
    ("w4a16", "w4a16_zp"): (1.15, 1.25, 1.25, 1.1, 1.0, 1.0),
    ("w2a16", "w2a8_int8"): (1.5, 1.5, 1.25, 1.05, 0.97, 0.97),
    ("mxfp4", "nvfp4", "w4a8_fp8"): (1.2, 1.2, 1.2, 1.05, 0.97, 0.97),
    ("nf4",): (1.5, 1.5, 3.0, 2.0, 1.0, 1.0),
    ("w4a8_int8",): (1.15, 1.15, 1.15, 1.3, 1.3, 1.3),
    ("w8a16", "wfp8a16"): (1.1, 1.1, 1.1, 1.05, 0.97, 0.97),
    ("int8", "fp8", "fp8_block", "bf16"): (1.03, 1.03, 1.0, 0.97, 0.95, 0.95),
}
TARGETS = {
    (format, m): target
    for formats, row in _TARGETS.items()
    for format in formats
    for m, target in zip(BATCHES, row, strict=True)
}


def entrants(format: str, m: int) -> list[str]:
    return ["precast", *(name for name, (low, high) in PEERS[format].items() if low <= m <= high)]


def heats(shapes: Sequence[tuple[int, int]], batches: Sequence[int]) -> list[list[Case]]:
    return [
        [Case(name, format, m, n, k) for m in batches for name in entrants(format, m)]
        for format in PEERS
        for n, k in shapes
    ]
