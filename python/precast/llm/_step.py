"""A decoder's step, as a flat list of operator calls over fixed buffers.

The list depends only on the step's size. All that changes from one step to the next lies in the
buffers, and no call's result is read to make another, so a GPU can replay the list as a graph.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from precast._operators.attention.call import attention
from precast._operators.decoder import gather, route, soft_cap
from precast._operators.gated.activation import gated_activation
from precast._operators.gated.matmul import gated_matmul, takes_one_launch
from precast._operators.matmul.call import matmul
from precast._operators.moe.call import moe
from precast._operators.norm.call import rms_norm
from precast._operators.rope.rotary import Rotary
from precast._operators.sampling.call import sample
from precast._spec.dtypes import ACTIVATION_TYPES
from precast._weights.formats import group_count
from precast.llm._buffers import Buffers, Inputs, Size
from precast.llm._description import Decoder
from precast.llm._layers import Attention, Dense, Sparse, Weights
from precast.llm._linear import Linear, Projection
from precast.llm._place import Array, Call
from precast.llm._sampling import Sampling


class _Normed(NamedTuple):
    """A norm's result, as a matmul takes it."""

    x: Array
    scale: Array | None = None  # if it is quantised


class Plan:
    def __init__(self, decoder: Decoder, weights: Weights, buffers: Buffers, size: Size) -> None:
        self._decoder, self._weights, self._buffers = decoder, weights, buffers
        self._size, self._inputs = size, Inputs.within(buffers.inputs, size)
        self._tokens = tokens = size.tokens
        self._residual = buffers.residual[:tokens]
        self._normed, self._update = buffers.normed[:tokens], buffers.update[:tokens]
        self._logits = buffers.logits[: size.sequences]

    def to_logits(self) -> Iterator[Call]:
        decoder, weights, buffers = self._decoder, self._weights, self._buffers
        # The last step's tokens never pass through the host, which is a step behind.
        tokens = buffers.tokens[: self._tokens]
        yield partial(gather, buffers.known[:, None], self._inputs.sources, tokens[:, None])
        scale = math.sqrt(decoder.hidden) if decoder.family.is_gemma else 1
        yield partial(gather, weights.embedding, tokens, self._residual, scale)
        for number, layer in enumerate(weights.layers):
            x = self._input_for(layer.attention.qkv)
            yield self._norm(layer.before_attention, x, layer.attention.qkv, adds=number > 0)
            yield from self._attention(x, layer.attention, number)
            yield from self._norm_of_update(layer.after_attention)
            if isinstance(layer.mlp, Dense):
                x = self._input_for(layer.mlp.gate_up)
                yield self._norm(layer.before_mlp, x, layer.mlp.gate_up)
                yield from self._dense(x, layer.mlp)
            else:
                yield self._norm(layer.before_mlp, _Normed(self._normed))
                yield from self._sparse(layer.mlp)
            yield from self._norm_of_update(layer.after_mlp)
        yield self._norm(weights.norm, _Normed(self._normed))
        yield from self._head()

    def to_tokens(self, sampling: Sampling) -> Iterator[Call]:
        buffers, inputs, rows = self._buffers, self._inputs, self._size.sequences
        settings: dict[str, Any] = {}
        if sampling.penalizes:
            settings["repetition_penalty"] = sampling.repetition_penalty
            settings["seen"] = buffers.seen[:rows]
        if sampling.is_random:
            settings |= {"seed": inputs.seeds, "counter": inputs.counters}
            settings |= {"top_k": sampling.top_k, "top_p": sampling.top_p}
            settings["temperature"] = sampling.temperature
        yield partial(sample, self._logits, buffers.known[:rows], **settings)
        firsts = self._logits.view("int32")[:, :1]
        yield partial(gather, firsts, buffers.row_numbers[:rows], buffers.outputs[:rows, None])

    def _input_for(self, projection: Projection) -> _Normed:
        """A norm that quantises its result spares each product a launch of its own for that."""
        inputs, buffers = projection.common_inputs, self._buffers
        if inputs is None or ACTIVATION_TYPES[inputs.dtype].bits != 8:
            return _Normed(self._normed)
        codes = buffers.codes[: self._tokens].view(ACTIVATION_TYPES[inputs.dtype].storage)
        if inputs.scale is not None:
            return _Normed(codes, projection.parts[0].x_scale)
        groups = group_count(self._decoder.hidden, inputs.group_size)
        return _Normed(codes, buffers.scales[: self._tokens * groups].reshape(-1, groups))

    def _norm(
        self, weight: Array, result: _Normed, user: Projection | None = None, adds: bool = True
    ) -> Call:
        """Of the residual stream, to which it first `adds` the update."""
        options: dict[str, Any] = {"eps": self._decoder.eps}
        if result.scale is not None and user is not None and (inputs := user.common_inputs):
            options["out_scale" if inputs.scale is None else "static_scale"] = result.scale
            options["group_size"] = inputs.group_size
        if not adds:
            return partial(rms_norm, self._residual, weight, result.x, **options)
        return partial(rms_norm, self._update, weight, result.x, residual=self._residual, **options)

    def _norm_of_update(self, weight: Array | None) -> Iterator[Call]:
        if weight is not None:
            yield partial(rms_norm, self._update, weight, self._update, eps=self._decoder.eps)

    def _attention(self, x: _Normed, layer: Attention, number: int) -> Iterator[Call]:
        decoder, buffers, inputs, tokens = self._decoder, self._buffers, self._inputs, self._tokens
        qkv, mixed, block = buffers.qkv[:tokens], buffers.mixed[:tokens], decoder.blocks[number]
        yield from _products(x, layer.qkv, qkv)
        heads = qkv.reshape(tokens, -1, decoder.head_size)
        keys = slice(decoder.heads, decoder.heads + decoder.kv_heads)
        rotary = Rotary(
            buffers.angles[block.rope],
            interleaved=block.rope.is_interleaved,
            q_norm=layer.q_norm,
            k_norm=layer.k_norm,
            eps=decoder.eps,
        )
        yield partial(
            attention,
            heads[:, : keys.start],
            buffers.cache[number, 0],
            buffers.cache[number, 1],
            mixed,
            page_table=inputs.page_table,
            lengths=inputs.lengths,
            query_starts=inputs.query_starts,
            scale=decoder.attention_scale,
            window=block.window,
            sinks=layer.sinks,
            k_scale=layer.k_scale,
            v_scale=layer.v_scale,
            new_k=heads[:, keys],
            new_v=heads[:, keys.stop :],
            rotary=rotary,
            max_queries=self._size.queries,
            read_ahead=self._size.queries == 1,
        )
        yield _product(_Normed(mixed.reshape(tokens, -1)), layer.output, self._update)

    def _dense(self, x: _Normed, mlp: Dense) -> Iterator[Call]:
        both, inner = self._buffers.gate_up[: self._tokens], self._buffers.inner[: self._tokens]
        function, first, half = self._decoder.function.name, mlp.gate_up.parts[0], inner.shape[1]
        if mlp.gate_up.alternates and takes_one_launch(first.weight, self._tokens, function):
            yield partial(gated_matmul, x.x, first.weight, first.bias, inner, function=function)
        else:
            yield from _products(x, mlp.gate_up, both)
            gate, up = both[:, :half], both[:, half:]
            if mlp.gate_up.alternates:
                gate, up = both[:, 0::2], both[:, 1::2]
            yield partial(gated_activation, gate, up, inner, function=function)
        yield _product(_Normed(inner), mlp.down, self._update)

    def _sparse(self, mlp: Sparse) -> Iterator[Call]:
        buffers, tokens, mixture = self._buffers, self._tokens, self._decoder.mixture
        assert mixture is not None
        ids, shares = buffers.expert_ids[:tokens], buffers.expert_weights[:tokens]
        logits = buffers.router_logits[:tokens]
        yield _product(_Normed(self._normed), mlp.router, logits)
        yield partial(route, logits, ids, shares, mixture.normalizes)
        yield partial(moe, self._normed, mlp.experts, ids, shares, self._update)

    def _head(self) -> Iterator[Call]:
        last = self._normed
        if self._size.queries > 1:  # Otherwise each sequence has the token of its own row.
            last = self._buffers.last[: self._size.sequences]
            yield partial(gather, self._normed, self._inputs.last_tokens, last)
        yield _product(_Normed(last), self._weights.head, self._logits)
        if self._decoder.logit_cap is not None:
            yield partial(soft_cap, self._logits, self._decoder.logit_cap)


def _products(x: _Normed, projection: Projection, out: Array) -> Iterator[Call]:
    start = 0
    for linear in projection.parts:
        columns = slice(start, start := start + linear.weight.shape[0])
        yield _product(x, linear, out[:, columns])


def _product(x: _Normed, linear: Linear, out: Array) -> Call:
    scale = linear.x_scale if x.scale is None else x.scale
    return partial(matmul, x.x, linear.weight, linear.bias, out, x_scale=scale)
