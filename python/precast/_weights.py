"""The portable quantised weight: the one form that users hold, whatever the GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from precast._errors import InputError
from precast._formats import (
    WeightType,
    group_count,
    normalize_group_size,
    pack_bits,
    packed_bytes,
    unpack_bits,
    weight_type,
)
from precast._host import BFLOAT16, describe_first, is_integer, row_chunks, to_numpy

_SCALE_TYPES = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32))


class QuantizedWeight:
    """An immutable low-bit matrix [N, K] in host memory, whose values are (code - zero) * scale.

    Get one from `precast.quantize` or `QuantizedWeight.from_codes`.
    """

    # The arrays are C-contiguous and read-only.
    _type: WeightType
    _k: int
    _packed: NDArray[np.uint8]  # a row is a little-endian bit stream of code - min_code
    _scales: NDArray[Any]  # [N, groups]
    _zeros: NDArray[np.uint8] | None  # [N, groups]
    _group_size: int | None
    _group_offset: int  # the columns of the first group that a shard left to its neighbour

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise InputError(
            "QuantizedWeight is not constructed directly: "
            "use precast.quantize or QuantizedWeight.from_codes"
        )

    @classmethod
    def from_codes(
        cls, codes: Any, scales: Any, zeros: Any = None, *, dtype: str, group_size: int | None
    ) -> QuantizedWeight:
        """Build a weight from codes that are already quantised. The arrays are copied.

        Args:
            codes: Integers [N, K], not packed: -8..7 for "int4" and 0..15 for "uint4".
            scales: Finite float16, bfloat16 or float32 [N, groups]; float64 becomes float32.
            zeros: Integer zero points [N, groups] in 0..15 for "uint4"; None for "int4".
            dtype: "int4" or "uint4".
            group_size: 32, 64 or 128 columns a scale, where the last group may be short;
                or None or -1 for one scale a row.
        """
        code_type = weight_type(dtype)
        group_size = normalize_group_size(group_size)
        codes = to_numpy(codes, "codes")
        n, k = matrix_shape(codes, "codes")
        scales = to_numpy(scales, "scales")
        zeros = None if zeros is None else to_numpy(zeros, "zeros")
        _check_groups(scales, zeros, code_type, (n, k), group_size)

        scales = _copy_scales(scales)
        if zeros is not None:
            _check_codes(zeros, "zeros", code_type)
            zeros = zeros.astype(np.uint8, order="C")
        _check_codes(codes, "codes", code_type)
        packed = np.empty((n, packed_bytes(k, code_type.bits)), np.uint8)
        for rows in row_chunks(n, k):
            packed[rows] = pack_codes(codes[rows], code_type)
        return cls._from_packed(packed, scales, zeros, dtype=dtype, k=k, group_size=group_size)

    @classmethod
    def _from_packed(
        cls,
        packed: NDArray[np.uint8],
        scales: NDArray[Any],
        zeros: NDArray[np.uint8] | None,
        *,
        dtype: str,
        k: int,
        group_size: int | None,
        group_offset: int = 0,
    ) -> QuantizedWeight:
        """Adopt arrays that nobody will write to again, copying only those that are strided.

        Shapes and types are checked, because kernels index by them. Values are not.
        """
        code_type = weight_type(dtype)
        group_size = normalize_group_size(group_size)
        n, row_bytes = matrix_shape(packed, "packed")
        if packed.dtype != np.uint8 or row_bytes != packed_bytes(k, code_type.bits):
            raise InputError(
                f"packed is {packed.dtype} {list(packed.shape)}: {k} columns of {dtype} need "
                f"uint8 {[n, packed_bytes(k, code_type.bits)]}"
            )
        if not 0 <= group_offset < (group_size or 1):
            raise InputError(f"group_offset is {group_offset}: use 0..{(group_size or 1) - 1}")
        _check_groups(scales, zeros, code_type, (n, k), group_size, group_offset)
        _check_scale_type(scales)
        if zeros is not None and zeros.dtype != np.uint8:
            raise InputError(f"zeros has dtype {zeros.dtype}: convert it to uint8")

        weight = object.__new__(cls)
        vars(weight).update(
            _type=code_type,
            _k=k,
            _packed=_read_only(packed),
            _scales=_read_only(scales),
            _zeros=None if zeros is None else _read_only(zeros),
            _group_size=group_size,
            _group_offset=group_offset,
        )
        return weight

    @property
    def shape(self) -> tuple[int, int]:
        """(N, K): output features, then input features."""
        return len(self._packed), self._k

    @property
    def dtype(self) -> str:
        """The name of the weight type, such as "int4"."""
        return self._type.name

    @property
    def group_size(self) -> int | None:
        """The columns that share a scale, or None when a whole row does."""
        return self._group_size

    @property
    def nbytes(self) -> int:
        """The bytes of packed codes, scales and zero points."""
        arrays = (self._packed, self._scales, self._zeros)
        return sum(array.nbytes for array in arrays if array is not None)

    def dequantize(self) -> NDArray[np.float32]:
        """The weight's values, as a new float32 array [N, K]."""
        return self._dequantize_rows(0, self.shape[0])

    def shard(self, axis: int, rank: int, world: int) -> QuantizedWeight:
        """Piece `rank` of `world` equal pieces along N (axis 0) or K (axis 1).

        The piece has exactly the values of that slice, also when the cut falls inside a group.
        """
        axis, rank, world = _as_int(axis, "axis"), _as_int(rank, "rank"), _as_int(world, "world")
        if axis not in (0, 1):
            raise InputError(f"axis is {axis}: use 0 to cut N or 1 to cut K")
        if world < 1:
            raise InputError(f"world is {world}: pass the number of pieces, at least 1")
        if not 0 <= rank < world:
            raise InputError(f"rank is {rank}: with world={world}, use 0..{world - 1}")
        length = self.shape[axis]
        piece, remainder = divmod(length, world)
        if remainder:
            raise InputError(
                f"{'NK'[axis]}={length} (axis {axis}) does not split into {world} equal pieces: "
                f"use a world that divides {length}"
            )
        if world == 1:
            return self
        take = self._take_rows if axis == 0 else self._take_columns
        return take(rank * piece, (rank + 1) * piece)

    def _dequantize_rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """The values of rows start:stop, as a new float32 array."""
        packed, scales = self._packed[start:stop], self._scales[start:stop]
        zeros = None if self._zeros is None else self._zeros[start:stop]
        groups = self._column_groups()
        values = np.empty((len(packed), self._k), np.float32)
        for rows in row_chunks(*values.shape):
            chunk = values[rows]
            chunk[:] = self._decode(packed[rows])
            if zeros is not None:
                chunk -= zeros[rows].take(groups, axis=1)
            chunk *= scales[rows].astype(np.float32).take(groups, axis=1)
        return values

    def _decode(self, packed: NDArray[np.uint8]) -> NDArray[Any]:
        """What the codes of some rows stand for, before zero points and scales."""
        fields = unpack_bits(packed, self._type.bits, self._k)
        return fields.astype(np.int16) + self._type.min_code

    def _column_groups(self) -> NDArray[np.intp]:
        """The group of each column."""
        if self._group_size is None:
            return np.zeros(self._k, np.intp)
        return (np.arange(self._k, dtype=np.intp) + self._group_offset) // self._group_size

    # Pieces are copies, so that a rank can keep its own and free the whole.
    def _take_rows(self, start: int, stop: int) -> QuantizedWeight:
        return self._replace(
            packed=self._packed[start:stop].copy(),
            scales=self._scales[start:stop].copy(),
            zeros=None if self._zeros is None else self._zeros[start:stop].copy(),
        )

    def _take_columns(self, start: int, stop: int) -> QuantizedWeight:
        n, k, bits = self.shape[0], stop - start, self._type.bits
        # Every eighth column starts on a byte boundary, whatever the width of a code.
        lead = start % 8
        source = self._packed[:, packed_bytes(start - lead, bits) : packed_bytes(stop, bits)]
        packed = np.empty((n, packed_bytes(k, bits)), np.uint8)
        for rows in row_chunks(n, lead + k):
            packed[rows] = pack_bits(unpack_bits(source[rows], bits, lead + k)[:, lead:], bits)

        first_group, group_offset = 0, 0
        if self._group_size is not None:
            first_group, group_offset = divmod(start + self._group_offset, self._group_size)
        groups = slice(first_group, first_group + group_count(k, self._group_size, group_offset))
        return self._replace(
            packed=packed,
            scales=self._scales[:, groups].copy(),
            zeros=None if self._zeros is None else self._zeros[:, groups].copy(),
            k=k,
            group_offset=group_offset,
        )

    def _parts(self) -> dict[str, Any]:
        """The arguments of `_from_packed` that rebuild this weight."""
        return {
            "packed": self._packed,
            "scales": self._scales,
            "zeros": self._zeros,
            "dtype": self.dtype,
            "k": self._k,
            "group_size": self._group_size,
            "group_offset": self._group_offset,
        }

    def _replace(self, **changes: Any) -> QuantizedWeight:
        return self._from_packed(**(self._parts() | changes))

    def __reduce__(self) -> tuple[Callable[[], QuantizedWeight], tuple[()]]:
        # Unpickled arrays are writeable, so they go through `_from_packed` again.
        return partial(self._from_packed, **self._parts()), ()

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot set {name!r}: a QuantizedWeight is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"cannot delete {name!r}: a QuantizedWeight is immutable")

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight(shape={self.shape}, dtype={self.dtype!r}, "
            f"group_size={self.group_size})"
        )


def matrix_shape(array: NDArray[Any], name: str) -> tuple[int, int]:
    """(N, K) of an array that must be a matrix and not empty."""
    if array.ndim != 2 or array.size == 0:
        raise InputError(
            f"{name} has shape {list(array.shape)}: pass a matrix [N, K] with N >= 1 and K >= 1"
        )
    return array.shape[0], array.shape[1]


def pack_codes(codes: NDArray[Any], code_type: WeightType) -> NDArray[np.uint8]:
    """Rows of codes that are within the type's range, in their stored form."""
    fields = codes.astype(np.int16) - code_type.min_code
    return pack_bits(fields.astype(np.uint8), code_type.bits)


def _check_groups(
    scales: NDArray[Any],
    zeros: NDArray[Any] | None,
    code_type: WeightType,
    shape: tuple[int, int],
    group_size: int | None,
    group_offset: int = 0,
) -> None:
    """Each group has one scale, and one zero point if the type has them."""
    if code_type.has_zeros and zeros is None:
        raise InputError(
            f"{code_type.name} needs zero points: pass zeros [N, groups], "
            "or use a signed dtype for symmetric codes"
        )
    if zeros is not None and not code_type.has_zeros:
        raise InputError(
            f"{code_type.name} has no zero points: leave zeros out, or use an unsigned dtype"
        )
    expected = (shape[0], group_count(shape[1], group_size, group_offset))
    for name, array in (("scales", scales), ("zeros", zeros)):
        if array is not None and array.shape != expected:
            fix = "transpose it" if array.shape == expected[::-1] else "check it and group_size"
            raise InputError(
                f"{name} has shape {list(array.shape)}, but codes {list(shape)} with "
                f"group_size={group_size} need [N, groups] = {list(expected)}: {fix}"
            )


def _check_codes(array: NDArray[Any], name: str, code_type: WeightType) -> None:
    """Codes and zero points alike are integers within the type's range."""
    if not is_integer(array.dtype):
        raise InputError(f"{name} has dtype {array.dtype}: convert it to an integer type")
    low, high = code_type.min_code, code_type.max_code
    for rows in row_chunks(*array.shape):
        chunk = array[rows]
        if chunk.dtype.kind not in "iu":
            chunk = chunk.astype(np.int8)  # the sub-byte integers of ml_dtypes
        if int(chunk.min()) < low or int(chunk.max()) > high:
            found = describe_first(name, array, (chunk < low) | (chunk > high), rows.start)
            raise InputError(
                f"{found}, outside {code_type.name}'s range {low}..{high}: pass one "
                f"{'signed' if low < 0 else 'unsigned'} value an element, not packed or offset"
            )


def _check_scale_type(scales: NDArray[Any]) -> None:
    if scales.dtype not in _SCALE_TYPES:
        raise InputError(
            f"scales has dtype {scales.dtype}: convert it to float16, bfloat16 or float32"
        )


def _copy_scales(scales: NDArray[Any]) -> NDArray[Any]:
    # What overflows float32 is reported below.
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        copy = scales.astype(np.float32 if scales.dtype == np.float64 else scales.dtype, order="C")
        finite = np.isfinite(copy)
    _check_scale_type(copy)
    if not finite.all():
        found = describe_first("scales", scales, ~finite)
        raise InputError(f"{found}: every scale must be finite and within float32's range")
    return copy


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = np.ascontiguousarray(array).view()  # a view, so the caller's flags stay as they are
    view.flags.writeable = False
    return view


def _as_int(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} is {value!r}: pass an integer")
    return int(value)
