"""The parameters of attention's kernels. Each kernel keeps only those that it uses."""

from __future__ import annotations

from typing import Any

from precast_build.operators.attention import signature
from precast_build.operators.attention.templates.operands import (
    Divisor,
    Floats,
    Heads,
    Indices,
    Scales,
    byte_strides,
    integer,
)
from precast_build.operators.attention.tiling import FAR
from precast_build.operators.fixed.conditions import choose, is_positive
from precast_build.spec.expression import Expression, combine
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value


def tokens_of(kernel: ir.Function, name: str) -> Heads:
    """An array like q. In a packed call every sequence's tokens lie along the second axis."""
    outer, *others = byte_strides(name)
    strides = [outer * (1 - signature.IS_PACKED), *others]
    return Heads(kernel, name, Expression(name), strides)


class Cache:
    def __init__(self, kernel: ir.Function, names: tuple[str, str], element_bytes: Any) -> None:
        self.keys, self.values = (
            Heads(kernel, name, Expression(name), byte_strides(name, element_bytes))
            for name in names
        )
        self.k_scale, self.v_scale = Scales(kernel, "k"), Scales(kernel, "v")
        self.pages = integer(kernel, "pages")
        self.by_page_size = Divisor(kernel, "page_size", signature.PAGE_SIZE)

    def has(self, page: Value) -> Value:
        return ir.all_of(page >= 0, page < self.pages)

    def address(self, is_value: Value, page: Value, offset: Value, kv_head: Value) -> Value:
        """0 for a page outside the cache."""
        address = ir.select(is_value, self.values.address, self.keys.address)
        strides = zip(self.values.strides, self.keys.strides, strict=True)
        for index, both in zip((page, offset, kv_head), strides, strict=True):
            address = address + ir.i64(index) * ir.select(is_value, *both)
        return ir.variable("slot", ir.select(self.has(page), address, ir.i64(0)), "int64")


class Arguments:
    def __init__(self, kernel: ir.Function, cache_bytes: Any) -> None:
        self.q, self.y = tokens_of(kernel, "q"), tokens_of(kernel, "y")
        self.cache = Cache(kernel, ("k", "v"), cache_bytes)
        self.page_table = Indices(kernel, "page_table", axes=2)
        self.lengths, self.key_starts = Indices(kernel, "lengths"), Indices(kernel, "key_starts")
        self.query_starts = Indices(kernel, "query_starts")
        self.sinks = Floats(kernel, "sinks")
        self.tokens, self.heads, self.kv_heads = (
            integer(kernel, name) for name in ("tokens", "heads", "kv_heads")
        )
        self.group = integer(kernel, "group", signature.GROUP)
        self.by_group = Divisor(kernel, "group", signature.GROUP)
        self.by_kv_heads = Divisor(kernel, "kv_heads", signature.KV_HEADS)
        self.sequences = integer(kernel, "sequences", signature.SEQUENCES)
        self.capacity = integer(kernel, "capacity", signature.CAPACITY)
        self.usual_length = integer(kernel, "usual_length", signature.PAGE_SIZE)
        window = Expression("window")
        reach = choose(is_positive(window), combine("min", window, FAR), FAR)
        self.behind = integer(kernel, "behind", reach - 1)  # the keys that a query sees
        self.ahead = integer(kernel, "ahead", choose(is_positive(Expression("causal")), 1, reach))
        self.scale = kernel.parameter("scale", "float32")
        self.soft_cap = kernel.parameter("soft_cap", "float32")
        # Sequences of up to this many rows are the decoding kernel's.
        self.few_rows = integer(kernel, "few_rows")


class Place:
    """Where one lane's key lies. Its page is on its way until `address` is called."""

    def __init__(
        self, arguments: Arguments, sequence: Value, place: Value, is_wanted: Value
    ) -> None:
        self._arguments = arguments
        column, self.offset = arguments.cache.by_page_size.divide(place)
        otherwise = ir.select(is_wanted, sequence, FAR)
        table = arguments.page_table
        self._words = table.fetch(sequence, column, otherwise=otherwise, wanted=is_wanted)

    def become(self, other: Place) -> None:
        ir.assign_all([self.offset, *self._words], [other.offset, *other._words])

    def page(self) -> Value:
        return self._arguments.page_table.value(self._words)

    def address(self, is_value: Value, kv_head: Value) -> Value:
        """0 if there is no such key."""
        return self._arguments.cache.address(is_value, self.page(), self.offset, kv_head)
