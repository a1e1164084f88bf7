"""Tiny mixtures of experts, in which each token goes to only some of the experts."""

import json

import torch

from precast.torch import Experts
from support.tiny_models import error, tiny_model

_ONE_LAYER = {"num_hidden_layers": 1, "num_experts_per_tok": 2}
MIXTURES = {
    "qwen3_moe": {},
    "mixtral": {},  # whose experts are stored under other names
    "gpt_oss": {"layer_types": ["full_attention"]},  # transposed, alternating, with biases
    "llama4_text": {"layer_types": ["full_attention"], "moe_layers": [0], "no_rope_layers": [1]},
    "deepseek_v3": {"first_k_dense_replace": 0},
    "nemotron_h": {"layers_block_type": ["moe"]},  # without a gate
}


def tiny_mixture(model_type, **changes):
    return tiny_model(model_type, **_ONE_LAYER | MIXTURES.get(model_type, {}) | changes)


def experts_in(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, Experts)}


def weight_types(model):
    """Of each quantised matrix, be it a linear layer's or an expert's."""
    formats = [t for key, t in model.state_dict().items() if key.endswith(".format")]
    return [json.loads(bytes(text.tolist()))["dtype"] for text in formats]


def block_error(model, twin, scale=1.0):
    """Of the module around the experts, whose result nothing else drowns. Its router is exact."""
    (name,) = (name.rpartition(".")[0] for name in experts_in(model))
    x = torch.randn(1, 9, 64, generator=torch.Generator().manual_seed(0)) * scale
    with torch.no_grad():
        results = model.get_submodule(name)(x.to(model.device)), twin.get_submodule(name)(x)
    y, expected = (result[0] if isinstance(result, tuple) else result for result in results)
    return error(y.cpu(), expected)
