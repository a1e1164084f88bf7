"""Matrices as the rows of one, so that a single kernel multiplies them. No value changes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._spec.errors import InputError
from precast._weights import QuantizedWeight
from precast._weights.parts import GROUP_ARRAYS, Parts


def interleave(gate: QuantizedWeight, up: QuantizedWeight) -> QuantizedWeight:
    """The weight [2 I, K] for `gated_matmul`, whose rows alternate between two weights [I, K].

    The two must be quantised alike. Rows that shared a scale each get a copy of it.
    """
    for name, weight in (("gate", gate), ("up", up)):
        if not isinstance(weight, QuantizedWeight) or len(weight.shape) != 2:
            raise InputError(f"{name} is {weight!r:.80}: pass a QuantizedWeight [I, K]")
    ours, theirs = (row_facts(w._parts) | {"shape": w.shape} for w in (gate, up))
    if differing := [name for name in ours if ours[name] != theirs[name]]:
        raise InputError(
            f"gate and up differ in their {differing[0]}: quantise them alike, or multiply by "
            "each and pass the products to precast.gated_activation"
        )
    packed = alternating([gate._parts.packed, up._parts.packed])
    return QuantizedWeight._of(
        replace(gate._parts, packed=packed, **alternating_terms([gate._parts, up._parts]))
    )


def row_facts(parts: Parts) -> dict[str, Any]:
    """All that the rows of one matrix have in common."""
    facts = parts.as_dict()
    del facts["packed"], facts["block_rows"], facts["row_offset"]
    facts |= {name: getattr(facts[name], "dtype", "absent") for name in GROUP_ARRAYS}
    return {name: comparable(value) for name, value in facts.items()}


def comparable(value: object) -> bytes | str:
    return value.tobytes() if isinstance(value, np.ndarray) else str(value)


def stacked_terms(matrices: Sequence[Parts]) -> dict[str, Any]:
    """The fields of `Parts`, other than the codes, that change when they follow each other."""
    # The tallest blocks of rows that have one scale, and that no seam cuts.
    seams = [parts.shape[0] for parts in matrices[:-1]]
    height = math.gcd(*seams, *(size for p in matrices for size in (p.block_rows, p.row_offset)))
    arrays = {
        name: np.concatenate([_in_blocks_of(height, parts, name) for parts in matrices])
        for name in matrices[0].group_arrays()
    }
    return {"block_rows": height, "row_offset": 0, **arrays}


def alternating_terms(matrices: Sequence[Parts]) -> dict[str, Any]:
    """The same, when they take turns to give a row."""
    arrays = {
        name: alternating([_in_blocks_of(1, parts, name) for parts in matrices])
        for name in matrices[0].group_arrays()
    }
    return {"block_rows": 1, "row_offset": 0, **arrays}


def alternating(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.stack(arrays, axis=1).reshape(-1, *arrays[0].shape[1:])


def _in_blocks_of(height: int, parts: Parts, name: str) -> NDArray[Any]:
    """A group array with a row for every `height` rows of the weight."""
    array: NDArray[Any] = getattr(parts, name)
    if height == parts.block_rows:
        return array
    return array[parts.row_blocks(slice(0, None, height))]
