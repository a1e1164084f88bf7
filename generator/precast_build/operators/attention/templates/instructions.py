"""Short names for single instructions. Each rounds as written, wherever it is used.

TVM assumes that an int32 made from a uint32 is not negative, so signed values are never cast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_float

from precast_build.operators.attention.tiling import WARP
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

LOG2_E = 1.4426950408889634
_INFINITY_BITS, _NAN_BITS, _SIGN = 0x7F800000, 0x7FFFFFFF, 0x80000000

# It passes by L1, which a kernel that reads ahead has not emptied. A branch would take longer.
_LOAD_IF = """
__device__ __forceinline__ void load_if(int& word, int is_wanted, long long address) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.cg.b32 %0, [%2]; }"
               : "+r"(word) : "r"(is_wanted), "l"(address) : "memory");
}
"""
_HOLD = """
__device__ __forceinline__ void hold(int& r) { asm volatile("mov.b32 %0, %0;" : "+r"(r)); }
__device__ __forceinline__ void hold(int64_t& r) { asm volatile("mov.b64 %0, %0;" : "+l"(r)); }
"""

Join = Callable[[Value, Value], Value]


def _float(instruction: str, *operands: Value) -> Value:
    values = (
        ir.f32(c_float(item).value) if isinstance(item, int | float) else item for item in operands
    )
    return ir.compute(f"{instruction}.f32", "float32", *values)


def add(left: Value, right: Value) -> Value:
    return _float("add.rn", left, right)


def subtract(left: Value, right: Value) -> Value:
    return _float("sub.rn", left, right)


def multiply(left: Value, right: Value) -> Value:
    return _float("mul.rn", left, right)


def multiply_add(left: Value, right: Value, addend: Value) -> Value:
    return _float("fma.rn", left, right, addend)


def negate(value: Value) -> Value:
    return _float("neg", value)


def larger(left: Value, right: Value) -> Value:
    """It passes over a NaN."""
    return _float("max", left, right)


def exp2(value: Value) -> Value:
    return _float("ex2.approx.ftz", value)


def reciprocal(value: Value) -> Value:
    return _float("rcp.approx.ftz", value)


def exact_reciprocal(value: Value) -> Value:
    return _float("rcp.rn", value)


def square_root(value: Value) -> Value:
    return _float("sqrt.approx.ftz", value)


def reciprocal_root(value: Value) -> Value:
    return _float("rsqrt.approx", value)


def minus_infinity() -> Value:
    return ir.compute("mov.b32", "float32", ir.u32(_INFINITY_BITS | _SIGN))


def not_a_number() -> Value:
    return ir.compute("mov.b32", "float32", ir.u32(_NAN_BITS))


def floats(name: str, count: int, value: float) -> list[Value]:
    registers = ir.registers(name, count, "float32")
    ir.assign_all(registers, [ir.f32(value)] * count)
    return registers


def joined(join: Join, values: Sequence[Value], chains: int = 4) -> Value:
    """It works on a few chains in turn, so that no instruction waits for the one before it."""
    ends = list(values[:chains])
    for index, value in enumerate(values[chains:]):
        ends[index % chains] = join(ends[index % chains], value)
    while len(ends) > 1:
        ends = [*ends[2:], join(ends[0], ends[1])]
    return ends[0]


def held(value: Value, dtype: str = "int32") -> Value:
    """An integer that is worked out here. The compiler might otherwise do so again at each use."""
    register = ir.variable("held", value, dtype)
    ir.call("hold", _HOLD, register)
    return register


def advanced(address: Value, count: Value, step: Value) -> Value:
    """An int64 plus the product of two int32."""
    return ir.compute("mad.wide.s32", "int64", ir.i32(count), ir.i32(step), address)


def divide(dividend: Value, divisor: Value) -> tuple[Value, Value]:
    """The quotient and the remainder of values that are not negative, each in a register."""
    quotient = ir.variable("quotient", ir.i32(ir.divide(ir.u32(dividend), ir.u32(divisor))[0]))
    return quotient, ir.variable("remainder", dividend - quotient * divisor)


def ceil_divide(dividend: Value, divisor: Value) -> Value:
    return divide(dividend + (divisor - 1), divisor)[0]


def is_false(condition: Value) -> Value:
    return ir.select(condition, 0, 1) > 0


def clamp(value: Value, least: Value, most: Value) -> Value:
    return ir.minimum(ir.maximum(value, least), most)


def bits_from(first: Value) -> Value:
    """A word with the bits from `first` upwards set, for any integer."""
    return ir.compute("shl.b32", "uint32", ir.u32(ir.ALL_LANES), ir.u32(ir.maximum(first, 0)))


def count_lanes(condition: Value) -> Value:
    return ir.variable("lanes", ir.i32(ir.compute("popc.b32", "uint32", ir.ballot(condition))))


def from_lane(value: Value, lane: Value) -> Value:
    """Another lane's int32."""
    return ir.shuffle(value, lane, "int32")


def address_from_lane(address: Value, lane: Value) -> Value:
    low, high = (ir.i64(ir.shuffle(ir.u32(half), lane)) for half in (address, address >> 32))
    return ir.variable("address", high << 32 | low, "int64")


def from_opposite(value: Value, distance: int) -> Value:
    """The float32 of the lane whose number differs in this bit."""
    operands = ir.u32(distance), ir.u32(WARP - 1), ir.u32(ir.ALL_LANES)
    return ir.compute("shfl_sync.bfly.b32", "float32", value, *operands)


def from_below(value: Value, distance: int) -> Value:
    """The int32 of an earlier lane. A lane that has none keeps its own."""
    operands = value, ir.u32(distance), ir.u32(0), ir.u32(ir.ALL_LANES)
    return ir.compute("shfl_sync.up.b32", "int32", *operands)


def load_if(is_wanted: Value, word: Value, address: Value) -> None:
    ir.call("load_if", _LOAD_IF, word, ir.select(is_wanted, 1, 0), address)


def load_matrices(address: Value, transposed: bool = False) -> list[Value]:
    words = ir.registers("matrices", 4)
    kind = "x4.trans" if transposed else "x4"
    ir.ptx(f"ldmatrix.sync.aligned.m8n8.{kind}.shared.b16", *words, ir.u32(address))
    return words


def await_previous_kernel() -> None:
    ir.call("await_previous_kernel", ir.AWAIT_PREVIOUS_KERNEL)
