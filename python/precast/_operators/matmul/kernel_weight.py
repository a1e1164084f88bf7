"""A portable weight in the form that the C ABI takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast import _native
from precast._packs.installed import precedence
from precast._packs.pack import Pack, WeightKind
from precast._spec.dtypes import SCALE_CODES
from precast._spec.errors import UnsupportedError
from precast._spec.weight_types import kernel_type_name
from precast._weights.formats import NF4_VALUES
from precast._weights.parts import GROUP_ARRAYS, Parts

Arrays = dict[str, NDArray[Any]]  # under the names of precast_prepare_args

_SMALLEST_GROUP = 16  # the columns of every kernel's groups are a multiple of this
_TALLEST_BLOCK = 128  # and the rows of every kernel's blocks divide this
_USUAL_GROUP, _LARGEST_GROUP = 128, 2**31 - 1
_BITS_PER_GROUP = 24  # about what a scale and a zero point take, once prepared

# Any other part must be absent, so that one which is added later is refused by default.
_UNDERSTOOD = {
    *("packed", "dtype", "k", "group_size", "group_offset", "block_rows", "row_offset"),
    *("group_index", "table", "global_scale", *GROUP_ARRAYS),
}


def for_kernels(
    parts: Parts, request: WeightKind, packs: Sequence[Pack], ordinal: int
) -> tuple[Pack, WeightKind, Arrays]:
    """Chooses a pack, fills in the weight's type and groups in `request`, and gives its arrays."""
    for field in fields(parts):
        if field.name not in _UNDERSTOOD and getattr(parts, field.name) is not None:
            raise UnsupportedError(
                f"there is no GPU kernel for a weight with {field.name}: "
                'prepare it with device="cpu"'
            )
    arrays = arrays_of(parts)
    block_rows, blocks = _aligned_blocks(parts)
    kind = replace(
        request,
        dtype=_kernel_type(parts),
        group_size=parts.group_size,
        group_offset=parts.group_offset,
        block_rows=block_rows,
    )
    groups: NDArray[np.intp] | slice = slice(None)
    size = parts.group_size or 0
    if parts.group_index is not None or size % _SMALLEST_GROUP or size > _LARGEST_GROUP:
        column_groups = parts.column_groups()
        counts = np.bincount(column_groups)
        offers = {pack: _with_leanest_groups(kind, counts, parts, pack, ordinal) for pack in packs}
        kind = offers[pack := _best_pack(offers, parts, ordinal)]
        arrays["column_order"], groups = order_columns(column_groups, kind.group_size or 0)
    else:
        pack = _best_pack(dict.fromkeys(packs, kind), parts, ordinal)
    arrays |= {n: a[blocks][:, groups] for n, a in arrays.items() if n in GROUP_ARRAYS}
    return pack, kind, arrays


def arrays_of(parts: Parts) -> Arrays:
    def float32(values: Any) -> NDArray[np.float32] | None:
        return None if values is None else np.asarray(values, np.float32)

    arrays = {
        "codes": parts.packed,
        "scales": parts.scales,
        "zeros": parts.zeros,
        "float_zeros": float32(parts.float_zeros),
        "offsets": float32(parts.offsets),
        "table": float32(NF4_VALUES if parts.dtype == "nf4" else parts.table),
        "global_scale": parts.global_scale,
    }
    return {name: array for name, array in arrays.items() if array is not None}


def lay_out(
    plan: _native.Plan, arrays: Arrays, addresses: dict[str, int], target: int, stream: int
) -> None:
    """Queues the kernels that write the prepared weight at `target`.

    `addresses` has each array's copy on the GPU, which must outlive those kernels.
    """
    plan.prepare(addresses, SCALE_CODES[arrays["scales"].dtype.name], target, stream)


def order_columns(
    column_groups: NDArray[np.intp], size: int
) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Sorts the columns by group, and pads each group with -1 to a multiple of `size`.

    Gives the column at each position, and the group from which each run of `size` came.
    """
    counts = np.bincount(column_groups)
    runs = -(-counts // size)
    padding = runs * size - counts
    columns = np.argsort(column_groups, kind="stable")
    padding_before = (np.cumsum(padding) - padding)[column_groups[columns]]
    order = np.full(runs.sum() * size, -1, np.int32)
    order[np.arange(len(columns)) + padding_before] = columns
    return order, np.repeat(np.arange(len(counts)), runs)


def _kernel_type(parts: Parts) -> str:
    has_float_zeros = parts.float_zeros is not None or parts.offsets is not None
    return kernel_type_name(parts.code_type, has_float_zeros)


def _aligned_blocks(parts: Parts) -> tuple[int, NDArray[np.intp] | slice]:
    """The height of the tallest blocks that start at row 0, and the scales' row for each."""
    n = parts.shape[0]
    if parts.block_rows > 1 and len(parts.scales) == 1:
        return -(-n // _TALLEST_BLOCK) * _TALLEST_BLOCK, slice(None)
    if not parts.row_offset:
        return parts.block_rows, slice(None)
    height = math.gcd(parts.block_rows, parts.row_offset)
    return height, parts.row_blocks(slice(None, None, height))


def _best_pack(offers: dict[Pack, WeightKind], parts: Parts, ordinal: int) -> Pack:
    """Of the packs whose groups suit the weight best, the first in order of precedence."""
    packs = list(offers)
    if len(packs) == 1:
        return packs[0]

    def waste(pack: Pack) -> tuple[float, int]:
        _, group_size, block_rows = pack.resolve(offers[pack], ordinal)
        return _row_bits(offers[pack], group_size, parts), -block_rows

    able = {pack for pack in packs if pack.serves(offers[pack], ordinal)}
    ranked = precedence(
        packs, lambda pack: 1 if pack in able and pack.lists(offers[pack], ordinal) else math.inf
    )
    # If there is none, making the plan says what the built-in pack lacks.
    return min((pack for pack in ranked if pack in able), key=waste, default=packs[-1])


def _row_bits(kind: WeightKind, group_size: int, parts: Parts) -> float:
    """About what a prepared row takes with kernels for this group size."""
    bits: float = parts.code_type.bits + (_BITS_PER_GROUP / group_size if group_size else 0)
    return (kind.ordered_columns or kind.k) * bits


def _with_leanest_groups(
    kind: WeightKind, counts: NDArray[np.intp], parts: Parts, pack: Pack, ordinal: int
) -> WeightKind:
    """Of the group sizes that the pack serves, the one whose prepared weight is smallest."""

    def padded(size: int) -> WeightKind:
        positions = int((-(-counts // size)).sum()) * size
        return replace(kind, group_size=size, group_offset=0, ordered_columns=positions)

    def row_bits(candidate: WeightKind) -> float:
        own_format = formats[pack.family(candidate, ordinal)["format"]]  # may have smaller groups
        return _row_bits(candidate, own_format["group_size"], parts)

    formats = pack.description["formats"]
    sizes = sorted({format["group_size"] for format in formats.values()} - {0}, reverse=True)
    served = [candidate for candidate in map(padded, sizes) if pack.serves(candidate, ordinal)]
    # If there is none, making the plan says what the pack lacks.
    return min(served, key=row_bits, default=padded(_USUAL_GROUP))
