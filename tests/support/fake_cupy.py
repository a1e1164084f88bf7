"""As much of CuPy as Precast uses. An array is only a description: nothing is at its address."""

import ctypes
from collections import deque
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import dataclass, replace
from types import SimpleNamespace

CPU, CUDA = 1, 2  # DLDeviceType
_DTYPES = {
    **{"float16": (2, 16), "bfloat16": (4, 16), "float32": (2, 32), "float64": (2, 64)},
    **{"int8": (0, 8), "uint8": (1, 8), "int16": (0, 16), "int32": (0, 32)},
    **{"int64": (0, 64), "bool": (6, 8), "complex64": (5, 64)},
}
_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)

allocated = []
stream = SimpleNamespace(ptr=0)
cuda = SimpleNamespace(get_current_stream=lambda: stream)
_devices = [0]
_exported = deque(maxlen=256)  # what the latest capsules point to


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32)),
        *(("ndim", c_int32), ("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
        *(("manager", c_void_p), ("deleter", c_void_p)),
    )


@dataclass(frozen=True)
class Device:
    id: int

    def __enter__(self):
        _devices.append(self.id)

    def __exit__(self, *error):
        _devices.pop()


@dataclass(frozen=True)
class ndarray:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements
    dtype: str = "bfloat16"
    device: Device = Device(0)
    device_type: int = CUDA

    def __dlpack_device__(self):
        return self.device_type, self.device.id

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self.strides is None)

    def copy(self, order):
        return empty_like(self, order)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.address)

    @property
    def itemsize(self):
        return _DTYPES[self.dtype][1] // 8

    def __getitem__(self, key):
        """The first item, or a slice of a matrix's rows and perhaps columns."""
        if key == 0:
            return replace(self, shape=self.shape[1:], strides=self.strides and self.strides[1:])
        slices = key if isinstance(key, tuple) else (key, slice(None))
        rows, columns = (range(size)[part] for size, part in zip(self.shape, slices, strict=True))
        row_stride, column_stride = self.strides or (self.shape[1], 1)
        offset = (rows.start * row_stride + columns.start * column_stride) * self.itemsize
        return replace(self, address=self.address + offset, shape=(len(rows), len(columns)))

    def view(self, dtype):
        return replace(self, dtype=dtype.name)

    def __dlpack__(self, stream=None):
        if self.dtype not in _DTYPES:  # such as every FP8 type
            raise BufferError("dtype is not supported for dlpack export")
        axes = c_int64 * len(self.shape)
        tensor = _ManagedTensor(
            *(self.address, *self.__dlpack_device__(), len(self.shape), *_DTYPES[self.dtype], 1),
            *(axes(*self.shape), axes(*self.strides) if self.strides else None),
        )
        _exported.append(tensor)
        return _new_capsule(ctypes.addressof(tensor), _CAPSULE_NAME, None)


class MovingMatrix(ndarray):
    """For very many calls: it moves in place, which is far quicker than making another."""

    def __init__(self, columns):
        super().__init__(0, (0, columns))
        super().__dlpack__()
        vars(self).update(_tensor=_exported[-1], _sizes=_exported[-1].shape)

    def move(self, address, rows):
        self._tensor.data, self._sizes[0] = address, rows
        return self

    def __dlpack__(self, stream=None):
        return _new_capsule(ctypes.addressof(self._tensor), _CAPSULE_NAME, None)


def empty(shape, dtype):
    address = 2**50 + len(allocated) * 2**42
    allocated.append(ndarray(address, shape, dtype=dtype.name, device=Device(_devices[-1])))
    return allocated[-1]


def empty_like(array, order):
    with array.device:
        return empty(array.shape, SimpleNamespace(name=array.dtype))
