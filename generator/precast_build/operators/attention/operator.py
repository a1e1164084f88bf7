"""The entries of attention and RoPE in the table of operators."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from precast_build.operators.attention import script
from precast_build.operators.attention.signature import (
    BATCH,
    CAPACITY,
    FP8_CACHES,
    HEAD_SIZES,
    HEADS,
    IS_PACKED,
    KV_HEADS,
    PAGE_SIZE,
    TOKENS,
    Format,
    attention_signature,
    rope_signature,
)
from precast_build.operators.attention.tiling import CHUNK_ELEMENTS, FAR, WIDEST_HEAD
from precast_build.operators.fixed.conditions import (
    differ,
    is_given,
    is_outside,
    is_positive,
    lacks_vectors,
)
from precast_build.operators.fixed.kinds import (
    DTYPES,
    Axis,
    FixedOperator,
    FixedRequest,
    fixed_variant,
)
from precast_build.operators.variant import Variant
from precast_build.spec.dtypes import OPERAND_BYTES
from precast_build.spec.expression import Expression
from precast_build.spec.signature import Signature
from precast_build.targets.cuda.architectures import Architecture

_SAME = "same"  # as the type of a cache: that of q
_VECTORS = "a contiguous last axis, with addresses and other strides that are multiples of 16 bytes"
_ROTARY_NEEDS = "turned % 16 == 0, turned <= the head size, norms of one head or of all"
_ATTENTION_NEEDS = (
    f"{_VECTORS}, heads % kv_heads == 0, batch == 1 with query_starts, scale > 0, "
    "1 or kv_heads scales, at most one form of each operand, and under 2**29 pages, keys in a "
    "sequence, and queries times heads"
)
_ROPE_NEEDS = (
    f"{_VECTORS}, head_size % 8 == 0, head_size <= {WIDEST_HEAD}, {_ROTARY_NEEDS}, positions, "
    "1 or kv_heads scales, at most one form of each operand, and under 2**30 slots"
)


@dataclass(frozen=True)
class _AttentionRequest(FixedRequest):
    format: Format
    appends: bool

    def signature(self) -> Signature:
        return attention_signature(self.format, self.appends)

    def variants(self, architecture: Architecture) -> list[Variant]:
        faults = _common_faults(self.signature()) + HEADS % KV_HEADS + IS_PACKED * (BATCH - 1)
        faults += 1 - is_positive(Expression("scale"))  # Its bits have its sign.
        is_divided = is_given("query_starts") + is_given("wide_query_starts")
        faults += differ(is_divided, IS_PACKED)
        for count in (Expression("pages"), CAPACITY, BATCH * TOKENS * HEADS):
            faults += count // (FAR // 2)
        needs = _ATTENTION_NEEDS
        if self.appends:
            faults += _rotary_faults(self.format.head_size)
            needs += f", {_ROTARY_NEEDS}"
        decodes, mixes = script.only_decodes(), script.may_mix()
        unfit = {"decode": 1 - decodes, "mixed": decodes + (1 - mixes), "prompt": decodes + mixes}
        is_hopper = "wgmma" in architecture.templates
        scripts = script.attention_scripts(self.format, self.appends, is_hopper)
        return [fixed_variant(name, scripts[name], unfit[name] + faults, needs) for name in scripts]


@dataclass(frozen=True)
class _RopeRequest(FixedRequest):
    dtype: str
    cache: str

    def signature(self) -> Signature:
        return rope_signature(self.dtype, self.cache)

    def variants(self, architecture: Architecture) -> list[Variant]:
        size = Expression("head_size")
        faults = _common_faults(self.signature()) + _rotary_faults(size)
        faults += size % CHUNK_ELEMENTS + is_outside(size, CHUNK_ELEMENTS, WIDEST_HEAD)
        faults += 1 - is_positive(is_given("positions") + is_given("wide_positions"))
        faults += Expression("pages") * PAGE_SIZE // FAR
        faults += differ(is_given("k_cache"), is_given("v_cache"))
        steps = script.rope_script(self.dtype, self.cache)
        return [fixed_variant("rope", steps, faults, _ROPE_NEEDS)]


def _common_faults(signature: Signature) -> Any:
    operands = {operand.name: operand for operand in signature.operands}
    faults = [
        lacks_vectors(operand, OPERAND_BYTES[operand.dtype])
        for operand in signature.operands
        if operand.is_strided and "page_table" not in operand.name
    ]
    for name in operands:
        for other in {f"wide_{name}", f"narrow_{name}"} & operands.keys():
            faults.append(is_given(name) * is_given(other))
    for name in ("k_scales", "v_scales"):
        faults.append(_is_none_of(Expression(name), [1, KV_HEADS]))
    return sum(faults)


def _rotary_faults(head_size: Any) -> Any:
    turned = Expression("turned")
    faults = turned % (2 * CHUNK_ELEMENTS) + is_positive(turned - head_size)
    faults += differ(is_given("table"), is_positive(turned))
    for name, heads in (("q", HEADS), ("k", KV_HEADS)):
        width = Expression(f"{name}_normed")
        faults += _is_none_of(width, [0, head_size, heads * head_size])
        is_normed = is_given(f"{name}_norm") + is_given(f"narrow_{name}_norm")
        faults += differ(is_normed, is_positive(width)) + is_normed * (1 - is_given("table"))
    return faults


def _is_none_of(value: Any, choices: Iterable[Any]) -> Any:
    result: Any = 1
    for choice in choices:
        result = result * differ(value, choice)
    return result


class Attention(FixedOperator):
    name = "attention"
    axes = (
        DTYPES,
        Axis("head_sizes", "head size", HEAD_SIZES, default=(64, 128)),
        Axis("caches", "type of cache", (_SAME, *FP8_CACHES), default=(_SAME, "fp8_e4m3")),
    )

    def requests_of(self, *values: Any) -> list[FixedRequest]:
        dtype, head_size, cache = values
        format = Format(dtype, dtype if cache == _SAME else cache, head_size)
        return [_AttentionRequest(format, appends) for appends in (False, True)]


class Rope(FixedOperator):
    name = "rope"

    def requests_of(self, *values: Any) -> list[FixedRequest]:
        (dtype,) = values
        return [_RopeRequest(dtype, cache) for cache in (dtype, *FP8_CACHES)]


OPERATORS = (Attention(), Rope())
