"""The model types that `load` runs, and how each differs from Llama."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from precast.llm._config import Config

# Where a config leaves a key out, transformers takes its class's default, and so must we.
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "eos_token_id": 2,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_experts_per_tok": 2,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "eos_token_id": None,
}
_QWEN_MOE = _QWEN | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 8,
}
_GEMMA = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_GPT_OSS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "sliding_window": 128,
    "attention_bias": True,
    "num_experts_per_tok": 4,
}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _never(config: Config, layer: int) -> bool:
    return False


def _if_it_has_a_window(config: Config, layer: int) -> bool:
    return config.get("sliding_window") is not None


def _if_it_uses_its_window(config: Config, layer: int) -> bool:
    return _if_it_has_a_window(config, layer) and config.flag("use_sliding_window")


def _in_the_last_layers(config: Config, layer: int) -> bool:
    first = config.integer("max_window_layers", default=28)
    return _if_it_uses_its_window(config, layer) and layer >= first


def _in_all_but_every_nth_layer(config: Config, layer: int) -> bool:
    return (layer + 1) % config.size("sliding_window_pattern", default=6) != 0


def _in_even_layers(config: Config, layer: int) -> bool:
    return layer % 2 == 0


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]
    slides: Callable[[Config, int], bool] = _never  # unless the config lists `layer_types`
    has_layer_types: bool = False
    usual_rope: Mapping[str, Any] | None = None
    always_has_qkv_bias: bool = False
    has_qk_norm: bool = False
    is_gemma: bool = False  # more norms, which add 1; scaled embeddings; a RoPE for sliding layers
    is_gpt_oss: bool = False  # sinks; experts with biases, alternating rows and a clamped function
    usual_experts: int = 0
    chooses_expert_layers: bool = False  # with the keys of Qwen3-MoE


FAMILIES = {
    "llama": Family(_LLAMA),
    "mistral": Family(_MISTRAL, _if_it_has_a_window, has_layer_types=True),
    "qwen2": Family(_QWEN, _in_the_last_layers, has_layer_types=True, always_has_qkv_bias=True),
    "qwen3": Family(
        _QWEN | {"head_dim": 128}, _in_the_last_layers, has_layer_types=True, has_qk_norm=True
    ),
    "gemma3_text": Family(
        _GEMMA, _in_all_but_every_nth_layer, has_layer_types=True, has_qk_norm=True, is_gemma=True
    ),
    "mixtral": Family(_MIXTRAL, _if_it_has_a_window, usual_experts=8),
    "qwen3_moe": Family(
        _QWEN_MOE,
        _if_it_uses_its_window,
        has_qk_norm=True,
        usual_experts=128,
        chooses_expert_layers=True,
    ),
    "gpt_oss": Family(
        _GPT_OSS,
        _in_even_layers,
        has_layer_types=True,
        usual_rope=_GPT_OSS_ROPE,
        is_gpt_oss=True,
        usual_experts=128,
    ),
}
