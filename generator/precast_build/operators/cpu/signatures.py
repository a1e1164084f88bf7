"""How the CPU's kernels are called. Only the runtime calls them, after its own checks.

Every size may change between calls, every operand is strided, and the caller allocates the results.
A result may be the very array that it is made from, since a task reads its rows before it writes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from precast_build.spec import cpu
from precast_build.spec.expression import names_in
from precast_build.spec.signature import (
    ANY_TYPE,
    INPUT,
    UPDATED,
    Attribute,
    Operand,
    Scalar,
    Signature,
    Size,
    attribute_text,
)

_ANY_SIZE = 2**40


def _read(name: str, *shape: Any, dtype: str = ANY_TYPE, **options: Any) -> Operand:
    axes = tuple(map(str, shape))
    return Operand(name, dtype, axes, INPUT, is_strided=True, most_elements=_ANY_SIZE)._replace(
        **options
    )


def _optional(name: str, *shape: Any, **options: Any) -> Operand:
    return _read(name, *shape, is_optional=True, **options)


def _written(name: str, *shape: Any, **options: Any) -> Operand:
    return _read(name, *shape, role=UPDATED, **options)


def _sizes_in(operand: Operand) -> list[str]:
    return [size for axis in operand.shape for size in names_in(axis)]


def _signature(
    name: str,
    *operands: Operand,
    integers: str = "",
    reals: str = "",
    attributes: Mapping[str, str] | None = None,
) -> Signature:
    # A size is 0 if the operands that show it are left out. The others are 1 in a record that
    # does not name them, and so add no ranges to the selector's table.
    shown = (size for operand in operands for size in _sizes_in(operand))
    needed = {size for item in operands if not item.is_optional for size in _sizes_in(item)}
    sizes = (
        Size(size, varies=True, least=0, default=int(size in needed))
        for size in dict.fromkeys(shown)
    )
    scalars = [Scalar(scalar, "int64") for scalar in integers.split()]
    scalars += [Scalar(scalar, "float64") for scalar in reals.split()]
    values = {"revision": cpu.REVISION, **(attributes or {})}
    named = (Attribute(key, attribute_text(value)) for key, value in values.items())
    return Signature(name, cpu.KIND, tuple(named), tuple(sizes), tuple(scalars), operands)


def matmul(coding: str, inputs: str) -> Signature:
    """Without `pairs` and `blocks`, a row of y is made from that row of x, and from matrix 0."""
    terms = ("matrices", "panels", "runs", cpu.PANEL_ROWS)
    return _signature(
        cpu.MATMUL,
        _read("x", "tokens", "k"),
        _optional("x_scale", "tokens", "scale_count", dtype="float32"),
        _read("x_groups", "runs", dtype="int32"),  # which of x's scales each run has, ascending
        # The column of x at each position of a row of codes, or -1 for padding.
        _optional("order", "matrices", "ordered_positions", dtype="int32"),
        _read("codes", "matrices", "panels", "words", cpu.PANEL_ROWS, dtype="uint32"),
        _read("scales", *terms),
        _optional("zeros", *terms, dtype="uint8"),  # which every integer coding needs
        _optional("offsets", *terms, dtype="float32"),
        _optional("table", "matrices", 16, dtype="float32"),
        _read("global_scale", "matrices", dtype="float32"),
        _optional("bias", "matrices", "n"),
        _optional("operand", "rows", "n"),
        _optional("pairs", "rows", 2, dtype="int32"),  # as the sort writes them, like `blocks`
        _optional("blocks", "block_count", 3, dtype="int32"),
        _written("y", "rows", "n"),  # If it is int32, it gets the plain sums.
        # `common_zero` is the value of all of `zeros`, or else 0. With `is_sorted`, x has a row for
        # each pair. `prefetches` changes only the speed.
        integers="run common_zero prefetches function is_gate is_sorted",
        attributes={"coding": coding, "inputs": inputs},
    )


SORT = _signature(
    cpu.SORT,
    _read("ids", "tokens", "top_k"),
    _optional("expert_map", "routed", dtype="int32"),
    _written("rows", "tokens", "top_k", dtype="int32"),  # each slot's among the pairs, or -1
    _written("pairs", "tokens top_k *", 2, dtype="int32"),  # a row of x, and an expert or -1
    _written("blocks", "block_count", 3, dtype="int32"),  # an expert, a first pair, and a count
    integers="experts slots_per_row",  # of x: top_k, or 1 if x has a row for each slot
)
ACTIVATE = _signature(
    cpu.ACTIVATE,
    _read("gate", "rows", "n"),
    _optional("up", "rows", "n"),
    _written("y", "rows", "n"),
    integers="function",
    reals="limit slope offset",
)
COMBINE = _signature(
    cpu.COMBINE,
    _read("results", "pair_count", "n"),
    _read("rows", "tokens", "top_k", dtype="int32"),
    _optional("weights", "tokens", "top_k"),
    _written("y", "tokens", "n"),
)
NORM = _signature(
    cpu.NORM,
    _read("x", "rows", "n"),
    _read("weight", "n"),
    _written("residual", "rows", "n", is_optional=True),
    _written("y", "rows", "n"),
    reals="eps",
)

_QUERIES, _KEYS = ("tokens", "heads", "size"), ("tokens", "kv_heads", "size")
_CACHE = ("pages", "page_size", "kv_heads", "size")
_CACHE_SCALES = tuple(_optional(n, "kv_heads", dtype="float32") for n in ("k_scale", "v_scale"))
_FACTS = ("tokens", len(cpu.QUERY_FACTS))
ROPE = _signature(
    cpu.ROPE,
    _read("q", *_QUERIES),
    _read("k", *_KEYS),
    _optional("v", *_KEYS),
    _read("positions", "tokens"),
    _optional("slots", "tokens"),
    _optional("table", "table_rows", "turned", dtype="float32"),
    _optional("q_norm", "q_normed"),
    _optional("k_norm", "k_normed"),
    *_CACHE_SCALES,
    _written("k_cache", *_CACHE, is_optional=True),
    _written("v_cache", *_CACHE, is_optional=True),
    _written("new_q", *_QUERIES),
    _written("new_k", *_KEYS, is_optional=True),
    integers="is_interleaved",
    reals="eps",
)
PLACE = _signature(
    cpu.PLACE,
    _read("query_starts", "edges"),
    _optional("lengths", "edges 1 -"),
    _optional("key_starts", "edges 1 -"),
    _optional("page_table", "edges 1 -", "width"),
    _written("facts", *_FACTS, dtype="int64"),
    integers="pages page_size",
)
ATTEND = _signature(
    cpu.ATTEND,
    _read("q", *_QUERIES),
    _read("k", *_CACHE),
    _read("v", *_CACHE),
    _read("facts", *_FACTS, dtype="int64"),
    _optional("page_table", "sequences", "width"),
    _optional("sinks", "heads"),
    *_CACHE_SCALES,
    _written("out", *_QUERIES),
    integers="is_causal window",  # A window or a soft cap of 0 is none.
    reals="scale soft_cap",
)
OTHERS = (SORT, ACTIVATE, COMBINE, NORM, ROPE, PLACE, ATTEND)
