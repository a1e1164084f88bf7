"""Loads a transformers model whose linear layers run on Precast.

Importing this also gives every model `attn_implementation="precast"`.
"""

from precast.integrations.transformers._attention import register_attention
from precast.integrations.transformers._loading import from_pretrained

__all__ = ["from_pretrained"]

register_attention()
