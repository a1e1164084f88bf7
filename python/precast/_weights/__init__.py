"""The portable quantised weight: the one form that users hold, whatever the GPU.

Pickles name `QuantizedWeight` and its `_from_packed` in this module.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import as_int
from precast._spec.errors import InputError
from precast._weights.codes import codes_from_parts, parts_from_codes
from precast._weights.formats import weight_type
from precast._weights.parts import Parts
from precast._weights.slicing import take_columns, take_experts, take_rows


class QuantizedWeight:
    """An immutable matrix [N, K], or a stack of experts [E, N, K], in host memory.

    Get one from `precast.quantize`, `precast.load_checkpoint` or `QuantizedWeight.from_codes`.
    """

    _parts: Parts
    _is_cut_along_n = False  # by `shard`, which parts a gate from its up projection; not stored

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise InputError(
            "QuantizedWeight is not constructed directly: "
            "use precast.quantize or QuantizedWeight.from_codes"
        )

    @classmethod
    def from_codes(
        cls,
        codes: Any,
        scales: Any = None,
        zeros: Any = None,
        *,
        dtype: str,
        group_size: int | None = None,
        block_rows: int = 1,
        group_index: Any = None,
        offsets: Any = None,
        table: Any = None,
        global_scale: Any = None,
        group_offset: int = 0,
        row_offset: int = 0,
    ) -> QuantizedWeight:
        """Build a weight from codes that are already quantised. The arrays are copied.

        A value is ((level - zero) * scale - offset) * global_scale, where a code picks the level.

        Args:
            codes: Integers [N, K] or [E, N, K], not packed: -8..7 for "int4", 0..15 for "uint4",
                positions in the table for "nf4" and "table4", bit patterns for float types.
                A float type, dense "float16" and "bfloat16" included, also takes its own values.
            scales: Finite floats [N, groups] or [E, N, groups], or one number for all.
            zeros: Integer or float zero points, shaped like `scales`. For unsigned types.
            dtype: A weight type, such as "int4", "uint2", "nf4" or "fp8_e4m3".
            group_size: 16, 32, 64 or 128 columns a scale, where the last group may be short;
                or None or -1 for one scale a row.
            block_rows: The rows that share a scale. `scales` then has a row for each such block.
            group_index: The group of each column [K], where groups are not runs (act-order).
                With it, `group_size` may be any number of columns.
            offsets: In place of `zeros`: floats that are subtracted after scaling.
            table: The 16 levels of "table4".
            global_scale: One more factor: a number, or one for each expert.
            group_offset: For a shard that starts inside a group, the columns of it that it lacks.
            row_offset: Likewise, the rows that its first block lacks.
        """
        parts = parts_from_codes(
            codes,
            dtype,
            group_size,
            block_rows,
            group_offset=group_offset,
            row_offset=row_offset,
            scales=scales,
            zeros=zeros,
            group_index=group_index,
            offsets=offsets,
            table=table,
            global_scale=global_scale,
        )
        return cls._of(parts)

    def to_codes(self) -> dict[str, Any]:
        """The arguments for which `from_codes(**arguments)` gives this weight, bit for bit.

        The arrays are new NumPy arrays. `codes` is int8 for signed types, uint16 for dense ones,
        and uint8 for the rest. Arrays and offsets that the weight does not have are left out.
        """
        return codes_from_parts(self._parts)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> QuantizedWeight:
        """Read a file that `save` wrote."""
        from precast._arrays.safetensors import as_path
        from precast._weights.file import load_parts

        return cls._of(load_parts(as_path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weight as a safetensors file with checksums, which later releases read too."""
        from precast._arrays.safetensors import as_path
        from precast._weights.file import save_parts

        save_parts(self._parts, as_path(path))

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
        **others: Any,
    ) -> QuantizedWeight:
        """Adopt arrays that nobody will write to again. `others` are further fields of `Parts`."""
        group_size = None if group_size == -1 else group_size
        name = weight_type(dtype).name
        return cls._of(Parts(packed, scales, zeros, name, int(k), group_size, **others))

    @classmethod
    def _of(cls, parts: Parts) -> QuantizedWeight:
        weight = object.__new__(cls)
        vars(weight)["_parts"] = parts
        return weight

    def _piece(self, parts: Parts, axis_name: str) -> QuantizedWeight:
        piece = self._of(parts)
        vars(piece)["_is_cut_along_n"] = self._is_cut_along_n or axis_name == "N"
        return piece

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, K): output features, then input features. (E, N, K) for a stack of experts."""
        return self._parts.shape

    @property
    def dtype(self) -> str:
        """The name of the weight type, such as "int4"."""
        return self._parts.dtype

    @property
    def group_size(self) -> int | None:
        """The columns that share a scale, or None when a whole row does."""
        return self._parts.group_size

    @property
    def nbytes(self) -> int:
        """The bytes of packed codes, scales, zero points and any other arrays."""
        return sum(array.nbytes for array in self._parts.arrays().values())

    def dequantize(self) -> NDArray[np.float32]:
        """The weight's values, as a new float32 array of its shape."""
        if len(self.shape) == 2:
            return self._parts.dequantize_rows(slice(None))
        values = np.empty(self.shape, np.float32)
        for expert, matrix in enumerate(values):
            take_experts(self._parts, expert).dequantize_rows(slice(None), out=matrix)
        return values

    def shard(self, axis: int, rank: int, world: int) -> QuantizedWeight:
        """Piece `rank` of `world` equal pieces along an axis of `shape`.

        The piece has exactly the values of that slice, also when the cut falls inside a group.
        """
        axis, rank, world = as_int(axis, "axis"), as_int(rank, "rank"), as_int(world, "world")
        names = "ENK"[-len(self.shape) :]
        if not 0 <= axis < len(names):
            choices = " or ".join(f"{number} to cut {name}" for number, name in enumerate(names))
            raise InputError(f"axis is {axis}: use {choices}")
        if world < 1:
            raise InputError(f"world is {world}: pass the number of pieces, at least 1")
        if not 0 <= rank < world:
            raise InputError(f"rank is {rank}: with world={world}, use 0..{world - 1}")
        length = self.shape[axis]
        piece, remainder = divmod(length, world)
        if remainder:
            raise InputError(
                f"{names[axis]}={length} (axis {axis}) does not split into {world} equal pieces: "
                f"use a world that divides {length}"
            )
        if world == 1:
            return self
        parts = _CUTS[names[axis]](self._parts, slice(rank * piece, (rank + 1) * piece))
        return self._piece(parts, names[axis])

    def __getitem__(self, expert: int) -> QuantizedWeight:
        """One expert [N, K] of a stack."""
        if len(self.shape) == 2:
            raise InputError("only a stack of experts can be indexed: use shard to cut a matrix")
        expert, count = as_int(expert, "the expert's index"), self.shape[0]
        if not -count <= expert < count:
            raise IndexError(f"there is no expert {expert} in a stack of {count}")
        return self._piece(take_experts(self._parts, expert), "E")

    def __reduce__(self) -> tuple[Callable[[], QuantizedWeight], tuple[()]]:
        # Unpickled arrays are writeable, so they go through `_from_packed` again.
        return partial(self._from_packed, **self._parts.as_dict()), ()

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot set {name!r}: a QuantizedWeight is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"cannot delete {name!r}: a QuantizedWeight is immutable")

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight(shape={self.shape}, dtype={self.dtype!r}, "
            f"group_size={self.group_size})"
        )


_CUTS: dict[str, Callable[[Parts, slice], Parts]] = {
    "E": take_experts,
    "N": take_rows,
    "K": take_columns,
}
