"""A decoder's weights, read from a checkpoint and prepared for its operators."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import numpy as np

from precast._operators.moe.preparation import PreparedExperts
from precast._spec.errors import InputError
from precast._weights.quantize import quantize
from precast.llm._cache_type import FP8, SCALE_SUFFIXES, cache_scale
from precast.llm._codes import HostCodes
from precast.llm._description import Decoder
from precast.llm._experts import load_experts
from precast.llm._linear import Linear, Preparer, Projection
from precast.llm._place import Array, Loader, Place
from precast.llm._source import Matrix, Source

Vector = Array  # of float32

_MOST_READERS = 4  # More of them mostly wait for the interpreter.
_MOST_BYTES_AT_ONCE = 2**31  # of the files, since a layer may pass through host memory whole

# Where the decoder and its head lie: alone, or beside a model for images under either name.
_PLACES = {
    "model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "model.language_model.": "lm_head",
}
_IMAGE_PARTS = ("vision_tower.", "multi_modal_projector.")


@dataclass(frozen=True)
class Attention:
    qkv: Projection
    output: Linear
    q_norm: Vector | None
    k_norm: Vector | None
    sinks: Vector | None
    k_scale: Vector | None
    v_scale: Vector | None


@dataclass(frozen=True)
class Dense:
    gate_up: Projection
    down: Linear


@dataclass(frozen=True)
class Sparse:
    router: Linear
    experts: PreparedExperts


@dataclass(frozen=True)
class Layer:
    before_attention: Vector
    attention: Attention
    after_attention: Vector | None
    before_mlp: Vector
    mlp: Dense | Sparse
    after_mlp: Vector | None


@dataclass(frozen=True)
class Weights:
    dtype: str
    cache_dtype: str
    embedding: Array
    layers: tuple[Layer, ...]
    norm: Vector
    head: Linear


def read_weights(
    decoder: Decoder, source: Source, place: Place, cache_dtype: str, on_layer: Callable[[], object]
) -> Weights:
    """Threads read several layers at once. An error is that of the first layer that has one."""
    root = next((root for root in _PLACES if source.has_layer(f"{root}embed_tokens")), None)
    if root is None:
        raise InputError(
            "the tensor model.embed_tokens.weight is missing: "
            "pass a model whose tensors have transformers' names"
        )
    if (size := source.least_bytes(_is_harmless)) > (room := place.room()):
        raise InputError(
            f"the weights take at least {size / 2**30:.2f} GiB, and {place.name} has room for "
            f"{room / 2**30:.2f}: free some memory, or use weights of fewer bits"
        )
    count = len(decoder.blocks)
    file_bytes = sum(item.size for item in source.stored())
    fitting = max(_MOST_BYTES_AT_ONCE * count // (file_bytes + 1), 1)
    readers = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_READERS, fitting))
    with place.loading() as loader:
        reader = _Reader(decoder, source, place, loader, cache_dtype)
        try:
            # The caller's context holds its choice of `cpu_kernels`.
            ends = readers.submit(copy_context().run, reader.embedding_and_head, root)
            jobs = [
                readers.submit(copy_context().run, reader.layer, f"{root}layers.{i}", i)
                for i in range(count)
            ]
            layers = []
            for job in jobs:
                layers.append(job.result())
                on_layer()
            embedding, head = ends.result()
        finally:
            readers.shutdown(cancel_futures=True)
        norm = reader.norm(f"{root}norm", decoder.hidden)
    source.check_all_read(_is_harmless)
    return Weights(source.dtype, cache_dtype, embedding, tuple(layers), norm, head)


class _Reader:
    def __init__(
        self, decoder: Decoder, source: Source, place: Place, loader: Loader, cache_dtype: str
    ) -> None:
        self._decoder, self._source, self._cache_dtype = decoder, source, cache_dtype
        self._place, self._loader = place, loader
        self._preparer = Preparer(place, loader, source.dtype)

    def embedding_and_head(self, root: str) -> tuple[Array, Linear]:
        decoder, source, name = self._decoder, self._source, f"{root}embed_tokens"
        shape = decoder.vocabulary, decoder.hidden
        # As in transformers, a stored head counts even where the config ties it.
        is_tied = decoder.is_tied and not source.has_layer(_PLACES[root])
        head_name = name if is_tied else _PLACES[root]
        if source.rounds_head and source.is_quantized(head_name):
            raise InputError(f"head is given, but {head_name} is quantised already: leave it out")
        if source.is_quantized(name):
            embedding = source.matrix(name, shape)
            dense = quantize(embedding.weight.dequantize(), source.dtype)
            rows = self._loader.rows(HostCodes(dense._parts.packed))
        else:
            embedding = self._matrix(name, shape, role="embedding")
            rows = self._loader.rows(embedding.codes)
        if is_tied and not source.rounds_head:
            head = embedding._replace(bias=None, inputs=None)
        else:
            head = self._matrix(head_name, shape, role="head")
        return rows.view(source.dtype), self._preparer.linear(head)

    def layer(self, name: str, number: int) -> Layer:
        def norm(part: str) -> Vector:
            return self.norm(f"{name}.{part}_layernorm", self._decoder.hidden)

        is_gemma = self._decoder.family.is_gemma
        has_experts = self._decoder.blocks[number].has_experts
        return Layer(
            before_attention=norm("input"),
            attention=self._attention(f"{name}.self_attn"),
            after_attention=norm("post_attention") if is_gemma else None,
            before_mlp=norm("pre_feedforward" if is_gemma else "post_attention"),
            mlp=self._sparse(name) if has_experts else self._dense(f"{name}.mlp"),
            after_mlp=norm("post_feedforward") if is_gemma else None,
        )

    def _attention(self, name: str) -> Attention:
        decoder, source, family = self._decoder, self._source, self._decoder.family
        size, hidden, is_fp8 = decoder.head_size, decoder.hidden, self._cache_dtype == FP8

        def projection(letter: str, heads: int) -> Matrix:
            shape = heads * size, hidden
            return self._matrix(f"{name}.{letter}_proj", shape, has_bias=decoder.has_qkv_bias)

        def scale(letter: str) -> Vector | None:
            values = cache_scale(source, name, letter, decoder.kv_heads) if is_fp8 else None
            return None if values is None else self._place.constant(values)

        output_shape = hidden, decoder.heads * size
        counts = {"q": decoder.heads, "k": decoder.kv_heads, "v": decoder.kv_heads}
        sinks = source.vector(f"{name}.sinks", decoder.heads) if family.is_gpt_oss else None
        return Attention(
            qkv=self._preparer.side_by_side([projection(*item) for item in counts.items()]),
            output=self._linear(f"{name}.o_proj", output_shape, has_bias=decoder.has_output_bias),
            q_norm=self.norm(f"{name}.q_norm", size) if family.has_qk_norm else None,
            k_norm=self.norm(f"{name}.k_norm", size) if family.has_qk_norm else None,
            sinks=None if sinks is None else self._place.constant(sinks),
            k_scale=scale("k"),
            v_scale=scale("v"),
        )

    def _dense(self, name: str) -> Dense:
        hidden, inner, has_bias = (
            self._decoder.hidden,
            self._decoder.inner,
            self._decoder.has_mlp_bias,
        )
        gate, up = (
            self._matrix(f"{name}.{part}_proj", (inner, hidden), has_bias=has_bias)
            for part in ("gate", "up")
        )
        return Dense(
            gate_up=self._preparer.gate_and_up(gate, up),
            down=self._linear(f"{name}.down_proj", (hidden, inner), has_bias=has_bias),
        )

    def _sparse(self, layer: str) -> Sparse:
        decoder, is_gpt_oss = self._decoder, self._decoder.family.is_gpt_oss
        assert decoder.mixture is not None
        name = f"{layer}.block_sparse_moe"  # in Mixtral's files
        if not self._source.has_layer(f"{name}.gate"):
            name = f"{layer}.mlp"
        router = self._linear(
            f"{name}.router" if is_gpt_oss else f"{name}.gate",
            (decoder.mixture.experts, decoder.hidden),
            has_bias=is_gpt_oss,
            role="router",
        )
        experts = load_experts(self._source, f"{name}.experts", decoder, self._place.name)
        return Sparse(router, experts)

    def norm(self, name: str, size: int) -> Vector:
        weight = self._source.vector(f"{name}.weight", size)
        is_gemma = self._decoder.family.is_gemma
        return self._place.constant(weight + np.float32(1) if is_gemma else weight)

    def _linear(self, name: str, shape: tuple[int, int], **options: Any) -> Linear:
        return self._preparer.linear(self._matrix(name, shape, **options))

    def _matrix(self, name: str, shape: tuple[int, int], **options: Any) -> Matrix:
        return self._source.matrix(name, shape, may_leave_codes=self._place.reads_files, **options)


def _is_harmless(name: str) -> bool:
    """Early files hold RoPE's frequencies, which transformers too computes anew."""
    if name.removeprefix("model.").startswith(_IMAGE_PARTS) or name.endswith("rotary_emb.inv_freq"):
        return True
    return ".self_attn." in name and name.endswith(SCALE_SUFFIXES)
