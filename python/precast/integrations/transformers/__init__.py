"""Loads a transformers model whose linear layers run on Precast."""

from precast.integrations.transformers._loading import from_pretrained

__all__ = ["from_pretrained"]
