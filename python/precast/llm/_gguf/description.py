"""A GGUF file's metadata, as the config that transformers would have for its model."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from precast._spec.errors import InputError, UnsupportedError
from precast.checkpoints._gguf.checkpoint import GgufCheckpoint
from precast.llm._config import Config
from precast.llm._description import Decoder, describe, text_config
from precast.llm._rope import Rope

log = logging.getLogger("precast")

ROPE_DIVISORS = "rope_freqs.weight"  # which stand for Llama 3's scaling
_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "gpt-oss": "gpt_oss",
}
_ADVICE = "run the model with llama.cpp"
# Each of these changes the result, unless it has this value.
_REFUSED = {
    **dict.fromkeys(("attention.causal", "expert_weights_scale", "rope.scaling.attn_factor"), 1),
    **dict.fromkeys(("attn_logit_softcapping", "pooling_type", "expert_shared_count"), 0),
    **dict.fromkeys(("rope.scaling.alpha", "rope.scaling.yarn_log_multiplier"), 0),
    **dict.fromkeys(("rope.scaling.yarn_ext_factor", "rope.scaling.yarn_attn_factor")),
    **dict.fromkeys(("attention.scale", "attention.temperature_scale", "logit_scale")),
}
_HARMLESS = ("vocab_size", "rope.scaling.finetuned")
_LAYERS_OF_GEMMA_27B = 62  # the one size whose scores are not scaled by its size of head


def describe_file(file: GgufCheckpoint) -> Decoder:
    architecture = str(file.metadata.get("general.architecture"))
    if architecture not in _MODEL_TYPES:
        raise UnsupportedError(
            f"the architecture {architecture!r:.60} is not supported, only "
            f"{', '.join(_MODEL_TYPES)}: {_ADVICE}"
        )
    prefix = f"{architecture}."
    items = (
        (key.removeprefix(prefix), v) for key, v in file.metadata.items() if key.startswith(prefix)
    )
    own = Config(dict(items))
    own.refuse(_REFUSED, _ADVICE)
    values = _common_values(own, file) | {"model_type": _MODEL_TYPES[architecture]}
    values |= _expert_values(own, architecture) | _window_values(own, architecture, values)
    if unknown := sorted(set(own.unread) - set(_HARMLESS)):
        log.warning("Ignoring keys of the GGUF file that are not known for its model: %r", unknown)
    decoder = describe(*text_config(values))
    ropes = {block.rope for block in decoder.blocks}
    changed = {rope: _as_stored(rope, file, architecture) for rope in ropes}
    blocks = tuple(replace(block, rope=changed[block.rope]) for block in decoder.blocks)
    return replace(decoder, blocks=blocks)


def _common_values(own: Config, file: GgufCheckpoint) -> dict[str, Any]:
    tensors = file._tensors()
    if (embedding := tensors.get("token_embd.weight")) is None or len(embedding.shape) != 2:
        raise InputError("it has no matrix token_embd.weight: pass the file of a language model")
    hidden, heads = own.size("embedding_length"), own.size("attention.head_count")
    size = own.size("attention.key_length", default=hidden // heads)
    own.refuse({"attention.value_length": size, "rope.dimension_count": size}, _ADVICE)
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "intermediate_size": own.size("feed_forward_length"),
        "num_hidden_layers": own.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": own.size("attention.head_count_kv", default=heads),
        "head_dim": size,
        "max_position_embeddings": own.size("context_length"),
        "rms_norm_eps": own.positive("attention.layer_norm_rms_epsilon"),
        "rope_theta": own.positive("rope.freq_base", 1e4),
        "rope_scaling": _rope_scaling(own, is_truncated="blk.0.attn_sinks.weight" not in tensors),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
    }


def _rope_scaling(own: Config, is_truncated: bool) -> dict[str, Any]:
    """A factor without a type is linear. gpt-oss's own config does not truncate YaRN's range."""
    factor = own.positive("rope.scaling.factor", 1.0)
    kind = own.text("rope.scaling.type", default="linear")
    scaling = {
        "rope_type": "default" if kind == "none" or factor == 1 else kind,
        "factor": factor,
        "original_max_position_embeddings": own.get("rope.scaling.original_context_length"),
        "beta_fast": own.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": own.get("rope.scaling.yarn_beta_slow"),
        "truncate": is_truncated,
    }
    return {key: value for key, value in scaling.items() if value is not None}


def _expert_values(own: Config, architecture: str) -> dict[str, Any]:
    count, top_k = own.integer("expert_count", default=0), own.get("expert_used_count")
    if not count:
        return {}
    values = {"num_local_experts": count, "num_experts_per_tok": top_k}
    inner = own.size("expert_feed_forward_length", default=own.size("feed_forward_length"))
    if architecture == "qwen3moe":
        return values | {"moe_intermediate_size": inner, "norm_topk_prob": True}
    values["intermediate_size"] = inner
    return values | {"model_type": "mixtral"} if architecture == "llama" else values


def _window_values(own: Config, architecture: str, values: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp applies a window only in these two architectures."""
    window = own.get("attention.sliding_window")
    if architecture == "gpt-oss":
        return {"sliding_window": window}
    if architecture != "gemma3":
        return {}
    divisor = values["head_dim"]
    if values["num_hidden_layers"] == _LAYERS_OF_GEMMA_27B:
        divisor = values["hidden_size"] // values["num_attention_heads"]
    pattern = own.size("attention.sliding_window_pattern", default=6)
    return {
        "sliding_window": window,
        "sliding_window_pattern": pattern if window else 1,
        "rope_local_base_freq": own.positive("rope.freq_base_swa", 1e4),
        "query_pre_attn_scalar": divisor,
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
    }


def _as_stored(rope: Rope, file: GgufCheckpoint, architecture: str) -> Rope:
    """In the architecture `llama`, the rows of q and k are reordered so that neighbours pair."""
    rope = replace(rope, is_interleaved=architecture == "llama")
    if ROPE_DIVISORS not in file._tensors():
        return rope
    divisors = file.array(ROPE_DIVISORS).astype(np.float64)
    if divisors.shape != (len(rope.frequencies),) or not (divisors > 0).all():
        raise InputError(
            f"{ROPE_DIVISORS} must hold {len(rope.frequencies)} positive numbers: "
            "download the file again"
        )
    return replace(rope, frequencies=tuple((rope.frequencies / divisors).tolist()))
