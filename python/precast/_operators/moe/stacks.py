"""Brings a projection's matrices into one format of kernels, and lays them out as a stack.

The matmul's plan lays out each matrix. It is told the kernels' very format, so that no other
kernels of the pack, with another layout, can seem to suit the matrix better.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._operators.matmul.kernel_weight import Arrays, arrays_of, order_columns
from precast._packs.pack import WeightKind
from precast._spec.errors import UnsupportedError
from precast._spec.weight_types import FLOAT_ZEROS, KERNEL_WEIGHT_TYPES, NO_ZEROS
from precast._weights.parts import GROUP_ARRAYS, Parts

_SMALLEST_GROUP = 16  # the columns of every kernel's groups are a multiple of this
_ONE_IN_EACH_FIELD = 0x55  # of a byte of 2-bit codes


class Traits(NamedTuple):
    """What decides which kernels can hold a matrix."""

    dtype: str
    zeros: int  # their kind
    group_size: int | None
    is_ordered: bool  # Its columns must be sorted and padded, after which any groups hold it.
    block_rows: int  # of the tallest blocks that start at its first row; 0 if there is one block

    @classmethod
    def of(cls, parts: Parts) -> Traits:
        has_floats = parts.float_zeros is not None or parts.offsets is not None
        zeros = FLOAT_ZEROS if has_floats else parts.code_type.zeros
        is_ordered = parts.group_index is not None or (parts.group_size or 0) % _SMALLEST_GROUP > 0
        height = math.gcd(parts.block_rows, parts.row_offset) * (parts.scales.shape[-2] > 1)
        return cls(parts.dtype, zeros, parts.group_size, is_ordered, height)


def coding_of(dtype: str) -> tuple[str, int, str | None]:
    """What a weight's type must have in common with its kernels' type."""
    row = KERNEL_WEIGHT_TYPES.get(dtype, KERNEL_WEIGHT_TYPES["dense"])
    return row.codes, row.bits, row.scale_type


def can_hold(kernels: WeightKind, matrix: Traits) -> bool:
    """Scales can be repeated over smaller groups, and zero points can be spelt out."""
    if coding_of(kernels.dtype) != coding_of(matrix.dtype):
        return False
    if KERNEL_WEIGHT_TYPES[kernels.dtype].zeros < matrix.zeros:
        return False
    if matrix.block_rows % kernels.block_rows:
        return False
    if kernels.group_size is None:
        return matrix.group_size is None and not matrix.is_ordered
    return matrix.is_ordered or (matrix.group_size or 0) % kernels.group_size == 0


class _Columns(NamedTuple):
    order: NDArray[np.int32] | None  # the column at each position, or -1
    groups: NDArray[np.intp]  # the matrix's group for each of the kernels' groups


class Stack:
    """One projection in one format of kernels. `kind` describes each of its matrices."""

    def __init__(self, kernels: WeightKind, samples: Sequence[tuple[Parts, ...]]) -> None:
        matrices = [parts for expert in samples for parts in expert]
        n, k = matrices[0].shape
        self.kind, size = replace(kernels, n=n, k=k), kernels.group_size
        _require_one_table(matrices)
        if size is None:
            return
        offsets = {parts.group_offset % size for parts in matrices}
        if len(offsets) == 1 and not any(Traits.of(parts).is_ordered for parts in matrices):
            self.kind = replace(self.kind, group_offset=offsets.pop())
            return
        orders = [[order_columns(m.column_groups(), size)[0] for m in item] for item in samples]
        for expert, (gate, *others) in enumerate(orders):
            if not all(np.array_equal(gate, up) for up in others):
                raise UnsupportedError(
                    f"expert {expert}'s gate and up projection group their columns differently, "
                    "but share one x: quantise them with one column order"
                )
        self.kind = replace(self.kind, ordered_columns=max(len(item[0]) for item in orders))

    @property
    def positions(self) -> int:
        return self.kind.ordered_columns or self.kind.k + self.kind.group_offset

    def arrays_of(self, parts: Parts) -> Arrays:
        """What the plan for `kind` takes for one matrix."""
        shift = self.code_shift(parts)
        return self.terms_of(parts) | {"codes": parts.packed + shift if shift else parts.packed}

    def code_shift(self, parts: Parts) -> int:
        """What to add to each byte of codes. Ternary ones need that, among int2's."""
        ours = KERNEL_WEIGHT_TYPES[self.kind.dtype]
        is_shifted = ours.zeros == NO_ZEROS and ours.min_code != parts.code_type.min_code
        return _ONE_IN_EACH_FIELD if is_shifted else 0

    def terms_of(self, parts: Parts) -> Arrays:
        """All the arrays but the codes. Those of several matrices keep their first axis."""
        arrays, columns = arrays_of(parts), self._columns_of(parts)
        del arrays["codes"]
        blocks = parts.row_blocks(slice(None, None, self.kind.block_rows))
        for name in arrays.keys() & GROUP_ARRAYS:
            arrays[name] = _taken(_taken(arrays[name], blocks, -2), columns.groups, -1)
        if columns.order is not None:
            arrays["column_order"] = columns.order
        return arrays | self._zeros_of(parts, arrays)

    def _columns_of(self, parts: Parts) -> _Columns:
        size = self.kind.group_size
        if size is None:
            return _Columns(None, np.zeros(1, np.intp))
        if not self.kind.ordered_columns:
            starts = np.arange(0, self.positions, size) - self.kind.group_offset
            own_size = parts.group_size or self.positions
            return _Columns(None, (np.maximum(starts, 0) + parts.group_offset) // own_size)
        order, groups = order_columns(parts.column_groups(), size)
        missing = self.positions - len(order)
        padded = np.pad(order, (0, missing), constant_values=-1)
        return _Columns(padded, np.pad(groups, (0, missing // size)))

    def _zeros_of(self, parts: Parts, arrays: Arrays) -> Arrays:
        """The arrays that change where the kernels have another kind of zero point."""
        ours, theirs = KERNEL_WEIGHT_TYPES[self.kind.dtype], parts.code_type
        if ours.zeros == NO_ZEROS or "float_zeros" in arrays or "offsets" in arrays:
            return {}
        zeros = arrays.pop("zeros", None)
        if zeros is None:
            zeros = np.full(arrays["scales"].shape, -theirs.min_code, np.uint8)
        if ours.zeros == FLOAT_ZEROS:
            return {"float_zeros": zeros.astype(np.float32)}
        return {"zeros": zeros}


def _taken(array: NDArray[Any], places: NDArray[np.intp], axis: int) -> NDArray[Any]:
    """Most matrices have the kernels' groups already, and need no copy."""
    is_whole = np.array_equal(places, np.arange(array.shape[axis]))
    return array if is_whole else array.take(places, axis)


def _require_one_table(matrices: Sequence[Parts]) -> None:
    if len({None if m.table is None else m.table.tobytes() for m in matrices}) > 1:
        raise UnsupportedError(
            "the experts have different tables of levels, and a layer's kernels read only one: "
            "quantise them all with one table"
        )
