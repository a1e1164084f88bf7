"""The parameters of attention's kernels. Each kernel keeps only those that it uses."""

from __future__ import annotations

from typing import Any

from precast_build.operators.attention import signature
from precast_build.operators.attention.templates.operands import (
    Floats,
    Heads,
    Indices,
    Scales,
    byte_strides,
)
from precast_build.operators.attention.templates.parameters import Divisor, Parameters
from precast_build.operators.attention.tiling import FAR
from precast_build.operators.fixed.conditions import choose, is_positive
from precast_build.spec.expression import Expression, combine
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value


def tokens_of(parameters: Parameters, name: str) -> Heads:
    """An array like q. In a packed call every sequence's tokens lie along the second axis."""
    outer, *others = byte_strides(name)
    return Heads.declare(parameters, name, [outer * (1 - signature.IS_PACKED), *others])


class Cache:
    def __init__(self, parameters: Parameters, names: tuple[str, str], element_bytes: Any) -> None:
        self.keys, self.values = (
            Heads.declare(parameters, name, byte_strides(name, element_bytes)) for name in names
        )
        self.k_scale, self.v_scale = Scales(parameters, "k"), Scales(parameters, "v")
        self._pages = parameters.integer("pages")
        self.page_size = Divisor(parameters, "page_size")

    def has(self, page: Value) -> Value:
        return ir.all_of(page >= 0, page < self._pages)

    def half(self, is_value: Value) -> Heads:
        """The keys or the values."""
        return Heads.chosen(ir.select(is_value, 1, 0), [self.keys, self.values])


class Arguments:
    def __init__(self, parameters: Parameters, cache_bytes: Any) -> None:
        self.q, self.y = tokens_of(parameters, "q"), tokens_of(parameters, "y")
        self.cache = Cache(parameters, ("k", "v"), cache_bytes)
        self.page_table = Indices(parameters, "page_table", axes=2)
        self.lengths, self.key_starts, self.query_starts = (
            Indices(parameters, name) for name in ("lengths", "key_starts", "query_starts")
        )
        self.tokens = parameters.integer("tokens")
        self.group = Divisor(parameters, "group", signature.GROUP)
        self.kv_heads = Divisor(parameters, "kv_heads")
        self.sequences = parameters.integer("sequences", signature.SEQUENCES)
        self.capacity = parameters.integer("capacity", signature.CAPACITY)
        # A query sees `behind` keys before its own, and `ahead` from its own on.
        window, is_causal = Expression("window"), is_positive(Expression("causal"))
        reach = choose(is_positive(window), combine("min", window, FAR), FAR)
        self.behind = parameters.integer("behind", reach - 1)
        self.ahead = parameters.integer("ahead", choose(is_causal, 1, reach))
        self.scale, self.soft_cap = parameters.real("scale"), parameters.real("soft_cap")
        # Sequences of up to this many rows are the decoding kernel's.
        self.few_rows = parameters.integer("few_rows")
        with parameters.rare():
            self.sinks = Floats(parameters, "sinks")


class Place:
    """Where one lane's key lies. Its page is on its way until `page` is called."""

    def __init__(
        self, arguments: Arguments, sequence: Value, place: Value, is_wanted: Value
    ) -> None:
        self._table = arguments.page_table
        column, self.offset = arguments.cache.page_size.divide(place)
        otherwise = ir.select(is_wanted, sequence, FAR)
        self._words = self._table.fetch(sequence, column, otherwise=otherwise, wanted=is_wanted)

    def become(self, other: Place) -> None:
        ir.assign_all([self.offset, *self._words], [other.offset, *other._words])

    def page(self) -> Value:
        """It is outside the cache if there is no such key."""
        return self._table.value(self._words)
