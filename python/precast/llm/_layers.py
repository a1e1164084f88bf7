"""A decoder's weights, read from a checkpoint and prepared for its operators."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._operators.matmul.preparation import PreparedWeight, prepare
from precast._operators.moe.preparation import PreparedExperts
from precast._spec.errors import InputError, blaming_layer
from precast._weights import QuantizedWeight
from precast._weights.parts import check_finite
from precast._weights.quantize import quantize
from precast.llm._cache_type import FP8, SCALE_SUFFIXES, cache_scale
from precast.llm._description import Decoder
from precast.llm._experts import load_experts
from precast.llm._source import Matrix, Source

Vector = NDArray[np.float32]

# Where the decoder and its head lie: alone, or beside a model for images under either name.
_PLACES = {
    "model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "model.language_model.": "lm_head",
}
_IMAGE_PARTS = ("vision_tower.", "multi_modal_projector.")


@dataclass(frozen=True)
class Linear:
    weight: PreparedWeight
    bias: NDArray[Any] | None
    x_scale: NDArray[np.float32] | None


@dataclass(frozen=True)
class Attention:
    q: Linear
    k: Linear
    v: Linear
    output: Linear
    q_norm: Vector | None
    k_norm: Vector | None
    sinks: Vector | None
    k_scale: Vector | None
    v_scale: Vector | None


@dataclass(frozen=True)
class Dense:
    gate: Linear
    up: Linear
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
    embedding: NDArray[Any]
    layers: tuple[Layer, ...]
    norm: Vector
    head: Linear


class WeightReader:
    def __init__(self, decoder: Decoder, source: Source, cache_dtype: str) -> None:
        self._decoder, self._source, self._cache_dtype = decoder, source, cache_dtype

    def read(self, layer_numbers: Iterable[int]) -> Weights:
        """`layer_numbers` counts through all layers, and may show the progress as it does."""
        decoder, source = self._decoder, self._source
        root = next((root for root in _PLACES if source.has_layer(f"{root}embed_tokens")), None)
        if root is None:
            raise InputError(
                "the tensor model.embed_tokens.weight is missing: "
                "pass a model whose tensors have transformers' names"
            )
        shape = decoder.vocabulary, decoder.hidden
        embedding = source.matrix(f"{root}embed_tokens", shape, stays_wide=True).weight
        # As in transformers, a stored head counts even where the config ties it.
        if decoder.is_tied and not source.has_layer(_PLACES[root]):
            head = self._prepared(Matrix(embedding, None, None), _PLACES[root])
        else:
            head = self._linear(_PLACES[root], shape, stays_wide=True)
        weights = Weights(
            dtype=source.dtype,
            cache_dtype=self._cache_dtype,
            embedding=self._rows(embedding),
            layers=tuple(self._layer(f"{root}layers.{i}", i) for i in layer_numbers),
            norm=self._norm(f"{root}norm", decoder.hidden),
            head=head,
        )
        source.check_all_read(_is_harmless)
        return weights

    def _rows(self, embedding: QuantizedWeight) -> NDArray[Any]:
        """The 16-bit values. A tied head shares their memory."""
        if embedding.dtype != self._source.dtype:
            embedding = quantize(embedding.dequantize(), self._source.dtype)
        return embedding._parts.packed.view(self._source.dtype)

    def _layer(self, name: str, number: int) -> Layer:
        def norm(part: str) -> Vector:
            return self._norm(f"{name}.{part}_layernorm", self._decoder.hidden)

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

        def projection(letter: str, heads: int) -> Linear:
            shape = heads * size, hidden
            return self._linear(f"{name}.{letter}_proj", shape, has_bias=decoder.has_qkv_bias)

        output_shape = hidden, decoder.heads * size
        return Attention(
            q=projection("q", decoder.heads),
            k=projection("k", decoder.kv_heads),
            v=projection("v", decoder.kv_heads),
            output=self._linear(f"{name}.o_proj", output_shape, has_bias=decoder.has_output_bias),
            q_norm=self._norm(f"{name}.q_norm", size) if family.has_qk_norm else None,
            k_norm=self._norm(f"{name}.k_norm", size) if family.has_qk_norm else None,
            sinks=source.vector(f"{name}.sinks", decoder.heads) if family.is_gpt_oss else None,
            k_scale=cache_scale(source, name, "k", decoder.kv_heads) if is_fp8 else None,
            v_scale=cache_scale(source, name, "v", decoder.kv_heads) if is_fp8 else None,
        )

    def _dense(self, name: str) -> Dense:
        hidden, inner, has_bias = (
            self._decoder.hidden,
            self._decoder.inner,
            self._decoder.has_mlp_bias,
        )
        return Dense(
            gate=self._linear(f"{name}.gate_proj", (inner, hidden), has_bias=has_bias),
            up=self._linear(f"{name}.up_proj", (inner, hidden), has_bias=has_bias),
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
            stays_wide=True,
        )
        return Sparse(router, load_experts(self._source, f"{name}.experts", decoder))

    def _norm(self, name: str, size: int) -> Vector:
        weight = self._source.vector(f"{name}.weight", size)
        return weight + np.float32(1) if self._decoder.family.is_gemma else weight

    def _linear(self, name: str, shape: tuple[int, int], **options: bool) -> Linear:
        return self._prepared(self._source.matrix(name, shape, **options), name)

    def _prepared(self, matrix: Matrix, name: str) -> Linear:
        (weight, bias, inputs), dtype = matrix, self._source.dtype
        with blaming_layer(name):
            if bias is not None:
                with np.errstate(over="ignore"):
                    bias = bias.astype(dtype)
                check_finite(bias, "bias", matrix.bias)
            if inputs is None:
                return Linear(prepare(weight, "cpu", dtype), bias, None)
            ready = prepare(weight, "cpu", inputs.dtype, activation_group_size=inputs.group_size)
        return Linear(ready, bias, inputs.scale)


def _is_harmless(name: str) -> bool:
    """Early files hold RoPE's frequencies, which transformers too computes anew."""
    if name.removeprefix("model.").startswith(_IMAGE_PARTS) or name.endswith("rotary_emb.inv_freq"):
        return True
    return ".self_attn." in name and name.endswith(SCALE_SUFFIXES)
