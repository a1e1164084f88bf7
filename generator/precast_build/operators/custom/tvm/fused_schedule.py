"""Makes one kernel of a function's sweeps. Threads share a row, and move whole vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm import tirx

from precast_build.core.errors import UnsuitedError
from precast_build.operators.custom.tvm import trees
from precast_build.operators.custom.tvm.sweeps import Access, Columns, Sweep, Sweeps
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda.kernels import MOST_THREADS

HEADER = Path(__file__).with_name("rows.cuh")
_WARP = 32
_USUAL_THREADS = 256
_LEAST_BLOCK_THREADS = 128  # when a row has at most a warp
_BLOCK_REGISTERS, _THREAD_REGISTERS, _SPARE_REGISTERS = 65536, 160, 32


@dataclass(frozen=True)
class Split:
    """How the work is divided among threads."""

    threads: int  # of a row, or of a block if `is_flat`
    is_flat: bool = False  # whether each thread has one vector, of whichever row
    is_resident: bool = False  # whether a row is loaded once, into registers


def split_for(sweeps: Sweeps, threads: int, may_hold_rows: bool) -> Split:
    """With 0 threads it chooses them. Raises UnsuitedError if that many make no sense."""
    is_pointwise = sweeps.reads_only_own_elements()
    if not sweeps.reductions and len(sweeps.results) == 1 and is_pointwise:
        if not may_hold_rows or 0 < threads < _LEAST_BLOCK_THREADS:
            raise UnsuitedError("it has no rows")
        return Split(threads or _USUAL_THREADS, is_flat=True)
    if not is_pointwise and not sweeps.reads_only_own_rows():
        raise UnsuitedError("it reads other rows of an operand that it updates")
    widths = [trees.constant(sweep.columns.vectors) or 0 for sweep in sweeps.all]
    if may_hold_rows and all(widths):
        most = 1 << (max(widths) - 1).bit_length()  # a vector for each thread
        if threads > max(most, _WARP):
            raise UnsuitedError("its rows are too short for so many threads")
        usual = min(max(most // 2, _WARP), _USUAL_THREADS)
        counts = [threads] if threads else [n for n in (usual, 512, MOST_THREADS) if n >= usual]
        for count in counts:
            if _fits_registers(sweeps, count):
                return Split(min(count, most), is_resident=True)
        if threads:
            raise UnsuitedError("its rows do not fit the registers of so few threads")
    if not is_pointwise:
        raise UnsuitedError("it updates an operand whose rows do not fit in registers")
    return Split(threads or _USUAL_THREADS)


def _fits_registers(sweeps: Sweeps, threads: int) -> bool:
    """Allows a register for each element that is held, since most are widened to float32."""
    held = {load for sweep in sweeps.all for load in sweep.loads if load.held is not None}
    columns = [load.columns for load in held] + [max(sweeps.all, key=_elements).columns]
    registers = sum(ceil_div(int(item.vectors), threads) * item.lanes for item in columns)
    return bool(registers + _SPARE_REGISTERS <= min(_THREAD_REGISTERS, _BLOCK_REGISTERS // threads))


def _elements(sweep: Sweep) -> int:
    return int(sweep.columns.vectors) * sweep.columns.lanes


def schedule(function: Any, sweeps: Sweeps, split: Split) -> Any:
    return trees.with_root(function, [], [_Kernel(sweeps, split).build()])


class _Kernel:
    def __init__(self, sweeps: Sweeps, split: Split) -> None:
        self._sweeps, self._split = sweeps, split
        self._block, self._thread = trees.index_variable("block"), trees.index_variable("thread")
        self._first = trees.index_variable("first")  # this thread's first vector
        self._allocations: list[Any] = []
        self._registers: dict[Access, Any] = {}
        self._may_store = None

    def build(self) -> Any:
        rows, threads = self._sweeps.rows, self._split.threads
        count = trees.product(list(rows.values()))
        is_inside = None
        if self._split.is_flat:
            extents = [*rows.values(), self._sweeps.results[0].columns.vectors]
            number = self._block * threads + self._thread
            indices = trees.unravel(number, extents)
            blocks = ceil_div(trees.product(extents), threads)
            is_inside = number < trees.product(extents)
        elif threads > _WARP:
            indices = [*trees.unravel(self._block, list(rows.values())), self._thread]
            blocks = count
        else:
            # Threads beyond the last row repeat it, since their warp's shuffles need them.
            block_rows = _LEAST_BLOCK_THREADS // threads
            row = self._block * block_rows + self._thread // threads
            indices = trees.unravel(tirx.min(row, count - 1), list(rows.values()))
            indices.append(self._thread % threads)
            self._may_store = row < count
            blocks, threads = ceil_div(count, block_rows), _LEAST_BLOCK_THREADS
        place = map(tirx.Bind, [*rows, self._first], indices)
        work = self._resident() if self._split.is_resident else self._streaming()
        body = trees.when(is_inside, tirx.stmt_seq(*self._allocations, *place, *work))
        return trees.launch(self._block, blocks, self._thread, threads, body)

    def _resident(self) -> list[Any]:
        """All loads go first, so that they wait for memory together, and all stores go last."""
        sweeps = self._sweeps
        loads = dict.fromkeys(load for sweep in sweeps.all for load in _held(sweep))
        work = [self._turns(load.columns, self._loading([load])) for load in loads]
        for sweep in sweeps.reductions:
            work += self._reduction(sweep, [])
        work += [self._turns(sweep.columns, self._computing(sweep)) for sweep in sweeps.results]
        if not sweeps.reads_only_own_elements():
            work.append(tirx.Evaluate(tirx.call_extern("void", "__syncthreads")))
        return work + [self._turns(sweep.columns, self._storing(sweep)) for sweep in sweeps.results]

    def _streaming(self) -> list[Any]:
        work = []
        for sweep in self._sweeps.reductions:
            work += self._reduction(sweep, _held(sweep))
        for sweep in self._sweeps.results:
            steps = (self._loading(_held(sweep)), self._computing(sweep), self._storing(sweep))
            work.append(self._turns(sweep.columns, *steps))
        return work

    def _turns(self, columns: Columns, *steps: Callable[[Any], list[Any]]) -> Any:
        """Runs the steps for each of this thread's vectors. A step gets the vector's first slot."""
        threads, turn = self._split.threads, trees.index_variable("turn")
        slot = turn * columns.lanes if self._split.is_resident else tirx.const(0, "int32")
        vector = self._first if self._split.is_flat else turn * threads + self._first
        body = tirx.stmt_seq(*(statement for step in steps for statement in step(slot)))
        body = trees.substitute(body, {columns.vector: vector})
        if self._split.is_flat:
            return body
        if not self._split.is_resident:
            return trees.loop(turn, ceil_div(columns.vectors - self._first, threads), body)
        if int(columns.vectors) % threads:
            body = trees.when(vector < columns.vectors, body)
        turns = ceil_div(int(columns.vectors), threads)
        return trees.loop(turn, turns, body, tirx.ForKind.UNROLLED)

    def _allocate(self, name: str, dtype: str, count: int) -> Any:
        buffer = tirx.decl_buffer((count,), dtype, name, scope="local", layout=None)
        self._allocations.append(tirx.AllocBuffer(buffer))
        return buffer

    def _registers_of(self, access: Access) -> Any:
        if access not in self._registers:
            count = access.columns.lanes
            if self._split.is_resident:
                count *= ceil_div(int(access.columns.vectors), self._split.threads)
            name, dtype = f"{access.buffer.name}_held", trees.dtype_of(access.buffer)
            self._registers[access] = self._allocate(name, dtype, count)
        return self._registers[access]

    def _loading(self, loads: Sequence[Access]) -> Callable[[Any], list[Any]]:
        def copy(load: Access, slot: Any) -> Any:
            to = tirx.BufferLoad(self._registers_of(load), [slot])
            return trees.when(load.condition, _copy(load.columns, to, _first_element(load)))

        return lambda slot: [copy(load, slot) for load in loads]

    def _storing(self, sweep: Sweep) -> Callable[[Any], list[Any]]:
        columns = sweep.columns

        def copy(store: Access, slot: Any) -> Any:
            registers = self._registers_of(store)
            if store.is_vector:
                return _copy(columns, _first_element(store), tirx.BufferLoad(registers, [slot]))
            value = tirx.BufferLoad(registers, [slot + columns.lane])
            return _lanes(columns, tirx.BufferStore(store.buffer, value, store.indices))

        return lambda slot: [
            trees.when(self._may_store, copy(store, slot)) for store, _ in sweep.stores
        ]

    def _computing(self, sweep: Sweep) -> Callable[[Any], list[Any]]:
        def assignments(slot: Any) -> list[Any]:
            return [
                tirx.BufferStore(self._registers_of(store), value, [slot + sweep.columns.lane])
                for store, value in sweep.stores
            ]

        return lambda slot: [self._elements(sweep, slot, assignments(slot))]

    def _reduction(self, sweep: Sweep, loads: Sequence[Access]) -> list[Any]:
        dtype = trees.dtype_of(sweep.total)
        partial = self._allocate(f"{sweep.total.name}_partial", dtype, 1)
        own = tirx.BufferLoad(partial, [0])
        update = tirx.BufferStore(partial, sweep.reducer(own, sweep.term), [0])
        number = self._sweeps.reductions.index(sweep)
        options = f"precast::k{sweep.reducer.__name__}, {self._split.threads}, {number}"
        steps = (self._loading(loads), lambda slot: [self._elements(sweep, slot, [update])])
        return [
            tirx.BufferStore(partial, sweep.initial, [0]),
            self._turns(sweep.columns, *steps),
            tirx.Bind(sweep.total, tirx.call_extern(dtype, f"precast::reduce<{options}>", own)),
        ]

    def _elements(self, sweep: Sweep, slot: Any, statements: Sequence[Any]) -> Any:
        """Runs the statements for each element of a vector."""
        index = slot + sweep.columns.lane
        held = {
            load.held: tirx.BufferLoad(self._registers_of(load), [index]) for load in _held(sweep)
        }
        bindings = []
        for variable, value in sweep.bindings:  # TVM would inline a `Bind` at each of its uses.
            register = self._allocate(variable.name, trees.dtype_of(variable), 1)
            bindings.append(tirx.BufferStore(register, value, [0]))
            held[variable] = tirx.BufferLoad(register, [0])
        return _lanes(sweep.columns, trees.substitute(tirx.stmt_seq(*bindings, *statements), held))


def _held(sweep: Sweep) -> list[Access]:
    return [load for load in sweep.loads if load.held is not None]


def _lanes(columns: Columns, body: Any) -> Any:
    lane = trees.index_variable("lane")
    body = trees.substitute(body, {columns.lane: lane})
    return trees.loop(lane, columns.lanes, body, tirx.ForKind.UNROLLED)


def _first_element(access: Access) -> Any:
    element = tirx.BufferLoad(access.buffer, access.indices)
    return trees.substitute(element, {access.columns.lane: 0})


def _copy(columns: Columns, to: Any, source: Any) -> Any:
    function = f"precast::copy_elements<{columns.lanes}>"
    return tirx.Evaluate(
        tirx.call_extern("void", function, tirx.address_of(to), tirx.address_of(source))
    )
