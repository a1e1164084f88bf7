"""One-block decoders with experts, as checkpoints. Only the experts have a known result."""

from typing import NamedTuple

import numpy as np
import torch

from precast import quantize
from support.expert_models import PROJECTIONS, Experts, expected, random_call
from support.quantized_models import Kind, Model, mxfp4_stack

HIDDEN, HEADS, HEAD, VOCABULARY, TOP_K = 256, 4, 64, 64, 2
_BLOCK = "model.layers.0"
# Each family's architecture, its block of experts, and their projections.
_FAMILIES = {
    "qwen3_moe": ("Qwen3MoeForCausalLM", "mlp", PROJECTIONS),
    "mixtral": ("MixtralForCausalLM", "block_sparse_moe", ("w1", "w3", "w2")),
    "olmoe": ("OlmoeForCausalLM", "mlp", PROJECTIONS),  # which runs as a Transformers model
}
_ACTIVATIONS = {"compressed int8": "int8"}


class Case(NamedTuple):
    call: tuple  # x, ids and weights
    right: torch.Tensor
    activation: str
    count: int


def _activation_of(kind, dtype):
    return "fp8_e4m3" if "fp8" in kind else _ACTIVATIONS.get(kind, dtype)


def write_expert_decoder(folder, family, kind, seed=0, *, stacked=False, rounding=None):
    """With a `rounding`, which is a weight type, the checkpoint holds the values as floats."""
    architecture, block, names = _FAMILIES[family]
    model = Experts(kind, 6, HIDDEN, names=names, prefix=f"{_BLOCK}.{block}.experts", seed=seed)
    if rounding:
        floats = {name: values.astype(np.float16) for name, values in model.values.items()}
        model.tensors = {f"{name}.weight": values for name, values in floats.items()}
        rounded = {name: quantize(values, rounding).dequantize() for name, values in floats.items()}
        model.stacks = [model.stack_of(rounded, name) for name in names]
        model.kind = model.kind._replace(config=None)
    if stacked:
        model.tensors = _stacked(model)
    model.tensors[f"{_BLOCK}.{block}.gate.weight"] = np.ones((model.count, HIDDEN), np.float16)
    sizes = {"moe_intermediate_size": model.inner, "num_experts": model.count}
    _save(model, folder, family, architecture, model.count, model.inner, **sizes)
    call = random_call(9, HIDDEN, model.count, getattr(torch, model.kind.dtype))
    activation = _activation_of(kind, model.kind.dtype)
    return Case(call, expected(*call, model.stacks), activation, model.count)


def _stacked(model):
    tensors = {}
    for suffix in {name.rpartition(".")[2] for name in model.tensors}:
        gate, up, down = (
            np.stack(
                [model.tensors[f"{model.prefix}.{e}.{n}.{suffix}"] for e in range(model.count)]
            )
            for n in model.names
        )
        ending = suffix.removeprefix("weight")
        tensors[f"{model.prefix}.gate_up_proj{ending}"] = np.concatenate([gate, up], axis=1)
        tensors[f"{model.prefix}.down_proj{ending}"] = down
    return tensors


def gpt_oss_function(values):
    gate, up = values.chunk(2, dim=-1)
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def write_gpt_oss(folder, count=4, inner=224):
    """Four ranks get 64, 64, 64 and 32 of the inner values."""
    model, random, stacks, biases = Model("gptq", {}), np.random.default_rng(0), [], []
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    model.kind = Kind(config, None, "bfloat16", "mxfp4_g32_bfloat16")
    for name, n, k in (("gate_up_proj", 2 * inner, HIDDEN), ("down_proj", HIDDEN, inner)):
        tensors, values = mxfp4_stack(count, n, k, random)
        spread = 4 if name == "gate_up_proj" else 2  # so that some values reach the limit
        tensors["_bias"] = (spread * random.standard_normal((count, n))).astype(np.float16)
        model.tensors |= {f"{_BLOCK}.mlp.experts.{name}{end}": t for end, t in tensors.items()}
        halves = 2 if name == "gate_up_proj" else 1
        stacks += [torch.tensor(values[:, half::halves]) for half in range(halves)]
        biases += [torch.tensor(tensors["_bias"][:, h::halves]).double() for h in range(halves)]
    _save(model, folder, "gpt_oss", "GptOssForCausalLM", count, inner)
    call = random_call(9, HIDDEN, count, torch.bfloat16)
    return Case(call, expected(*call, stacks, biases, gpt_oss_function), "bfloat16", count)


def _save(model, folder, family, architecture, count, inner, **config):
    for name in "qkvo":
        weight = np.eye(HIDDEN, dtype=np.float16)
        model.tensors[f"{_BLOCK}.self_attn.{name}_proj.weight"] = weight
    model.save(
        folder,
        model_type=family,
        architectures=[architecture],
        hidden_size=HIDDEN,
        intermediate_size=inner,
        vocab_size=VOCABULARY,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        head_dim=HEAD,
        num_local_experts=count,
        num_experts_per_tok=TOP_K,
        eos_token_id=2,
        **config,
    )
