"""Hopper's kernel for prompts: two warpgroups of 64 rows each, which multiply by `wgmma`.

They take turns at the tensor cores. In its turn a warpgroup starts one step's scores and the step
before's values, and it works out the softmax while the other has its turn.
"""

from __future__ import annotations

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Arguments
from precast_build.operators.attention.templates.copies import Copier
from precast_build.operators.attention.templates.hopper_loads import Producer, TensorMaps
from precast_build.operators.attention.templates.hopper_memory import (
    CONSUMER_WARPS,
    PANEL_ROW_BYTES,
    SLOTS,
    Memory,
    swizzled,
)
from precast_build.operators.attention.templates.items import Division, Item, Items
from precast_build.operators.attention.templates.operands import Heads
from precast_build.operators.attention.templates.parameters import Parameters
from precast_build.operators.attention.templates.pieces import Pieces
from precast_build.operators.attention.templates.sequences import Row, zero_spare_tokens
from precast_build.operators.attention.templates.softmax import Finish, Softmax, of_half
from precast_build.operators.attention.tiling import HOPPER_ROWS, WARP, WARP_ROWS
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

_CONSUMERS, _THREADS = CONSUMER_WARPS * WARP, (CONSUMER_WARPS + SLOTS) * WARP
_CONSUMER_REGISTERS = {64: 208, 96: 216, 128: 224, 256: 224}  # by head size
_ALL_REGISTERS = 3 * 168  # of one thread from each warpgroup
_FIRST_TURN_BARRIER = 1
_DEPTH = 16  # of one instruction
_EIGHT_ROWS_BYTES = 8 * PANEL_ROW_BYTES
_KEYS, _VALUES = 0, 2  # their first slots


def _descriptor(address: Value, panel_bytes: int = 16) -> Value:
    """Of a tile under the 128-byte swizzle. Only one that is transposed needs `panel_bytes`."""
    start = ir.cast(
        "uint64", ir.u32(ir.uniform("tile", ir.u32(address))) >> ir.u32(4) & ir.u32(0x3FFF)
    )
    fields = (1 << 62) | (_EIGHT_ROWS_BYTES >> 4 << 32) | (panel_bytes >> 4 << 16)
    return ir.variable("descriptor", start | ir.u64(fields), "uint64")


def _pin(registers: list[Value]) -> None:
    for register in registers:
        ir.pin(register)


class _Consumer:
    def __init__(
        self, format: Format, arguments: Arguments, memory: Memory, thread: ir.Thread
    ) -> None:
        self._format, self._arguments, self._memory, self._thread = (
            format,
            arguments,
            memory,
            thread,
        )
        self._team = thread.warp >> 2
        self._step = ir.variable("step", 0)  # counted over all items
        self._buffer = ir.variable("buffer", 0)
        self._scores = do.floats("scores", memory.keys // 2, 0)
        self._weights = ir.registers("weights", memory.keys // 4)
        self._sums = ir.registers("sums", format.head_size // 2, "float32")

    def run(self, items: Items) -> None:
        with ir.when(self._team > 0):
            self._pass_turn()
        self._copy_queries(items, self._buffer)
        with ir.count_while("item", items.has_more()):
            self._attend(items)

    def _attend(self, items: Items) -> None:
        format, memory, thread = self._format, self._memory, self._thread
        item = items.coming.copy()
        first_key, steps, _ = item.steps()
        softmax = Softmax(format, item.sequence, item.kv_head, self._first_row(item), thread.lane)
        queries = _descriptor(memory.queries(self._buffer) + self._team * 64 * PANEL_ROW_BYTES)
        ir.ptx("cp.async.wait_all")
        ir.ptx("fence.proxy.async.shared::cta")

        present = self._start_scores(queries)
        self._pass_turn()
        if memory.query_buffers > 1:
            items.advance()
            self._copy_queries(items, self._buffer ^ 1)
        self._await_products(0, self._scores)
        factor = self._ready_scores(softmax, first_key, present)
        softmax.weigh_first(self._scores, factor, self._weights)
        ir.assign_all(self._sums, [ir.f32(0)] * len(self._sums))

        with ir.repeat("turn", steps - 1):
            ir.assign(self._step, self._step + 1)
            ir.assign(first_key, first_key + memory.keys)
            present = self._start_scores(queries)
            self._start_values(self._step - 1)
            self._pass_turn()
            self._await_products(1, self._scores)
            factor = self._ready_scores(softmax, first_key, present)
            self._await_products(0, self._sums + self._weights)
            self._release(_VALUES, self._step - 1)
            softmax.weigh_hopefully(self._scores, factor, self._weights, self._sums)

        self._await_turn()
        self._start_values(self._step)
        self._pass_turn()
        self._finish(item, softmax)
        ir.assign(self._step, self._step + 1)
        if memory.query_buffers > 1:
            ir.assign(self._buffer, self._buffer ^ 1)
        else:
            items.advance()
            self._copy_queries(items, self._buffer)

    def _first_row(self, item: Item) -> Value:
        return item.first_row + self._thread.warp * WARP_ROWS

    def _await_turn(self) -> None:
        ir.sync_threads(_FIRST_TURN_BARRIER + self._team, _CONSUMERS)

    def _pass_turn(self) -> None:
        ir.ptx("bar.arrive", ir.u32(_FIRST_TURN_BARRIER + 1 - self._team), ir.u32(_CONSUMERS))

    def _await_slot(self, first_slot: int, step: Value) -> Value:
        slot = ir.variable("slot", first_slot + (step & 1))
        ir.wait_barrier(self._memory.full(slot), (step >> 1) & 1)
        return slot

    def _release(self, first_slot: int, step: Value) -> None:
        with ir.when(ir.equal(self._thread.lane, 0)):
            ir.ptx("mbarrier.arrive.shared.b64", self._memory.empty(first_slot + (step & 1)))

    def _await_products(self, still_running: int, results: list[Value]) -> None:
        ir.ptx("wgmma.wait_group.sync.aligned", still_running)
        _pin(results)

    def _multiply(self, results: list[Value], *operands: Value) -> None:
        types = ".".join([numbers.PTX_TYPE[self._format.dtype]] * 2)
        shape = f"m64n{len(results) * 2}k{_DEPTH}"
        ir.ptx(f"wgmma.mma_async.sync.aligned.{shape}.f32.{types}", *results, *operands)

    def _start_scores(self, queries: Value) -> list[Value]:
        """Waits for the turn, and gives the bits of the keys that the cache holds."""
        memory = self._memory
        slot = self._await_slot(_KEYS, self._step)
        present = ir.load("shared", "present", memory.keys // WARP, memory.present(slot))
        keys = _descriptor(memory.slot(slot))
        self._await_turn()
        _pin(self._scores)
        ir.ptx("wgmma.fence.sync.aligned")
        for offset in range(0, self._format.head_size * 2, _DEPTH * 2):
            panel, within = divmod(offset, PANEL_ROW_BYTES)
            left = queries + ir.u64((panel * memory.query_panel_bytes + within) >> 4)
            right = keys + ir.u64((panel * memory.panel_bytes + within) >> 4)
            self._multiply(self._scores, left, right, ir.boolean(offset > 0), 1, 1, 0, 0)
        ir.ptx("wgmma.commit_group.sync.aligned")
        return present

    def _start_values(self, step: Value) -> None:
        memory = self._memory
        values = _descriptor(memory.slot(self._await_slot(_VALUES, step)), memory.panel_bytes)
        _pin(self._sums + self._weights)
        ir.ptx("wgmma.fence.sync.aligned")
        for number in range(memory.keys // _DEPTH):
            right = values + ir.u64((number * _DEPTH * PANEL_ROW_BYTES) >> 4)
            left = self._weights[4 * number :][:4]
            self._multiply(self._sums, *left, right, ir.boolean(True), 1, 1, 1)
        ir.ptx("wgmma.commit_group.sync.aligned")

    def _ready_scores(self, softmax: Softmax, first_key: Value, present: list[Value]) -> Value:
        """Caps and hides them, and gives the factor that they lack."""
        hides_any = softmax.hides_any(first_key, self._memory.keys, present)
        self._release(_KEYS, self._step)
        factor = softmax.scale(self._scores)
        with ir.when(hides_any):
            softmax.hide(self._scores, first_key, present)
        return factor

    def _own_rows(self, buffer: Value) -> Value:
        return self._memory.queries(buffer) + self._thread.warp * WARP_ROWS * PANEL_ROW_BYTES

    def _copier(self) -> Copier:
        layout = swizzled(self._memory.query_panel_bytes)
        return Copier(self._format.head_size * 2, layout, self._thread.lane)

    def _rows_in(self, array: Heads, item: Item) -> tuple[Value, Value]:
        """As a `Copier` takes them."""
        row = Row.of(item.sequence, item.kv_head, self._first_row(item) + self._thread.lane)
        return row.address_in(array), ir.ballot(row.is_live)

    def _copy_queries(self, items: Items, buffer: Value) -> None:
        """Those of the coming item. Each warp copies its own rows."""
        with ir.when(items.has_more()):
            rows = self._rows_in(self._arguments.q, items.coming)
            self._copier().start(*rows, self._own_rows(buffer), WARP_ROWS)

    def _finish(self, item: Item, softmax: Softmax) -> None:
        pieces = Pieces(self._format, item.division.scratch, self._thread, CONSUMER_WARPS)
        others = item.steps().pieces - 1
        self._await_products(0, self._sums)
        self._release(_VALUES, self._step)

        def store() -> None:
            pieces.absorb(others, softmax, self._sums)
            self._store(item, softmax)

        ir.either(item.piece > 0, lambda: pieces.hand_over(softmax, self._sums), store)

    def _store(self, item: Item, softmax: Softmax) -> None:
        """The results pass through their queries' place, so that stores are of whole lines."""
        format, lane = self._format, self._thread.lane
        finishes = []
        for half, total in enumerate(softmax.row_totals()):
            number = self._first_row(item) + (lane >> 2) + 8 * half
            row = Row.of(item.sequence, item.kv_head, number)
            finishes.append(Finish(format, self._arguments, row, item.kv_head))
            finishes[-1].take(softmax.peaks[half], total)
        rows, base = self._rows_in(self._arguments.y, item), self._own_rows(self._buffer)
        layout = swizzled(self._memory.query_panel_bytes)
        first = do.held(base + layout.offset(lane & 15, lane >> 4))
        for number in range(len(self._sums) // 8):
            sums = self._sums[8 * number :][:8]
            upper, lower = (item.words(of_half(sums, half)) for half, item in enumerate(finishes))
            address = ir.u32(layout.moved(first, 0, 2 * number))
            words = upper[0], lower[0], upper[1], lower[1]
            ir.ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16", address, *words)
        ir.sync_warp()
        chunks = self._copier().chunks(*rows, base, WARP_ROWS)
        loaded = [(chunk, ir.load("shared", "results", 4, chunk.in_shared)) for chunk in chunks]
        for chunk, results in loaded:
            with ir.when(chunk.exists):
                ir.store("global", chunk.in_global, results)
        ir.sync_warp()


def hopper_kernel(kernel: ir.Function, format: Format) -> None:
    parameters = Parameters(kernel)
    arguments, memory = Arguments(parameters, format.cache_bytes), Memory(format)
    division = Division(parameters, HOPPER_ROWS, memory.keys)
    blocks = division.blocks
    maps = None if format.has_fp8_cache else TensorMaps(parameters, format, memory.keys)
    thread = kernel.enter([blocks], _THREADS, memory.size)
    memory.base = thread.shared
    producer = Producer(format, arguments, memory, thread, maps)
    with ir.when(thread.warp >= CONSUMER_WARPS):
        producer.open()
    ir.sync_threads(0, _THREADS)

    registers = _CONSUMER_REGISTERS[format.head_size]

    def produce() -> None:
        ir.ptx("setmaxnreg.dec.sync.aligned.u32", _ALL_REGISTERS - 2 * registers)
        do.await_previous_kernel()
        items = Items(arguments, division, thread, memory.locker(thread.index))
        producer.run(items)
        warp = thread.block[0] * SLOTS + thread.warp - CONSUMER_WARPS
        zero_spare_tokens(
            arguments, items.span(), format.head_size, warp, blocks * SLOTS, thread.lane
        )

    def consume() -> None:
        ir.ptx("setmaxnreg.inc.sync.aligned.u32", registers)
        consumer = _Consumer(format, arguments, memory, thread)
        do.await_previous_kernel()
        consumer.run(Items(arguments, division, thread, memory.locker(thread.index)))

    ir.either(thread.warp >= CONSUMER_WARPS, produce, consume)
