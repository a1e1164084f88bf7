"""How a persistent block gets its items: one warp finds them, and the others follow it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from precast_build.operators.matmul.layout import WARP
from precast_build.operators.matmul.templates import overlap
from precast_build.operators.matmul.templates.context import Context
from precast_build.operators.moe import resources
from precast_build.operators.moe.resources import Entries
from precast_build.operators.moe.templates.entries import Entry
from precast_build.operators.moe.templates.work import (
    Arguments,
    Item,
    count_items,
    find_share,
)
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_STEPS_OF_NOTICE = 6  # which take about as long as it does to find an item and fill its entry
COPIES_ARRIVE = "cp.async.mbarrier.arrive.noinc.shared.b64"


class Queue:
    """The ring of entries, which every other warp reads. One without tokens ends it."""

    def __init__(self, context: Context, arguments: Arguments) -> None:
        self._context, self._arguments = context, arguments
        self._entries = Entries(context.format, context.schedule)

    def open(self) -> None:
        readers = resources.block_threads(self._context.schedule) - WARP
        for number in range(self._entries.count):
            ir.ptx("mbarrier.init.shared.b64", self._full(number), ir.u32(WARP + 1))
            ir.ptx("mbarrier.init.shared.b64", self._empty(number), ir.u32(readers))
        ir.ptx("mbarrier.init.shared.b64", self._wanted(), ir.u32(1))

    def _wanted(self) -> Value:
        return self._full(2 * self._entries.count)

    def ask_for_next(self, step: Value) -> None:
        """Shortly before the last of an item's steps is fetched."""
        is_due = ir.equal(step, ir.maximum(self._arguments.steps - _STEPS_OF_NOTICE, 0))
        with ir.when(ir.all_of(is_due, ir.equal(self._context.thread.lane, 0))):
            ir.ptx("mbarrier.arrive.shared.b64", self._wanted())

    def _full(self, number: Value) -> Value:
        return ir.u32(self._context.thread.shared + self._entries.barriers + number * 8)

    def _empty(self, number: Value) -> Value:
        return self._full(number + self._entries.count)

    def fill(self, workers: Value) -> None:
        """Without tickets, each lane looks up one of the worker's next 32 items.

        With them, a worker takes the next item of all just as it needs one. Those that share their
        weights then start together, and so meet in L2.
        """
        context, arguments, lane = self._context, self._arguments, self._context.thread.lane
        with ir.when(ir.equal(arguments.is_routed_early, 0)):
            overlap.await_previous_kernel()
        ahead = Item(*(ir.variable(name, 0) for name in Item._fields))
        tokens, total = ir.variable("tokens", 1), count_items(arguments)
        with ir.count_while("turn", tokens > 0) as turn:
            number = ir.variable("number", context.thread.block[0] + (turn + lane) * workers)
            owner = ir.variable("owner", ir.select(arguments.tickets > 0, 0, turn % WARP))
            with ir.when(ir.all_of(arguments.tickets > 0, turn > 0)):
                ir.wait_barrier(self._wanted(), (turn - 1) % 2)
                ir.assign(number, workers + self._take_ticket())
            with ir.when(ir.equal(owner, 0)):
                found = find_share(arguments, context.schedule, number, total, workers)
                ir.assign_all(ahead, found)
            item = Item(*(ir.i32(ir.shuffle(ir.u32(value), owner)) for value in ahead))
            lap, place = ir.divide(turn, self._entries.count)
            ir.wait_barrier(self._empty(place), lap % 2 ^ 1)
            entry = Entry(context, arguments, place)
            with ir.when(item.tokens > 0):
                entry.copy_pairs(item, lane, WARP)
                entry.copy_row_terms(item, lane, WARP)
            ir.ptx(COPIES_ARRIVE, self._full(place))
            with ir.when(ir.equal(lane, 0)):
                entry.write_header(item)
                ir.ptx("mbarrier.arrive.shared.b64", self._full(place))
            ir.sync_warp()
            ir.assign(tokens, item.tokens)
        ir.ptx("cp.async.wait_all")

    def _take_ticket(self) -> Value:
        ticket, counter = ir.variable("ticket", ir.u32(0), "uint32"), self._arguments.tickets
        with ir.when(ir.equal(self._context.thread.lane, 0)):
            ir.ptx("atom.global.add.u32", ticket, ir.pointer(counter), ir.u32(1))
        return ir.uniform("ticket", ticket)

    @contextmanager
    def items(self) -> Iterator[tuple[Entry, Item]]:
        tokens = ir.variable("tokens", 1)
        with ir.count_while("turn", tokens > 0) as turn:
            lap, place = ir.divide(turn, self._entries.count)
            ir.wait_barrier(self._full(place), lap % 2)
            entry = Entry(self._context, self._arguments, place)
            item = entry.read_header()
            ir.assign(tokens, ir.uniform("tokens", ir.u32(item.tokens)))
            with ir.when(tokens > 0):
                yield entry, item._replace(tokens=tokens)
            ir.ptx("mbarrier.arrive.shared.b64", self._empty(place))
