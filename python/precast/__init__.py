"""Prebuilt, tuned low-bit matmul kernels for NVIDIA GPUs."""

from precast._errors import DriverError, InputError, PackError, PrecastError, UnsupportedError
from precast._quantize import quantize
from precast._weights import QuantizedWeight

__all__ = [
    "DriverError",
    "InputError",
    "PackError",
    "PrecastError",
    "QuantizedWeight",
    "UnsupportedError",
    "quantize",
]
