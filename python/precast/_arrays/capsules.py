"""Describes GPU memory in a DLPack capsule, from which the dispatcher reads shape and strides."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

from precast._spec.dtypes import OPERAND_TYPE_CODES

_NAME = b"dltensor"
CUDA = 2  # as DLPack numbers devices

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", c_uint32),  # which is stated beside the capsule instead
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


class Described(tuple[Any, int]):
    """An operand that is a capsule and its precast_dtype. It does not own the memory."""

    _tensor: _ManagedTensor  # at which the capsule points

    def __new__(
        cls,
        address: int,
        ordinal: int,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
    ) -> Described:
        """Without `strides`, which count elements, it is contiguous."""
        axes = c_int64 * len(shape)
        tensor = _ManagedTensor(
            data=address,
            device_type=CUDA,
            device_id=ordinal,
            ndim=len(shape),
            shape=axes(*shape),
            strides=axes(*(strides or _dense_strides(shape))),
        )
        capsule = _new_capsule(ctypes.addressof(tensor), _NAME, None)
        described = super().__new__(cls, (capsule, OPERAND_TYPE_CODES[dtype]))
        described._tensor = tensor
        return described


def placement_of(operand: Any) -> tuple[int, list[int]]:
    """The address and the strides, in elements, of a capsule, which may be paired with a dtype."""
    capsule = operand[0] if isinstance(operand, tuple) else operand
    tensor = _ManagedTensor.from_address(_pointer_of(capsule, _NAME))
    address = (tensor.data or 0) + tensor.byte_offset
    if not tensor.strides:
        return address, _dense_strides(tensor.shape[: tensor.ndim])
    return address, tensor.strides[: tensor.ndim]


def _dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
