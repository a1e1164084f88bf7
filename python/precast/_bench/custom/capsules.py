"""Describes GPU memory in a DLPack capsule, from which the dispatcher reads shape and strides."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint32, c_uint64, c_void_p

from precast._bench.custom.calls import Layout
from precast._spec.dtypes import OPERAND_TYPE_CODES

_NAME = b"dltensor"
_CUDA = 2

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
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


class Described:
    """`value` is an operand of a binding, for as long as this object lives."""

    def __init__(self, address: int, layout: Layout, ordinal: int) -> None:
        axes = c_int64 * len(layout.shape)
        self._tensor = _ManagedTensor(
            data=address,
            device_type=_CUDA,
            device_id=ordinal,
            ndim=len(layout.shape),
            shape=axes(*layout.shape),
            strides=axes(*layout.strides),
        )
        capsule = _new_capsule(ctypes.addressof(self._tensor), _NAME, None)
        self.value = capsule, OPERAND_TYPE_CODES[layout.dtype]
