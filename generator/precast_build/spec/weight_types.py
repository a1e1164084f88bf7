"""The one table of weight types, and the sizes of the groups that share a scale."""

from dataclasses import dataclass, replace

INTEGER_BITS = (1, 2, 3, 4, 8)
# What callers may ask for. A checkpoint may bring any other size.
GROUP_SIZES = (16, 32, 64, 128)
PER_CHANNEL = 0  # the group size of a pack's format that has one scale for each row
# The weights that share a scale in a `block` format. Any multiple of these rows may share one.
BLOCK_ROWS, BLOCK_COLUMNS = 64, 128
NO_ZEROS, INTEGER_ZEROS, FLOAT_ZEROS = range(3)  # each can stand in for those before it


@dataclass(frozen=True)
class WeightType:
    """A kind of code. It is stored as `code - min_code`, an unsigned field of `bits` bits."""

    name: str
    bits: int
    codes: str  # integer, table, e2m1, e4m3, e5m2 or dense
    min_code: int
    max_code: int
    zeros: int = NO_ZEROS
    float_type: str | None = None  # the NumPy type whose bit patterns the codes are
    group_size: int | None = None  # where the type fixes it
    scale_type: str | None = None  # a NumPy type, where the type fixes it
    needs_global_scale: bool = False  # since its scales alone have too small a range

    @property
    def has_zeros(self) -> bool:
        return self.zeros != NO_ZEROS

    @property
    def is_integer(self) -> bool:
        """Whether a code is a level itself, and not a float or a position in a table."""
        return self.codes == "integer"

    @property
    def is_dense(self) -> bool:
        return self.codes == "dense"


def _signed(bits: int) -> WeightType:
    half = 2 ** (bits - 1)
    return WeightType(f"int{bits}", bits, "integer", min_code=-half, max_code=half - 1)


def _unsigned(bits: int) -> WeightType:
    return replace(_fields(f"uint{bits}", bits, "integer"), zeros=INTEGER_ZEROS)


def _fields(name: str, bits: int, codes: str, float_type: str | None = None) -> WeightType:
    """A type whose codes are stored as they are."""
    return WeightType(name, bits, codes, min_code=0, max_code=2**bits - 1, float_type=float_type)


def _by_name(*rows: WeightType) -> dict[str, WeightType]:
    return {row.name: row for row in rows}


def kernel_type_name(row: WeightType, has_float_zeros: bool) -> str:
    """The name in `KERNEL_WEIGHT_TYPES` for a portable weight. Offsets count as float zeros."""
    if row.is_dense:
        return "dense"
    return f"{row.name}f" if has_float_zeros else row.name


def _with_float_zeros(row: WeightType) -> WeightType:
    return replace(row, name=kernel_type_name(row, has_float_zeros=True), zeros=FLOAT_ZEROS)


_SIGNED = [_signed(bits) for bits in INTEGER_BITS]
_UNSIGNED = [_unsigned(bits) for bits in INTEGER_BITS]
_FP4 = _fields("fp4_e2m1", 4, "e2m1", float_type="float4_e2m1fn")
_OTHERS = [
    WeightType("ternary", 2, "integer", min_code=-1, max_code=1),
    _fields("nf4", 4, "table"),
    _fields("table4", 4, "table"),
    _FP4,
    replace(_FP4, name="mxfp4", group_size=32, scale_type="float8_e8m0fnu"),
    replace(_FP4, name="nvfp4", group_size=16, scale_type="float8_e4m3fn", needs_global_scale=True),
    _fields("fp8_e4m3", 8, "e4m3", float_type="float8_e4m3fn"),
    _fields("fp8_e5m2", 8, "e5m2", float_type="float8_e5m2"),
]

# The types of a portable weight.
WEIGHT_TYPES = _by_name(
    *_SIGNED,
    *_UNSIGNED,
    *_OTHERS,
    _fields("float16", 16, "dense", float_type="float16"),
    _fields("bfloat16", 16, "dense", float_type="bfloat16"),
)
# The same types as catalogs, packs and the C ABI name them. Float zero points need other kernels,
# and a dense weight has the activation's type.
KERNEL_WEIGHT_TYPES = _by_name(
    *_SIGNED,
    *_UNSIGNED,
    *map(_with_float_zeros, _UNSIGNED),
    *_OTHERS,
    replace(_fields("dense", 16, "dense"), group_size=PER_CHANNEL),
)
