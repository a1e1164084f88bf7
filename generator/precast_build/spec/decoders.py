"""The layers of the models that are built like Llama, from their config.json alone."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Shape = tuple[int, int]  # (N, K)

# The model types whose layers are q, k, v, o and gated MLPs. Others reuse the same keys for other
# layers, so the keys alone prove nothing. A config may omit a value that equals the default of its
# class in transformers; those defaults are here, unless they follow from the other sizes.
MODEL_TYPES: Mapping[str, Mapping[str, int]] = {
    "cohere": {},
    "cohere2": {},
    "exaone4": {"num_key_value_heads": 32},
    "gemma": {"num_key_value_heads": 16, "head_dim": 256},
    "gemma2": {"num_key_value_heads": 4, "head_dim": 256},
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    "glm": {"num_key_value_heads": 2, "head_dim": 128},
    "glm4": {"num_key_value_heads": 2, "head_dim": 128},
    "gpt_oss": {"num_key_value_heads": 8, "head_dim": 64},
    "granite": {},
    "granitemoe": {},
    "llama": {},
    "ministral": {"num_key_value_heads": 8},
    "ministral3": {"num_key_value_heads": 8, "head_dim": 128},
    "mistral": {"num_key_value_heads": 8},
    "mixtral": {"num_key_value_heads": 8},
    "olmo": {},
    "olmo2": {},
    "olmo3": {},
    "olmoe": {},
    "phi3": {},
    "phimoe": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen2_5_vl": {"num_key_value_heads": 8},
    "qwen2_5_vl_text": {"num_key_value_heads": 8},
    "qwen2_moe": {"num_key_value_heads": 16},
    "qwen2_vl": {"num_key_value_heads": 8},
    "qwen2_vl_text": {"num_key_value_heads": 8},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4},
    "qwen3_vl_moe_text": {"num_key_value_heads": 16},
    "qwen3_vl_text": {"num_key_value_heads": 32, "head_dim": 128},
    "seed_oss": {"num_key_value_heads": 8, "head_dim": 128},
    "smollm3": {"num_key_value_heads": 4},
}
# The types with experts, and their default numbers of experts in a layer and for a token.
_EXPERT_COUNTS = {
    "gpt_oss": (128, 4),
    "granitemoe": (8, 2),
    "mixtral": (8, 2),
    "olmoe": (64, 8),
    "phimoe": (16, 2),
    "qwen2_moe": (60, 4),
    "qwen3_moe": (128, 8),
    "qwen3_vl_moe_text": (60, 4),
}
_QWEN_MIXTURES = ("qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text")
_USUAL_VOCABULARY = 32000  # It only sets the shape for which the head is tuned.


class ConfigError(Exception):
    """A mistake in a config, with its key and its fix."""


class Uneven(Exception):
    """Why a number of GPUs cannot share a model, in words that follow the number."""


class NeedsModel(Exception):
    """Why a config alone does not give the shapes, in words that "without transformers" ends."""


class Experts(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int
    gated: bool = True


@dataclass(frozen=True)
class Decoder:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_widths: tuple[int, ...]
    experts: tuple[Experts, ...]
    vocabulary: int

    def shapes(self, world: int) -> list[Shape]:
        """The (N, K) of each layer on one of `world` GPUs: fused first, then unfused."""
        q = share(self.heads, world, f"the {self.heads} attention heads") * self.head_dim
        kv = share_of_kv_heads(self.kv_heads, world) * self.head_dim
        fused = [(q + 2 * kv, self.hidden), (self.hidden, q)]
        unfused = [(q, self.hidden), (kv, self.hidden)]
        for whole_width in self.mlp_widths:
            width = share(whole_width, world, f"the intermediate size {whole_width}")
            fused += [(2 * width, self.hidden), (self.hidden, width)]
            unfused.append((width, self.hidden))
        return fused + unfused


def share(size: int, world: int, name: str) -> int:
    """One GPU's part of `size`, which an error calls `name`."""
    if size % world:
        raise Uneven(f"does not divide {name}")
    return size // world


def share_of_kv_heads(heads: int, world: int) -> int:
    """One GPU's key-value heads. A head is replicated, never cut."""
    if heads % world and world % heads:
        raise Uneven(f"neither divides nor is a multiple of the {heads} key-value heads")
    return max(heads // world, 1)


def share_of_experts(layer: Experts, world: int) -> Experts:
    """Every GPU holds a part of every expert."""
    return layer._replace(inner=share(layer.inner, world, f"the experts' inner size {layer.inner}"))


def read_decoder(config: Mapping[str, Any]) -> Decoder:
    """Raises `NeedsModel` for another type of model, or one that leaves its sizes to defaults."""
    text_config = _read_text_config(config)
    prefix = "text_config." if text_config else ""
    if "model_type" not in config and "model_type" not in text_config:
        raise ConfigError('model_type: missing; add it, such as "model_type": "llama"')
    has_outer_type = "model_type" in config
    config = text_config or config
    model_type = _read_model_type(config, prefix)
    config = {**MODEL_TYPES[model_type], **config}

    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if value is None and has_outer_type and key != "head_dim":
            raise NeedsModel(f"{prefix}{key}: missing, and its default is not known")
        if value is None:
            raise ConfigError(f"{prefix}{key}: missing; add it to the config")
        if type(value) is not int or value < 1:
            raise ConfigError(
                f"{prefix}{key}: expected a positive integer, not {json.dumps(value)}"
            )
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    experts = []
    if model_type in _EXPERT_COUNTS:
        count, top_k = _EXPERT_COUNTS[model_type]
        # transformers reads either name, and has changed the one that it writes.
        count_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
        inner_key = "moe_intermediate_size" if model_type in _QWEN_MIXTURES else "intermediate_size"
        counts = size(count_key, count), size("num_experts_per_tok", top_k)
        experts.append(Experts(hidden, size(inner_key), *counts))
    return Decoder(
        hidden=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", None if hidden % heads else hidden // heads),
        mlp_widths=tuple(size(key) for key in _mlp_width_keys(model_type, config)),
        experts=tuple(experts),
        vocabulary=size("vocab_size", _USUAL_VOCABULARY),
    )


def _read_text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """It is empty if the language model has no section of its own."""
    if (section := config.get("text_config")) is None:
        return {}
    if not isinstance(section, dict):
        raise ConfigError(f"text_config is {reprlib.repr(section)}, but must be a JSON object")
    return section if any(value is not None for value in section.values()) else {}


def _read_model_type(config: Mapping[str, Any], prefix: str) -> str:
    model_type = str(config.get("model_type")).strip().lower()
    if model_type not in MODEL_TYPES:
        stated = json.dumps(config.get("model_type"))
        raise NeedsModel(f"{prefix}model_type: the layers of {stated} are not known")
    if config.get("kv_lora_rank"):
        raise ConfigError(
            f"{prefix}kv_lora_rank: latent attention is not supported in a {model_type}, which "
            "has none in transformers; list the [N, K] shapes of its layers in a catalog by hand"
        )
    return model_type


def _mlp_width_keys(model_type: str, config: Mapping[str, Any]) -> list[str]:
    """The keys that size the model's gated MLPs: dense layers and shared experts."""
    if model_type not in _EXPERT_COUNTS:
        return ["intermediate_size"]
    if model_type not in _QWEN_MIXTURES:
        return []
    keys = []
    if model_type == "qwen2_moe" and config.get("shared_expert_intermediate_size") != 0:
        keys.append("shared_expert_intermediate_size")
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        keys.append("intermediate_size")
    return keys
