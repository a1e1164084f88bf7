"""The sizes of the random decoders."""

from __future__ import annotations

from typing import NamedTuple

HEAD = 128


class Shape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    vocabulary: int
    experts: int = 0
    active_experts: int = 0
    family: str = "Llama"  # which vLLM runs as a Transformers model; the others are its own
    window: int | None = None  # how many keys a token attends to, with its own

    @property
    def has_head_norms(self) -> bool:
        """Whether each head's query and key are normalised."""
        return self.family == "Qwen3Moe"

    @property
    def cache_bytes_per_token(self) -> int:
        """A key and a value in 16 bits, for each key head of each layer."""
        return self.layers * self.key_heads * HEAD * 2 * 2


SHAPES = {
    "small": Shape(4, 1024, 2816, 8, 2, 8192),
    "mistral": Shape(4, 1024, 2816, 8, 2, 8192, family="Mistral"),
    "window": Shape(4, 1024, 2816, 8, 2, 8192, family="Mistral", window=40),
    "moe": Shape(2, 1024, 1024, 8, 2, 8192, experts=8, active_experts=2, family="Mixtral"),
    "8b": Shape(32, 4096, 14336, 32, 8, 128256),
    # Qwen3-30B-A3B has 48 such layers.
    "30b": Shape(8, 2048, 768, 32, 4, 151936, experts=128, active_experts=8, family="Qwen3Moe"),
}


def shape_of(size: str) -> Shape:
    """A key of SHAPES, perhaps with another number of layers, as in 30b-48."""
    name, _, layers = size.partition("-")
    return SHAPES[name]._replace(layers=int(layers)) if layers else SHAPES[name]
