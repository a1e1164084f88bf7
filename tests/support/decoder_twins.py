"""Tiny transformers models of each family that `precast.llm` runs."""

import torch

import precast
from support.tiny_models import tiny_model

SIZES = {"num_hidden_layers": 2, "num_key_value_heads": 2, "intermediate_size": 96}
MIXTURE = {"num_experts_per_tok": 2}
BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
CHANGES = {
    "llama": {},
    "mistral": {"sliding_window": 5, "head_dim": 32},
    "qwen2": {"use_sliding_window": True, "tie_word_embeddings": True} | BOTH_KINDS,
    "qwen3": {"head_dim": 32, "layer_types": ["full_attention"] * 2},
    "gemma3_text": {"query_pre_attn_scalar": 9, "final_logit_softcapping": 0.5} | BOTH_KINDS,
    "mixtral": MIXTURE,
    "qwen3_moe": MIXTURE | {"mlp_only_layers": [0]},
    "gpt_oss": MIXTURE | BOTH_KINDS | {"swiglu_limit": 0.5, "swiglu_alpha": 1.2},
}


def twin_of(model_type, **changes):
    twin = livened(tiny_model(model_type, **SIZES | CHANGES[model_type] | changes))
    for layer in twin.model.layers if model_type == "gpt_oss" else ():
        # transformers 5.17 has these two built in, whatever the config says.
        experts, config = layer.mlp.experts, twin.config
        experts.alpha, experts.limit = config.swiglu_alpha, config.swiglu_limit
    return twin


def livened(model):
    """Makes every norm, sink and route count."""
    for name, parameter in model.named_parameters():
        if "norm" in name or "sinks" in name:
            parameter += 0.4 * torch.randn_like(parameter)
        elif name.endswith(("router.weight", "mlp.gate.weight")):
            parameter.normal_(0, 0.2)
    return model


def round_layers(twin, *format):
    for name, parameter in twin.named_parameters():
        if "_proj" in name and "bias" not in name:
            is_transposed = twin.config.model_type == "gpt_oss" and parameter.ndim == 3
            matrix = parameter.mT if is_transposed else parameter
            matrix.copy_(torch.from_numpy(precast.quantize(matrix, *format).dequantize()))
