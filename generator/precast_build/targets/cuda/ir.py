"""A thin layer over TVM's IR builder, so that kernel parts are ordinary Python.

Python's `for` and `if` run while the kernel is built; `loop` and `when` run on the GPU. Addresses
are plain integers: int64 in global memory and int32 in shared memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

Value = Any  # a TVM expression, or a Python number that TVM turns into one

ALL_LANES = 0xFFFFFFFF

# The source of the wait with which a kernel of a dependent launch begins.
AWAIT_PREVIOUS_KERNEL = """
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
"""

# TVM's table of PTX instructions lacks this fence.
_ACQUIRE_SHARED_MEMORY = """
__device__ __forceinline__ void acquire_shared_memory() {
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}
"""

minimum, maximum, select, all_of, any_of = tirx.min, tirx.max, tirx.Select, tirx.all, tirx.any


def u32(value: Value) -> Value:
    return T.uint32(value) if isinstance(value, int) else T.Cast("uint32", value)


def i32(value: Value) -> Value:
    return T.int32(value) if isinstance(value, int) else T.Cast("int32", value)


def i64(value: Value) -> Value:
    return T.int64(value) if isinstance(value, int) else T.Cast("int64", value)


def u64(value: int) -> Value:
    return T.uint64(value)


def boolean(value: bool) -> Value:
    return T.bool(value)


def f32(value: float) -> Value:
    return T.float32(value)


def cast(dtype: str, value: Value) -> Value:
    return T.Cast(dtype, value)


def pointer(address: Value) -> Value:
    return T.Cast("uint64", address)


def divide(dividend: Value, divisor: Value) -> tuple[Value, Value]:
    """Quotient and remainder of non-negative values, without floor division's sign fix-ups."""
    return T.truncdiv(dividend, divisor), T.truncmod(dividend, divisor)


def ptx(instruction: str, *operands: Value) -> None:
    T.evaluate(T.ptx[instruction](*operands))


def registers(name: str, count: int, dtype: str = "uint32") -> list[Value]:
    array = IRBuilder.name(name, T.alloc_local((count,), dtype))
    return [array[index] for index in range(count)]


def assign(register: Value, value: Value) -> None:
    T.buffer_store(register.source, value, list(register.indices))


def assign_all(targets: Iterable[Value], values: Iterable[Value]) -> None:
    for target, value in zip(targets, values, strict=True):
        assign(target, value)


def variable(name: str, value: Value, dtype: str = "int32") -> Value:
    """A register that starts as `value`. TVM would otherwise repeat the expression at each use."""
    (register,) = registers(name, 1, dtype)
    assign(register, value)
    return register


def compute(instruction: str, dtype: str, *operands: Value) -> Value:
    """The result of an instruction with one destination."""
    (result,) = registers(instruction.partition(".")[0], 1, dtype)
    ptx(instruction, result, *operands)
    return result


def load(space: str, name: str, count: int, address: Value, dtype: str = "uint32") -> list[Value]:
    """One load of 1, 2 or 4 words from shared or global memory."""
    words = registers(name, count, dtype)
    ptx(f"ld.{space}{_vector(count)}.{_WORD[dtype]}", *words, _operand(space, address))
    return words


def store(space: str, address: Value, words: Sequence[Value], dtype: str = "uint32") -> None:
    ptx(f"st.{space}{_vector(len(words))}.{_WORD[dtype]}", _operand(space, address), *words)


_WORD = {"uint32": "b32", "float32": "f32"}


def _vector(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def _operand(space: str, address: Value) -> Value:
    return pointer(address) if space == "global" else u32(address)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def either(condition: Value, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    with T.If(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()


@contextmanager
def loop(name: str, start: Value, stop: Value, step: Value = 1) -> Iterator[Value]:
    index = variable(name, start)
    with T.While(index < stop):
        yield index
        assign(index, index + step)


@contextmanager
def count_while(name: str, condition: Value) -> Iterator[Value]:
    """A loop that counts its turns. The condition must read a register that the body assigns."""
    turn = variable(name, 0)
    with T.While(condition):
        yield turn
        assign(turn, turn + 1)


@contextmanager
def repeat(name: str, count: Value) -> Iterator[Value]:
    """A counted loop that the compiler must not unroll."""
    with T.serial(count, unroll=False) as index:
        yield IRBuilder.name(name, index)


def elected() -> Value:
    """True in one lane of a converged warp."""
    return T.cuda.elect_sync()


def sync_warp() -> None:
    T.evaluate(T.cuda.warp_sync())


def sync_threads(barrier: Value, threads: int) -> None:
    ptx("bar.sync", u32(barrier), u32(threads))


def call(name: str, source: str, *arguments: Value) -> None:
    """Calls a CUDA function, whose source is pasted into the kernel's file."""
    T.evaluate(T.cuda.func_call(name, *arguments, source_code=source))


def call_for_word(name: str, source: str, *arguments: Value) -> Value:
    result = T.cuda.func_call(name, *arguments, source_code=source, return_type="uint32")
    return variable(name + "_result", result, "uint32")


def permute(low: Value, high: Value, selector: Value) -> Value:
    """Four of the eight bytes, which the selector's nibbles number from 0 to 7."""
    return compute("prmt.b32", "uint32", *map(u32, (low, high, selector)))


def and_or(word: Value, mask: int, others: Value) -> Value:
    """`word & mask | others` in one instruction."""
    return compute("lop3.b32", "uint32", word, u32(mask), u32(others), 0xEA)


def shuffle(value: Value, lane: Value, dtype: str = "uint32") -> Value:
    """The value that another lane holds."""
    return compute("shfl_sync.idx.b32", dtype, value, u32(lane), u32(31), u32(ALL_LANES))


def ballot(condition: Value) -> Value:
    """A bit for each lane."""
    return compute("vote_sync.ballot.b32", "uint32", condition, u32(ALL_LANES))


def in_any_lane(condition: Value) -> Value:
    return ballot(condition) > u32(0)


def shifted(word: Value, right: int) -> Value:
    return word >> u32(right) if right >= 0 else word << u32(-right)


def choose(index: Value, values: Sequence[Value]) -> Value:
    """Registers cannot be indexed at run time, so this selects."""
    if isinstance(index, int):
        return values[index]
    chosen = values[0]
    for position, value in enumerate(values[1:], 1):
        chosen = select(index >= position, value, chosen)
    return chosen


def pin(register: Value) -> None:
    """Keeps the compiler from moving a use of an accumulator across this point."""
    source = (
        "__device__ __forceinline__ void pin(float& r) "
        '{ asm volatile("" : "+f"(r) :: "memory"); }\n'
        "__device__ __forceinline__ void pin(uint32_t& r) "
        '{ asm volatile("" : "+r"(r) :: "memory"); }\n'
    )
    call("pin", source, register)


def wait_barrier(address: Value, phase: Value) -> None:
    _wait("mbarrier.try_wait.parity.shared::cta.b64", address, phase)


def wait_for_cluster(address: Value, phase: Value) -> None:
    """Waits like `wait_barrier`, and then sees what other blocks stored in shared memory.

    A wait that acquired by itself would cover global memory too, and so would empty the L1 cache.
    """
    _wait("mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64", address, phase)
    call("acquire_shared_memory", _ACQUIRE_SHARED_MEMORY)


def _wait(instruction: str, address: Value, phase: Value) -> None:
    done = variable("done", u32(0), "uint32")
    with T.While(tirx.EQ(done, u32(0))):
        ptx(instruction, done, u32(address), u32(phase))


def equal(left: Value, right: Value) -> Value:
    return (left == right).asobject()


@dataclass
class Thread:
    """Where the running thread is."""

    block: list[Value]
    index: Value
    warp: Value
    lane: Value
    shared: Value  # the address of the block's shared memory


@dataclass
class Function:
    """A kernel under construction: first its parameters, then `enter`, then its body."""

    function: Any = None
    derived: dict[str, Value] = field(default_factory=dict)
    cluster: Sequence[Value] = (1, 1, 1)  # kept here, since TVM needs a constant cluster size
    _scopes: ExitStack = field(default_factory=ExitStack)

    def parameter(self, name: str, dtype: str = "int64", value: Value = None) -> Value:
        """One of the dispatcher's variables, or a `value` that it computes from them.

        That may be an `Expression`, whose names need be no parameters.
        """
        if value is not None:
            self.derived[name] = value
        return T.arg(name, getattr(T, dtype)())

    def tensor_map(
        self,
        name: str,
        dims: Sequence[Value],
        byte_strides: Sequence[Value],
        box: Sequence[Value],
        is_swizzled: bool = True,
    ) -> Value:
        """A TMA map of the bytes at the variable `name`. A swizzle is that of 128 bytes."""
        data = T.arg(name, T.handle("uint8"))
        handle = T.Bind(T.tvm_stack_alloca("tensormap", 1), T.handle("tensormap"))
        IRBuilder.name(f"{name}_map", handle)
        operands = (*dims, *byte_strides, *box, *[1] * len(dims))
        options = {"descriptor_dtype": "uint8", "rank": len(dims), "l2_promotion": 2}
        options["swizzle"] = 3 if is_swizzled else 0
        T.evaluate(T.tensormap_encode_tiled(handle, data, *operands, **options))
        return T.address_of(handle)

    def enter(
        self,
        grid: Sequence[Value],
        threads: int,
        shared_bytes: int = 0,
        resident_blocks: int = 1,
    ) -> Thread:
        T.device_entry()
        self._scopes.enter_context(
            T.attr({"tirx.launch_bounds_min_blocks_per_sm": resident_blocks})
        )
        block = T.cta_id(list(grid))
        index = T.thread_id([threads])
        shared = None
        if shared_bytes:
            pool = T.SMEMPool()
            memory = IRBuilder.name("shared", pool.alloc((shared_bytes,), "uint8", align=1024))
            pool.commit()
            shared = uniform("base", T.cuda.cvta_generic_to_shared(memory.ptr_to([0])))
        blocks = list(block) if len(grid) > 1 else [block]
        return Thread(blocks, index, uniform("warp", u32(index // 32)), index % 32, shared)


def uniform(name: str, value: Value) -> Value:
    """After a shuffle the compiler knows that a warp shares the value, and cannot recompute it."""
    return variable(name, i32(shuffle(value, 0)))


@contextmanager
def function() -> Iterator[Function]:
    kernel = Function()
    with IRBuilder() as builder, T.prim_func(), kernel._scopes:
        yield kernel
    kernel.function = builder.get()
