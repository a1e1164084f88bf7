"""A GGUF file's tensors, found by transformers' names for them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._spec.errors import InputError
from precast.checkpoints._gguf.checkpoint import GgufCheckpoint
from precast.llm._codes import HostCodes
from precast.llm._families import Family
from precast.llm._gguf.description import ROPE_DIVISORS
from precast.llm._options import Options
from precast.llm._source import Matrix, Source, Stored, check_shape, refuse_rounding_again

_FLOATS = ("F16", "BF16", "F32", "F64")
_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **dict.fromkeys(("mlp.gate", "mlp.router"), "ffn_gate_inp"),
}
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias|)")


class GgufSource(Source):
    def __init__(self, file: GgufCheckpoint, family: Family, options: Options, dtype: str) -> None:
        self._file, self._tensors, self._family = file, file._tensors(), family
        super().__init__(options, dtype, self._tensors.keys() - {ROPE_DIVISORS})
        if quantized := {item.type_name for item in self._tensors.values()} - set(_FLOATS):
            refuse_rounding_again(options, min(quantized))
        self._in_a_layer = dict(_IN_A_LAYER)
        if family.is_gemma or family.is_gpt_oss:
            self._in_a_layer["post_attention_layernorm"] = "post_attention_norm"

    def has(self, name: str) -> bool:
        return self._own(name) in self._tensors

    def is_quantized(self, name: str) -> bool:
        tensor = self._tensors.get(self._own(f"{name}.weight"))
        return tensor is not None and tensor.type_name not in _FLOATS

    def stored(self) -> Iterator[Stored]:
        for name, tensor in self._tensors.items():
            floats = math.prod(tensor.shape) if tensor.type_name in _FLOATS else 0
            yield Stored(name, tensor.size, floats, is_kept=True)

    def floats(self, name: str, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
        values = self._file.array(self._taken(name, shape))
        if self._family.is_gemma and name.endswith("norm.weight"):
            return values.astype(np.float32) - np.float32(1)  # which the converter has added
        return values

    def matrix(
        self,
        name: str,
        shape: tuple[int, ...],
        *,
        role: str = "layer",
        has_bias: bool = False,
        is_transposed: bool = False,
        may_leave_codes: bool = False,
    ) -> Matrix:
        if self.is_quantized(name):
            weight = self._file[self._taken(f"{name}.weight", shape).removesuffix(".weight")]
        else:
            weight = self._rounded(self._own(name), self.floats(f"{name}.weight", shape), role)
        bias = None
        if has_bias or self.has(f"{name}.bias"):
            bias = self.floats(f"{name}.bias", shape[:-1])
        return Matrix(self._own(name), weight, HostCodes(weight._parts.packed), bias)

    def _own(self, name: str) -> str:
        """The file's name for a tensor or a layer. One that it cannot have stays as it is."""
        parts = _NAME.fullmatch(name)
        assert parts is not None
        layer, stem, suffix = parts.groups()
        if layer is None:
            return _OUTER.get(stem, stem) + suffix
        return f"blk.{layer}.{self._in_a_layer.get(stem, stem)}{suffix}"

    def _taken(self, name: str, shape: tuple[int, ...] | None) -> str:
        if (own := self._own(name)) not in self._tensors:
            raise InputError(f"the tensor {own} is missing: convert or download the model again")
        if shape is not None:
            check_shape(own, self._tensors[own].shape, shape)
        self._unread.discard(own)
        return own
