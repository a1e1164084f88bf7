"""A row of an array in global memory, which threads read and write in runs of 8 elements."""

from __future__ import annotations

from collections.abc import Callable

from precast_build.operators.decoder.sizes import RUN
from precast_build.operators.fixed.conditions import VECTOR_BYTES
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_WORD_BYTES = 4


class Row:
    """Its `stride` counts elements. If it `has_vectors`, it is made of whole aligned runs."""

    def __init__(
        self,
        start: Value,
        width: Value,
        element_bytes: int,
        stride: Value = 1,
        has_vectors: bool = False,
    ) -> None:
        self._has_vectors = has_vectors
        self._start = ir.variable("start", start, "int64")
        self._width, self._bytes, self._stride = width, element_bytes, stride
        self._vector_bytes = min(RUN * element_bytes, VECTOR_BYTES)

    def load(self, run: Value) -> list[Value]:
        """The run's words. Elements beyond the row's end are zeros."""
        words = ir.registers("words", RUN * self._bytes // _WORD_BYTES)
        ir.assign_all(words, [ir.u32(0)] * len(words))

        def load_vector(address: Value, places: slice) -> None:
            ir.assign_all(words[places], ir.load("global", "vector", len(words[places]), address))

        def load_element(address: Value, word: int, shift: int) -> None:
            bits = ir.compute(f"ld.global.u{self._bytes * 8}", "uint32", ir.pointer(address))
            ir.assign(words[word], words[word] | bits << ir.u32(shift))

        self._visit(run, load_vector, load_element)
        return words

    def store(self, run: Value, words: list[Value]) -> None:
        def store_vector(address: Value, places: slice) -> None:
            ir.store("global", address, words[places])

        def store_element(address: Value, word: int, shift: int) -> None:
            bits = words[word] >> ir.u32(shift)
            ir.ptx(f"st.global.u{self._bytes * 8}", ir.pointer(address), bits)

        self._visit(run, store_vector, store_element)

    def _visit(
        self,
        run: Value,
        vector: Callable[[Value, slice], None],
        element: Callable[[Value, int, int], None],
    ) -> None:
        def at_once() -> None:
            for offset in range(0, RUN * self._bytes, self._vector_bytes):
                places = slice(offset // _WORD_BYTES, (offset + self._vector_bytes) // _WORD_BYTES)
                vector(self._start + ir.i64(run) * (RUN * self._bytes) + offset, places)

        def one_by_one() -> None:
            step = self._stride * self._bytes
            address = ir.variable("address", self._start + ir.i64(run) * RUN * step, "int64")
            left = ir.variable("left", self._width - run * RUN)
            for index in range(RUN):
                word, byte = divmod(index * self._bytes, _WORD_BYTES)
                with ir.when(left > index):
                    element(address, word, byte * 8)
                ir.assign(address, address + step)

        is_whole = run < self._width // RUN
        if self._has_vectors:
            with ir.when(is_whole):
                at_once()
            return
        faults = self._start % self._vector_bytes | ir.i64(self._stride - 1)
        ir.either(ir.all_of(is_whole, ir.equal(faults, 0)), at_once, one_by_one)
