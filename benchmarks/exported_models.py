"""The models of the benchmark of model files: transformers' own classes, with seeded weights."""

from __future__ import annotations

import torch
import transformers
from torch import nn

import compiled_models

BATCHES = compiled_models.BATCHES
_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def _mobilenet() -> nn.Module:
    """Each layer keeps its input's size, which transformers' own weights would shrink to 0."""
    config = transformers.MobileNetV2Config(num_labels=1000)
    model = transformers.MobileNetV2ForImageClassification(config)
    for layer in (module for module in model.modules() if hasattr(module, "convolution")):
        weight, gain = layer.convolution.weight, 1 if layer.activation is None else 2
        weight.normal_(0, (gain / weight[0].numel()) ** 0.5)
        layer.normalization.bias.normal_(0, 0.1)
    return model.to(memory_format=torch.channels_last)


MODELS = {
    "resnet50": compiled_models.MODELS["resnet50"],
    "mobilenet": _mobilenet,
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)),
    "bert": compiled_models.MODELS["bert"],
    "minilm": lambda: transformers.BertModel(transformers.BertConfig(**_MINILM)),
}


@torch.no_grad()
def build(name: str) -> nn.Module:
    """In float16, on the CPU."""
    torch.manual_seed(0)
    return FirstOutput(MODELS[name]()).eval().half().requires_grad_(False)


def inputs(name: str, batch: int, dtype: torch.dtype = torch.float16) -> tuple[torch.Tensor, ...]:
    """Images of 224 x 224, or 128 tokens of which some are padding."""
    generator, tokens = torch.Generator().manual_seed(batch), compiled_models.TOKENS
    if name not in ("bert", "minilm"):
        return (torch.randn(batch, 3, 224, 224, generator=generator).half().to(dtype),)
    lengths = torch.randint(tokens // 2, tokens, (batch, 1), generator=generator)
    ids = torch.randint(1000, 30000, (batch, tokens), generator=generator)
    return ids, (torch.arange(tokens) < lengths).long()
