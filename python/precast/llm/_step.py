"""A decoder's step, as a flat list of operator calls over fixed buffers.

The list depends only on the numbers of tokens and of sequences. All that changes from one step to
the next lies in the buffers, and no call's result is read to make another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from numpy.typing import NDArray

from precast._operators.attention.call import attention
from precast._operators.decoder import gather, route, soft_cap
from precast._operators.matmul.call import matmul
from precast._operators.moe.call import moe
from precast._operators.norm.call import rms_norm
from precast._operators.rope.rotary import Rotary
from precast._operators.sampling.call import sample
from precast.llm._buffers import Buffers
from precast.llm._description import Decoder
from precast.llm._layers import Attention, Dense, Linear, Sparse, Vector, Weights
from precast.llm._sampling import Sampling

Call = Callable[[], object]


class Steps:
    """Keeps a list for each size of step. Sizes are rounded up, so there are few of them."""

    def __init__(
        self, decoder: Decoder, weights: Weights, buffers: Buffers, sampling: Sampling
    ) -> None:
        self.buffers = buffers
        self._plan = partial(_Plan, decoder, weights, buffers, sampling)
        self._calls: dict[tuple[int, int], list[Call]] = {}

    def run(self, tokens: int, sequences: int) -> None:
        """The buffers' rows after these must be padding: valid tokens that no sequence has."""
        capacity = self.buffers.capacity
        size = _rounded(tokens, capacity.tokens), _rounded(sequences, capacity.sequences)
        if size not in self._calls:
            self._calls[size] = list(self._plan(*size).calls())
        for call in self._calls[size]:
            call()


def _rounded(count: int, most: int) -> int:
    return min(1 << (count - 1).bit_length(), most)


class _Plan:
    def __init__(
        self,
        decoder: Decoder,
        weights: Weights,
        buffers: Buffers,
        sampling: Sampling,
        tokens: int,
        sequences: int,
    ) -> None:
        self._decoder, self._weights, self._buffers = decoder, weights, buffers
        self._sampling, self._tokens, self._sequences = sampling, tokens, sequences
        self._residual = buffers.residual[:tokens]
        self._normed, self._update = buffers.normed[:tokens], buffers.update[:tokens]

    def calls(self) -> Iterator[Call]:
        decoder, weights = self._decoder, self._weights
        scale = math.sqrt(decoder.hidden) if decoder.family.is_gemma else 1
        tokens = self._buffers.tokens[: self._tokens]
        yield partial(gather, weights.embedding, tokens, self._residual, scale)
        for number, layer in enumerate(weights.layers):
            if number == 0:
                yield self._norm(self._residual, layer.before_attention, self._normed)
            else:
                yield self._add_and_norm(layer.before_attention)
            yield from self._attention(layer.attention, number)
            if layer.after_attention is not None:
                yield self._norm(self._update, layer.after_attention, self._update)
            yield self._add_and_norm(layer.before_mlp)
            if isinstance(layer.mlp, Dense):
                yield from self._dense(layer.mlp)
            else:
                yield from self._sparse(layer.mlp)
            if layer.after_mlp is not None:
                yield self._norm(self._update, layer.after_mlp, self._update)
        yield self._add_and_norm(weights.norm)
        yield from self._head()
        yield self._choice()

    def _norm(self, x: NDArray[Any], weight: Vector, out: NDArray[Any]) -> Call:
        return partial(rms_norm, x, weight, out, eps=self._decoder.eps)

    def _add_and_norm(self, weight: Vector) -> Call:
        eps, residual = self._decoder.eps, self._residual
        return partial(rms_norm, self._update, weight, self._normed, eps=eps, residual=residual)

    def _attention(self, layer: Attention, number: int) -> Iterator[Call]:
        buffers, tokens, sequences = self._buffers, self._tokens, self._sequences
        q, k, v, mixed = (b[:tokens] for b in (buffers.q, buffers.k, buffers.v, buffers.mixed))
        for linear, out in ((layer.q, q), (layer.k, k), (layer.v, v)):
            yield _product(self._normed, linear, out.reshape(tokens, -1))
        block, eps = self._decoder.blocks[number], self._decoder.eps
        rotary = Rotary(
            buffers.angles[block.rope], q_norm=layer.q_norm, k_norm=layer.k_norm, eps=eps
        )
        k_cache, v_cache = buffers.cache[number]
        yield partial(
            attention,
            q,
            k_cache,
            v_cache,
            mixed,
            page_table=buffers.page_table[:sequences],
            lengths=buffers.lengths[:sequences],
            query_starts=buffers.query_starts[: sequences + 1],
            scale=self._decoder.attention_scale,
            window=block.window,
            sinks=layer.sinks,
            k_scale=layer.k_scale,
            v_scale=layer.v_scale,
            new_k=k,
            new_v=v,
            rotary=rotary,
        )
        yield _product(mixed.reshape(tokens, -1), layer.output, self._update)

    def _dense(self, mlp: Dense) -> Iterator[Call]:
        inner, function = self._buffers.inner[: self._tokens], self._decoder.function.name
        yield _product(self._normed, mlp.up, inner)
        yield _product(self._normed, mlp.gate, inner, epilogue=function, gate=inner)
        yield _product(inner, mlp.down, self._update)

    def _sparse(self, mlp: Sparse) -> Iterator[Call]:
        buffers, tokens, mixture = self._buffers, self._tokens, self._decoder.mixture
        assert mixture is not None
        ids, shares = buffers.expert_ids[:tokens], buffers.expert_weights[:tokens]
        logits = buffers.router_logits[:tokens]
        yield _product(self._normed, mlp.router, logits)
        yield partial(route, logits, ids, shares, mixture.normalizes)
        yield partial(moe, self._normed, mlp.experts, ids, shares, self._update)

    def _head(self) -> Iterator[Call]:
        buffers, rows = self._buffers, self._sequences
        yield partial(gather, self._normed, buffers.last_tokens[:rows], buffers.last[:rows])
        yield _product(buffers.last[:rows], self._weights.head, buffers.logits[:rows])
        if self._decoder.logit_cap is not None:
            yield partial(soft_cap, buffers.logits[:rows], self._decoder.logit_cap)

    def _choice(self) -> Call:
        buffers, rows, sampling = self._buffers, self._sequences, self._sampling
        settings: dict[str, Any] = {}
        if sampling.repetition_penalty != 1:
            settings["repetition_penalty"] = sampling.repetition_penalty
            settings["seen"] = buffers.seen[:rows]
        if sampling.is_random:
            settings |= {"seed": buffers.seeds[:rows], "counter": buffers.counters[:rows]}
            settings |= {"top_k": sampling.top_k, "top_p": sampling.top_p}
            settings["temperature"] = sampling.temperature
        return partial(sample, buffers.logits[:rows], buffers.chosen[:rows], **settings)


def _product(x: NDArray[Any], linear: Linear, out: NDArray[Any], **epilogue: Any) -> Call:
    return partial(matmul, x, linear.weight, linear.bias, out, x_scale=linear.x_scale, **epilogue)
