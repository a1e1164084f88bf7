"""Llama-3 8B from PyTorch's own kernels, around linear layers that the caller supplies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

DEVICE = "cuda"
LAYERS, VOCABULARY = 32, 128256
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
WIDTH = HEADS * HEAD_SIZE
PROMPT_TOKENS, CACHE_TOKENS = 64, 256
BATCHES = (1, 16, 64)

_ROTARY_BASE, _EPSILON = 500_000, 1e-5
# cuDNN's attention compiles on first use, which would blur every contender's start.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Linear = Callable[[Tensor], Tensor]


class Block(NamedTuple):
    qkv: Linear
    output: Linear
    gate_up: Linear
    down: Linear


class Llama:
    """The embedding and the output layer stay bfloat16, as they do in quantised checkpoints."""

    def __init__(self, blocks: Sequence[Block], embedding: Tensor) -> None:
        self._blocks = blocks
        self._embedding, self._head = (embedding.to(DEVICE, copy=True) for _ in range(2))
        self._gain = self._head.new_ones(WIDTH)
        frequencies = _ROTARY_BASE ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.arange(CACHE_TOKENS)[:, None] * frequencies
        pairs = (angles.cos(), angles.cos()), (-angles.sin(), angles.sin())
        # [position, 1, 2, HEAD_SIZE / 2]
        self._cos, self._sin = (torch.stack(pair, 1)[:, None].to(self._head) for pair in pairs)
        self._masks = torch.full((CACHE_TOKENS, CACHE_TOKENS), -torch.inf).triu(1).to(self._head)

    def prefill(self) -> tuple[Tensor, Tensor]:
        """One prompt's last logits, and its cache [layer, 1, key and value heads, position, :]."""
        cache = self._head.new_zeros(len(self._blocks), 1, 2 * KV_HEADS, CACHE_TOKENS, HEAD_SIZE)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            cache[layer, 0, :, :PROMPT_TOKENS] = torch.cat([keys, values], 1).transpose(0, 1)
            by_head = (part.transpose(0, 1)[None] for part in (queries, keys, values))
            mixed = functional.scaled_dot_product_attention(
                *by_head, is_causal=True, enable_gqa=True
            )
            return mixed[0].transpose(0, 1)

        positions = torch.arange(PROMPT_TOKENS, device=DEVICE)
        return self._logits(self._run(some_tokens(PROMPT_TOKENS), positions, attend)[-1:]), cache

    def decode(self, tokens: Tensor, position: Tensor, cache: Tensor) -> Tensor:
        """The logits after one token of each sequence. All are at `position`, of shape [1]."""
        mask = self._masks[position][None, None]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            cached = cache[layer].chunk(2, 1)
            for part, new in zip(cached, (keys, values), strict=True):
                part.index_copy_(2, position, new[:, :, None])
            grouped = queries.unflatten(1, (KV_HEADS, -1))  # each group shares its keys
            return functional.scaled_dot_product_attention(grouped, *cached, attn_mask=mask)

        return self._logits(self._run(tokens, position, attend))

    def _run(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        hidden, cos, sin = self._embedding[tokens], self._cos[positions], self._sin[positions]
        with sdpa_kernel(_ATTENTION):
            for layer, block in enumerate(self._blocks):
                heads = block.qkv(self._norm(hidden)).unflatten(1, (-1, HEAD_SIZE))
                halves = heads[:, :-KV_HEADS].unflatten(2, (2, -1))
                rotated = torch.addcmul(halves * cos, halves.flip(2), sin).flatten(2)
                mixed = attend(layer, rotated[:, :HEADS], rotated[:, HEADS:], heads[:, -KV_HEADS:])
                hidden = hidden + block.output(mixed.reshape(-1, WIDTH))
                gate, up = block.gate_up(self._norm(hidden)).chunk(2, -1)
                hidden = hidden + block.down(functional.silu(gate) * up)
        return hidden

    def _norm(self, hidden: Tensor) -> Tensor:
        return functional.rms_norm(hidden, (WIDTH,), self._gain, _EPSILON)

    def _logits(self, hidden: Tensor) -> Tensor:
        return functional.linear(self._norm(hidden), self._head)


class Generation:
    """Greedy decoding of sequences that share a prompt, and then each go their own way."""

    def __init__(self, model: Llama, prompt_cache: Tensor, batch: int) -> None:
        self._model, self._cache = model, prompt_cache.repeat(1, batch, 1, 1, 1)
        self._tokens = some_tokens(batch)
        self._position = torch.full((1,), PROMPT_TOKENS, device=DEVICE)

    def rewind(self) -> None:
        self._tokens.copy_(some_tokens(len(self._tokens)))
        self._position.fill_(PROMPT_TOKENS)

    def step(self) -> Tensor:
        logits = self._model.decode(self._tokens, self._position, self._cache)
        self._tokens.copy_(logits.argmax(-1))
        self._position += 1
        return logits


def some_tokens(count: int) -> Tensor:
    return torch.arange(1, count + 1, device=DEVICE) * 1999 % VOCABULARY
