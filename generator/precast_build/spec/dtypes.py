"""The types of activations and of results, and their codes in the C ABI."""

from dataclasses import dataclass

from .weight_types import WEIGHT_TYPES

# precast_dtype in precast.h.
DTYPE_CODES = {
    "float16": 1,
    "bfloat16": 2,
    "float32": 3,
    "int8": 4,
    "int32": 5,
    "fp8_e4m3": 6,
    "fp8_e5m2": 7,
    "int4": 8,
    "fp8_e8m0": 9,
    "uint8": 10,
    "int16": 11,
    "int64": 12,
    "float64": 13,
    "bool": 14,
    "uint16": 15,
    "uint32": 16,
    "uint64": 17,
}
# The types of operators' operands, under NumPy's names, with the bytes of an element.
OPERAND_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64"), 8),
}
_ABI_NAMES = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}
OPERAND_TYPE_CODES = {name: DTYPE_CODES[_ABI_NAMES.get(name, name)] for name in OPERAND_BYTES}
# The codes of the types that scales may have, under NumPy's names.
SCALE_CODES = {
    "float16": DTYPE_CODES["float16"],
    "bfloat16": DTYPE_CODES["bfloat16"],
    "float32": DTYPE_CODES["float32"],
    "float8_e4m3fn": DTYPE_CODES["fp8_e4m3"],
    "float8_e8m0fnu": DTYPE_CODES["fp8_e8m0"],
}

HALF_TYPES = ("float16", "bfloat16")
FLOAT_RESULTS = (*HALF_TYPES, "float32")
INTEGER_RESULTS = ("int32", "int8")
ACTIVATION_GROUP_SIZE = 128


@dataclass(frozen=True)
class ActivationType:
    bits: int
    storage: str  # the NumPy type of an array that holds it
    weights: tuple[str, ...]  # the weight types that it multiplies
    largest: float | None = None  # the code that a token's largest value becomes
    is_integer: bool = False


_LOW_BIT = tuple(name for name, row in WEIGHT_TYPES.items() if not row.is_dense)
_INT8_WEIGHTS = ("int8", "int4", "int2", "int1", "ternary", "uint4", "uint2", "uint1")
_E4M3_WEIGHTS = ("fp8_e4m3", "fp8_e5m2", "int4", "uint4")

ACTIVATION_TYPES = {
    "float16": ActivationType(16, "float16", ("float16", *_LOW_BIT)),
    "bfloat16": ActivationType(16, "bfloat16", ("bfloat16", *_LOW_BIT)),
    "int8": ActivationType(8, "int8", _INT8_WEIGHTS, largest=127, is_integer=True),
    "fp8_e4m3": ActivationType(8, "float8_e4m3fn", _E4M3_WEIGHTS, largest=448),
    "fp8_e5m2": ActivationType(8, "float8_e5m2", ("fp8_e5m2",), largest=57344),
    "int4": ActivationType(4, "uint8", ("int4",), largest=7, is_integer=True),
}
