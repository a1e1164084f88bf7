"""How attention and RoPE are called. docs/c.md explains each name to C's callers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from precast_build.operators.fixed.conditions import choose, is_positive
from precast_build.spec.dtypes import ACTIVATION_TYPES
from precast_build.spec.expression import Expression, combine
from precast_build.spec.signature import (
    INPUT,
    OUTPUT,
    UPDATED,
    Attribute,
    Operand,
    Scalar,
    Signature,
    Size,
)

HEAD_SIZES = (64, 96, 128, 256)
FP8_CACHES = ("fp8_e4m3", "fp8_e5m2")

BATCH, TOKENS, HEADS, KV_HEADS, PAGE_SIZE = map(
    Expression, ("batch", "tokens", "heads", "kv_heads", "page_size")
)
EDGES = Expression("edges") + Expression("wide_edges")
IS_PACKED = is_positive(EDGES)  # If so, q's batch is 1, and query_starts divides its tokens.
SEQUENCES = choose(IS_PACKED, EDGES - 1, BATCH)
GROUP = combine("max", HEADS // KV_HEADS, 1)
# The keys that a sequence has room for. Without a page table, it has one page.
CAPACITY = Expression("width") * Expression("wide_width") * PAGE_SIZE

_ANY_SIZE = 2**48  # elements, since these kernels' addresses have 64 bits
_SCALE_SIZES = (Size("k_scales", default=1), Size("v_scales", default=1))
_ROTARY_SIZES = tuple(
    Size(name, least=0, default=0) for name in ("table_rows", "turned", "q_normed", "k_normed")
)
_ROTARY_SCALARS = (Scalar("interleaved", "int32", "0"), Scalar("eps", "float32", "1e-6"))
_DEPENDENT_LAUNCH = Scalar("dependent_launch", "int32", "1")


@dataclass(frozen=True)
class Format:
    """All that is built into a kernel of attention."""

    dtype: str
    cache: str  # the same, or one of FP8_CACHES
    head_size: int

    @property
    def name(self) -> str:
        cache = f"_{self.cache}" if self.has_fp8_cache else ""
        return f"d{self.head_size}_{self.dtype}{cache}"

    @property
    def has_fp8_cache(self) -> bool:
        return self.cache in FP8_CACHES

    @property
    def cache_bytes(self) -> int:
        """Of one element."""
        return element_bytes(self.cache)

    @property
    def row_bytes(self) -> int:
        """Of one head in the cache."""
        return self.head_size * self.cache_bytes


def element_bytes(dtype: str) -> int:
    return 1 if dtype in FP8_CACHES else 2


def attention_signature(format: Format, appends: bool) -> Signature:
    dtype, size = format.dtype, format.head_size
    cache_type, role = ACTIVATION_TYPES[format.cache].storage, UPDATED if appends else INPUT
    cache_shape = ("pages", PAGE_SIZE, KV_HEADS, size)
    operands = [
        _strided("q", dtype, BATCH, TOKENS, HEADS, size),
        _strided("k", cache_type, *cache_shape, role=role),
        _strided("v", cache_type, *cache_shape, role=role),
        _strided("page_table", "int32", SEQUENCES, "width", is_optional=True),
        _strided("wide_page_table", "int64", SEQUENCES, "wide_width", is_optional=True),
        *_indices("lengths", SEQUENCES),
        _optional("query_starts", "int32", "edges"),
        _optional("wide_query_starts", "int64", "wide_edges"),
        *_indices("key_starts", SEQUENCES),
        *_floats("sinks", dtype, HEADS),
        *_scales(),
    ]
    sizes = [
        Size("batch", varies=True),
        Size("tokens", varies=True),
        *(Size(name, varies=True, least=0) for name in ("pages", "page_size")),
        *(Size(name, varies=True, least=0, default=0) for name in ("edges", "wide_edges")),
        *(Size(name, varies=True, least=0, default=1) for name in ("width", "wide_width")),
        Size("heads"),
        Size("kv_heads"),
        *_SCALE_SIZES,
    ]
    scalars = [
        Scalar("scale", "float32"),
        Scalar("causal", "int32", "1"),
        Scalar("window", "int32", "0"),
        Scalar("soft_cap", "float32", "0.0"),
        Scalar("max_queries", "int32", "0"),
        Scalar("batch_invariant", "int32", "0"),
        _DEPENDENT_LAUNCH,
    ]
    if appends:
        operands += [
            _strided("new_k", dtype, BATCH, TOKENS, KV_HEADS, size),
            _strided("new_v", dtype, BATCH, TOKENS, KV_HEADS, size),
            *_rotary(dtype, is_optional=True),
        ]
        sizes += _ROTARY_SIZES
        scalars += [*_ROTARY_SCALARS, Scalar("read_ahead", "int32", "0")]
    operands.append(_strided("y", dtype, BATCH, TOKENS, HEADS, size, role=OUTPUT))
    attributes = (
        Attribute("appends", "true" if appends else "false"),
        Attribute("cache", format.cache),
        Attribute("dtype", dtype),
        Attribute("head_size", str(size)),
    )
    return Signature(
        "precast.attention", "attention", attributes, tuple(sizes), tuple(scalars), tuple(operands)
    )


def rope_signature(dtype: str, cache: str) -> Signature:
    cache_shape = ("pages", PAGE_SIZE, KV_HEADS, "head_size")
    cache_type = ACTIVATION_TYPES[cache].storage
    operands = (
        _strided("q", dtype, TOKENS, HEADS, "head_size", role=UPDATED),
        _strided("k", dtype, TOKENS, KV_HEADS, "head_size", role=UPDATED),
        *_indices("positions", TOKENS),
        *_rotary(dtype, is_optional=False),
        _strided("v", dtype, TOKENS, KV_HEADS, "head_size", is_optional=True),
        _strided("k_cache", cache_type, *cache_shape, role=UPDATED, is_optional=True),
        _strided("v_cache", cache_type, *cache_shape, role=UPDATED, is_optional=True),
        *_indices("slots", TOKENS),
        *_scales(),
    )
    sizes = (
        Size("tokens", varies=True),
        *(Size(name, varies=True, least=0, default=0) for name in ("pages", "page_size")),
        *(Size(name, least=0) for name in ("heads", "kv_heads")),
        Size("head_size"),
        *_SCALE_SIZES,
        *_ROTARY_SIZES,
    )
    attributes = (Attribute("cache", cache), Attribute("dtype", dtype))
    scalars = (_DEPENDENT_LAUNCH, *_ROTARY_SCALARS)
    return Signature("precast.rope", "rope", attributes, sizes, scalars, operands)


def _operand(name: str, dtype: str, *shape: Any, **facts: Any) -> Operand:
    return Operand(name, dtype, tuple(map(str, shape)), most_elements=_ANY_SIZE, **facts)


def _strided(name: str, dtype: str, *shape: Any, **facts: Any) -> Operand:
    return _operand(name, dtype, *shape, is_strided=True, **facts)


def _optional(name: str, dtype: str, *shape: Any) -> Operand:
    return _operand(name, dtype, *shape, is_optional=True)


def _indices(name: str, length: Any) -> list[Operand]:
    """A call passes at most one of the two."""
    return [_optional(name, "int32", length), _optional(f"wide_{name}", "int64", length)]


def _floats(name: str, dtype: str, length: Any) -> list[Operand]:
    """A call passes at most one of the two."""
    return [_optional(name, "float32", length), _optional(f"narrow_{name}", dtype, length)]


def _scales() -> list[Operand]:
    return [_optional(f"{name}_scale", "float32", f"{name}_scales") for name in "kv"]


def _rotary(dtype: str, is_optional: bool) -> list[Operand]:
    norms = [*_floats("q_norm", dtype, "q_normed"), *_floats("k_norm", dtype, "k_normed")]
    table = _operand("table", "float32", "table_rows", "turned", is_optional=is_optional)
    return [operand._replace(alignment=16) for operand in (table, *norms)]
