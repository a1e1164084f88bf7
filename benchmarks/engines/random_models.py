"""Random decoders as real checkpoints, and their float32 log-probabilities without any engine."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from engines.shapes import HEAD, Shape

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP = 128
ROPE_BASE, EPSILON = 500000.0, 1e-5
LOGIT_SPREAD = 3.0  # so that one token usually leads
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]

Stored = tuple[dict[str, Tensor], Tensor]  # a layer's tensors, and the matrix that they stand for
Source = Callable[[str, Tensor], Tensor]  # turns a name and a matrix into a weight

# By family: a layer's block of experts, and the names of an expert's gate, up and down projections.
EXPERT_NAMES = {
    "Mixtral": ("block_sparse_moe", ("w1", "w3", "w2")),
    "Qwen3Moe": ("mlp", ("gate_proj", "up_proj", "down_proj")),
}


def compressed(layout: str, kind: str, bits: int) -> dict[str, Any]:
    weights = {"num_bits": bits, "type": kind, "symmetric": True, "strategy": "channel"}
    inputs = weights | {"strategy": "token", "dynamic": True}
    if bits == 4:
        weights, inputs = weights | {"strategy": "group", "group_size": GROUP}, None
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
FORMATS = {
    "float": None,
    "gptq": GPTQ,
    "actorder": GPTQ | {"desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True},
    "w4a16": compressed("pack-quantized", "int", 4),
    "int8": compressed("int-quantized", "int", 8),
    "fp8": compressed("float-quantized", "float", 8),
    "fp8block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [GROUP, GROUP],
    },
}


def gaussian(name: str, rows: int, columns: int, spread: float) -> Tensor:
    """The same numbers for the same name, in values that both 16-bit types hold."""
    generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))
    return rounded(torch.randn(rows, columns, generator=generator, device=DEVICE) * spread)


def rounded(values: Tensor) -> Tensor:
    return values.half().bfloat16().float()


def pack(codes: Tensor, order: Iterable[int] = range(8)) -> Tensor:
    """Eight 4-bit codes of each row to a word."""
    nibbles = codes.to(torch.uint8).unflatten(1, (-1, 8))[..., list(order)].flatten(1)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


def quantise_8_bits(weight: Tensor, form: str) -> Stored:
    if form == "fp8block":
        blocks = weight.unflatten(1, (-1, GROUP)).unflatten(0, (-1, GROUP))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        tensors = {"weight": codes.view(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}
        return tensors, (codes.float() * scales).view(weight.shape)
    scales = rounded(weight.abs().amax(1, keepdim=True) / (126 if form == "int8" else 440))
    codes = weight / scales
    codes = codes.round().to(torch.int8) if form == "int8" else codes.to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales.bfloat16()}, codes.float() * scales


def quantise(weight: Tensor, form: str) -> Stored:
    if form == "float":
        return {"weight": weight.bfloat16()}, weight
    if form in ("int8", "fp8", "fp8block"):
        return quantise_8_bits(weight, form)
    groups = weight.unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = rounded((high - low) / 15)
    zeros = (-low / scales).round() if form == "awq" else torch.full_like(scales, 8)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    exact = ((codes - zeros) * scales).flatten(1)
    codes, scales, zeros = codes.flatten(1), scales[..., 0], zeros[..., 0]
    if form == "w4a16":
        tensors = {"weight_packed": pack(codes), "weight_scale": scales.bfloat16()}
        return tensors | {"weight_shape": torch.tensor(weight.shape)}, exact
    tensors = {"scales": scales.T.half()}
    if form == "awq":
        tensors |= {"qweight": pack(codes.T, AWQ_ORDER), "qzeros": pack(zeros.T, AWQ_ORDER)}
        return tensors, exact
    order = torch.arange(weight.shape[1])
    if form == "actorder":  # one order for each width, as q, k and v share theirs
        order = torch.randperm(len(order), generator=torch.Generator().manual_seed(0))
    tensors |= {"qweight": pack(codes[:, order]).T, "qzeros": pack(zeros.T - 1)}
    return tensors | {"g_idx": (order // GROUP).int()}, exact[:, order]


def forward(shape: Shape, tokens: Tensor, linear: Source, dense: Source) -> Tensor:
    """Logits for a batch of tokens. `linear` gives the layers that a checkpoint quantises."""

    def norm(x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=EPSILON)

    def project(
        name: str, x: Tensor, rows: int, source: Source = linear, gain: float = 1.0
    ) -> Tensor:
        return x @ source(name, gaussian(name, rows, x.shape[-1], gain / x.shape[-1] ** 0.5)).T

    def heads(name: str, x: Tensor, count: int) -> Tensor:
        return project(name, x, count * HEAD).unflatten(-1, (count, HEAD)).transpose(1, 2)

    def rotate(x: Tensor) -> Tensor:
        x = norm(x) if shape.has_head_norms else x
        speeds = ROPE_BASE ** -(torch.arange(0, HEAD, 2, device=DEVICE) / HEAD)
        angles = torch.arange(x.shape[2], device=DEVICE)[:, None] * speeds
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    def mlp(x: Tensor, gate: str, up: str, down: str) -> Tensor:
        gated = functional.silu(project(gate, x, shape.intermediate))
        return project(down, gated * project(up, x, shape.intermediate), shape.hidden)

    places = torch.arange(tokens.shape[1], device=DEVICE)
    ages = places[:, None] - places
    is_seen = (ages >= 0) & (ages < (shape.window or len(places)))
    name = "model.embed_tokens"
    x = dense(name, gaussian(name, shape.vocabulary, shape.hidden, 1.0))[tokens]
    for layer in (f"model.layers.{index}" for index in range(shape.layers)):
        h = norm(x)
        q = rotate(heads(f"{layer}.self_attn.q_proj", h, shape.heads))
        k = rotate(heads(f"{layer}.self_attn.k_proj", h, shape.key_heads))
        v = heads(f"{layer}.self_attn.v_proj", h, shape.key_heads)
        h = functional.scaled_dot_product_attention(q, k, v, is_seen, enable_gqa=True)
        x = x + project(f"{layer}.self_attn.o_proj", h.transpose(1, 2).flatten(2), shape.hidden)
        h = norm(x)
        if not shape.experts:
            x = x + mlp(h, *(f"{layer}.mlp.{part}_proj" for part in ("gate", "up", "down")))
            continue
        block, projections = EXPERT_NAMES[shape.family]
        scores = project(f"{layer}.{block}.gate", h, shape.experts, dense)
        best, chosen = scores.topk(shape.active_experts)
        shares = torch.zeros_like(scores).scatter(-1, chosen, best.softmax(-1))
        for expert in range(shape.experts):
            names = (f"{layer}.{block}.experts.{expert}.{name}" for name in projections)
            x = x + mlp(h, *names) * shares[..., expert, None]
    return project("lm_head", norm(x), shape.vocabulary, dense, LOGIT_SPREAD)


def write_checkpoint(folder: Path, shape: Shape, form: str) -> None:
    """The folder appears only once it is whole."""
    dtype = "float16" if form == "awq" else "bfloat16"
    stored = {}

    def linear(name: str, weight: Tensor) -> Tensor:
        tensors, exact = quantise(weight, form)
        stored.update({f"{name}.{part}": t.contiguous().cpu() for part, t in tensors.items()})
        return exact

    def dense(name: str, weight: Tensor) -> Tensor:
        stored[f"{name}.weight"] = weight.to(getattr(torch, dtype)).cpu()
        return weight

    forward(shape, torch.zeros(1, 1, dtype=torch.long, device=DEVICE), linear, dense)
    dense("model.norm", torch.ones(shape.hidden))
    for index in range(shape.layers):
        for place in ("input", "post_attention"):
            dense(f"model.layers.{index}.{place}_layernorm", torch.ones(shape.hidden))
        for kind in "qk" if shape.has_head_norms else "":
            dense(f"model.layers.{index}.self_attn.{kind}_norm", torch.ones(HEAD))
    config = {
        "architectures": [f"{shape.family}ForCausalLM"],
        "model_type": shape.family.lower().replace("moe", "_moe"),
        "dtype": dtype,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 8192,
        "rope_theta": ROPE_BASE,
        "rms_norm_eps": EPSILON,
        "head_dim": HEAD,
        "sliding_window": shape.window,
        "tie_word_embeddings": False,
    }
    if FORMATS[form]:
        config["quantization_config"] = FORMATS[form]
    if shape.experts:
        config |= {"num_local_experts": shape.experts, "num_experts_per_tok": shape.active_experts}
    if shape.family == "Qwen3Moe":
        config |= {"moe_intermediate_size": shape.intermediate, "norm_topk_prob": True}
        config["num_experts"] = config.pop("num_local_experts")
    (partial := folder.with_suffix(".partial")).mkdir(parents=True)
    save_file(stored, partial / "model.safetensors", {"format": "pt"})
    (partial / "config.json").write_text(json.dumps(config))
    partial.rename(folder)


def reference(
    shape: Shape, form: str, prompts: list[list[int]], answers: list[list[int]]
) -> tuple[Tensor, Tensor]:
    """For each answered token: its log-probability, and whether it is the likeliest."""
    rows = [torch.tensor(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True)]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(DEVICE)
    logits = forward(shape, tokens, lambda _, w: quantise(w, form)[1], lambda _, w: w)
    spans = zip(logits, prompts, rows, strict=True)
    logits = torch.stack([row[len(prompt) - 1 : len(whole) - 1] for row, prompt, whole in spans])
    chosen = torch.tensor(answers, device=DEVICE)
    logprobs = logits.log_softmax(-1).gather(-1, chosen[..., None])[..., 0]
    return logprobs.cpu(), (logits.argmax(-1) == chosen).cpu()
