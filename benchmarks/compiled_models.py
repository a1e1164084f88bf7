"""The models of the torch.compile benchmark: transformers' own classes, with seeded weights."""

from __future__ import annotations

from collections.abc import Callable

import torch
import transformers
from torch import nn

import precast
import precast.torch

BATCHES = (1, 32)
TOKENS = 128
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
    "use_cache": False,
}


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model(inputs)[0]


def _resnet() -> nn.Module:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.weight.uniform_(0.4, 0.9)  # which keeps the activations of 50 layers near 1
        norm.running_var.uniform_(0.5, 1.5)
        norm.bias.normal_(0, 0.1)
        norm.running_mean.normal_(0, 0.1)
    return model.to(memory_format=torch.channels_last)  # cuDNN's faster layout


MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet50": _resnet,
    "bert": lambda: transformers.BertModel(transformers.BertConfig()),
    "smollm2": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2)),
}


@torch.no_grad()
def build(name: str, device: str, exact: bool = False) -> nn.Module:
    """In float16, or with `exact` the same weights in float32."""
    torch.manual_seed(0)
    with torch.device(device):
        model = FirstOutput(MODELS[name]()).eval().half().requires_grad_(False)
    if not exact:
        return precast.torch.quantize_model(model, "int4") if name == "smollm2" else model
    if name != "smollm2":
        return model.float()
    for layer in model.model.model.modules():
        if isinstance(layer, nn.Linear):
            values = precast.quantize(layer.weight.cpu(), "int4").dequantize()
            layer.weight.data = torch.from_numpy(values).to(device)
    return model.float()


def inputs(name: str, batch: int, device: str, exact: bool = False) -> torch.Tensor:
    generator = torch.Generator().manual_seed(batch)
    if name != "resnet50":
        return torch.randint(1000, 30000, (batch, TOKENS), generator=generator).to(device)
    images = torch.randn(batch, 3, 224, 224, generator=generator).half()
    return (images.float() if exact else images).to(device, memory_format=torch.channels_last)
