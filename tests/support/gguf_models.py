"""Tiny transformers models as GGUF files, with the names and conventions of llama.cpp."""

import gguf
import numpy as np
import torch
from tokenizers import pre_tokenizers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from support.gguf_files import TYPES, finish, in_llama_cpp_order
from support.language_models import SPECIAL

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mixtral"), gguf.MODEL_ARCH.LLAMA),
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
}
BYTE_TOKENS = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]


def add_byte_vocabulary(writer):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*BYTE_TOKENS, "ab"])
    writer.add_token_types([3] * len(SPECIAL) + [1] * 257)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)


def write_model(path, twin, type_name="F16", add_vocabulary=add_byte_vocabulary, **metadata):
    """The twin's matrices are rounded to the values that the file has."""
    config, architecture = twin.config, ARCHITECTURES[twin.config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _add_config(writer, config)
    add_vocabulary(writer)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    heads = {"q_proj.": config.num_attention_heads, "k_proj.": config.num_key_value_heads}
    for key, view in _views(twin):
        name, stored_type = names.get_name(key, try_suffixes=[".weight", ".bias"]), TYPES.F32
        if view.ndim > 1 and name.endswith("weight") and "gate_inp" not in name:
            stored_type = TYPES[type_name]
        values = view.numpy().copy()
        if config.model_type == "gemma3_text" and "norm" in key:
            values += 1
        if stored_type != TYPES.F32:
            view.copy_(
                torch.tensor(gguf.dequantize(gguf.quantize(values, stored_type), stored_type))
            )
        for part, count in heads.items() if architecture == gguf.MODEL_ARCH.LLAMA else ():
            if part in key:
                matrix = values.reshape(len(values), -1)
                values = in_llama_cpp_order(matrix, count).reshape(values.shape)
        writer.add_tensor(name, gguf.quantize(values, stored_type), raw_dtype=stored_type)
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -np.arange(0, 1, 2 / config.head_dim)
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        writer.add_tensor("rope_freqs.weight", np.float32(plain / scaled.numpy()))
    finish(writer)
    return path


def _views(twin):
    """Each parameter as [N, K] or [E, N, K], with the experts' gate and up projections apart."""
    is_gpt_oss = twin.config.model_type == "gpt_oss"
    for key, parameter in twin.named_parameters():
        view = parameter.detach()
        if "sinks" in key or ".experts." in key:
            key = key.replace("_bias", ".bias") if key.endswith("_bias") else f"{key}.weight"
            view = view.mT if is_gpt_oss and view.ndim == 3 else view
        if "gate_up_proj" not in key:
            yield key, view
            continue
        halves = (view[:, 0::2], view[:, 1::2]) if is_gpt_oss else view.chunk(2, dim=1)
        for part, half in zip(("gate_proj", "up_proj"), halves, strict=True):
            yield key.replace("gate_up_proj", part), half


def _add_config(writer, config):
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if config.model_type in ("gemma3_text", "gpt_oss"):
        writer.add_sliding_window(config.sliding_window)
    if getattr(config, "final_logit_softcapping", None):
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
        writer.add_expert_feed_forward_length(inner)
