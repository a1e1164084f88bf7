"""The rule for `scaled_dot_product_attention`."""

from __future__ import annotations

import math
from typing import Any

import torch

from precast._spec.model_graph import CPU
from precast.torch._graph.lowering import products, reductions, terms
from precast.torch._graph.lowering.calls import Call, Calls
from precast.torch._graph.lowering.rules import Site, rule
from precast.torch._graph.lowering.sizes import Unsupported, product, quotient
from precast.torch._graph.lowering.tensors import Strided, Tensor, computed, in_memory
from precast.torch._graph.lowering.terms import Memory, Term
from precast.torch._graph.values import type_name

HEAD_SIZES = range(8, 129, 8)  # that have a fused kernel


@rule("scaled_dot_product_attention")
def _attention(site: Site, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    mask, dropout, is_causal, scale = options[:4]
    if dropout:
        raise Unsupported("it has dropout: call model.eval() before exporting")
    size = q.shape[-1]
    if mask is not None:
        mask = _additive(mask)
    is_fused = isinstance(size, int) and size in HEAD_SIZES and size == v.shape[-1]
    is_fused &= site.calls.target == CPU or site.dtype != torch.float32
    is_fused &= q.rank == k.rank == v.rank <= 4 and q.shape == site.shape and k.shape == v.shape
    if is_fused and isinstance(scale, int | float | None):
        scale = size**-0.5 if scale is None else float(scale)
        return _fused(site, (q, k, v), mask, is_causal, scale)
    scale = 1.0 / terms.apply("sqrt", terms.to(terms.FLOAT, size)) if scale is None else scale
    return _in_steps(site, (q, k, v), mask, is_causal, scale)


def kernel_for(dtype: torch.dtype, head_size: int) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The fused kernel's name, its attributes, and its table in a catalog."""
    attributes = {"dtype": type_name(dtype), "head_size": head_size}
    table = {"kind": "dense_attention", "dtypes": type_name(dtype), "head_sizes": head_size}
    return "_dense_attention", attributes, table


def _additive(mask: Tensor) -> Tensor | None:
    if mask.dtype == torch.bool:
        mask = mask.mapped(lambda allowed: terms.where(allowed, 0.0, -math.inf), torch.float32)
    return None if terms.known_value(mask.term) == 0 else mask.cast(torch.float32)


def _in_heads(calls: Calls, x: Tensor) -> Strided:
    """Each head's elements must be neighbours, and aligned."""
    strides = x.strided.strides if x.strided else (0,)
    if not (strides[-1] == 1 and calls.is_aligned(x, strides[:-1])):
        x = calls.write(x)
    assert x.strided
    return x.strided


def _fused(
    site: Site, operands: tuple[Tensor, ...], mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    calls, (batch, heads, queries, size) = site.calls, (1, 1, *site.shape)[-4:]
    kv_heads, keys = (1, *operands[1].shape)[-3:-1]
    inputs = {}
    for name, x in zip("qkv", operands, strict=True):
        shape = (batch, *(1, *x.shape)[-3:])
        inputs[name] = _in_heads(calls, calls.broadcast(x.cast(site.dtype), shape))
    if mask is not None:
        strided = calls.stored(mask).expanded((batch, heads, queries, keys)).strided
        assert strided
        inputs["mask"] = strided
    y = Memory(site.dtype, product(site.shape))
    operator, attributes, table = kernel_for(site.dtype, size)
    call = Call(
        operator=operator,
        needs=table,
        sizes={"batch": batch, "heads": heads, "kv_heads": kv_heads}
        | {"queries": queries, "keys": keys},
        inputs=inputs,
        outputs={"y": y},
        attributes=attributes,
        scalars={"scale": scale, "is_causal": int(is_causal)},
    )
    calls.add(call)
    return calls.reshaped(in_memory(y, (batch, queries, heads, size)).transposed(1, 2), site.shape)


def _in_steps(
    site: Site, operands: tuple[Tensor, ...], mask: Tensor | None, is_causal: bool, scale: Any
) -> Tensor:
    """Two products in float32, with all the scores in memory between them."""
    calls = site.calls
    q, k, v = (_with_heads(calls, x, site).cast(torch.float32) for x in operands)
    scoring = products.resized(site, (*site.shape[:-1], k.shape[-2]), torch.float32)
    scores = products.matmul(scoring, q, k.transposed(), products.Epilogue())
    scores = scoring.elementwise(lambda s, extra: s * scale + extra, scores, mask or 0.0)
    if is_causal:
        query, key = map(terms.position, scores.axes[-2:])
        scores = scores.mapped(lambda score: terms.where(key <= query, score, -math.inf))
    weights = reductions.softmax(calls, scores, -1, torch.float32, "_safe_softmax")
    adding = products.resized(site, site.shape, torch.float32)
    return products.matmul(adding, weights, v, products.Epilogue()).cast(site.dtype)


def _with_heads(calls: Calls, x: Tensor, site: Site) -> Tensor:
    """Repeats each head for the queries of its group."""
    if x.rank < 3 or x.shape[-3] in (1, site.shape[-3]):
        return x
    x, heads = calls.reusable(x), site.shape[-3]

    def element(*indices: Term) -> Term:
        return x.at(*indices[:-3], *indices[-2:])

    shape = (*x.shape[:-2], quotient(heads, x.shape[-3]), *x.shape[-2:])
    return calls.reshaped(computed(shape, x.dtype, element), (*x.shape[:-3], heads, *x.shape[-2:]))
