"""One layer's attention over vLLM's cache, as calls of `precast.attention`. Needs no vLLM."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precast._operators.attention.call import attention
from precast._operators.rope.call import rope
from precast._operators.rope.rotary import Rotary
from precast.integrations.vllm._attention.tables import unturning_table

_MOST_PROCESSORS = 512  # that any GPU has


@dataclass
class Batch:
    """A step's sequences. The tensors are vLLM's own, which it fills anew for a captured graph."""

    query_starts: Tensor
    lengths: Tensor
    page_table: Tensor
    slots: Tensor  # for each token, as are the positions
    positions: Tensor | None
    max_queries: int
    causal: bool = True
    shares_new_keys: bool = False  # One sequence may read keys that another stores in this step.


class Cache(NamedTuple):
    keys: Tensor
    values: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    @classmethod
    def of(cls, pages: Tensor, k_scale: Tensor | None, v_scale: Tensor | None) -> Cache:
        """vLLM's pages are [pages, KV heads, page size, 2 D], with each key before its value."""
        keys, values = pages.transpose(1, 2).chunk(2, dim=-1)
        return cls(keys, values, k_scale, v_scale)


class Rotation(NamedTuple):
    """What has yet to be done to q and k."""

    rotary: Rotary
    positions: Tensor


@dataclass(frozen=True)
class LayerAttention:
    """q, k, v and `out` are [tokens, heads, D], and may have more tokens than the batch."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: Tensor | None = None
    batch_invariant: bool = False
    read_ahead: bool = False  # The kernel in front of a layer's attention never writes its cache.

    def append(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        cache: Cache,
        batch: Batch,
        rotation: Rotation | None = None,
    ) -> None:
        """Stores k and v as each sequence's last tokens, and attends."""
        may_race = batch.shares_new_keys and may_take_one_launch(
            batch.max_queries, len(batch.lengths), q.shape[1], k.shape[1]
        )
        if may_race or (rotation is not None and not _counts_tokens(rotation.positions, batch)):
            self.store_and_read(q, k, v, out, cache, batch, rotation)
            return
        rotary = None if rotation is None else rotation.rotary
        self.read(q, out, cache, batch, new_k=k, new_v=v, rotary=rotary, read_ahead=self.read_ahead)

    def store_and_read(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        cache: Cache,
        batch: Batch,
        rotation: Rotation | None = None,
    ) -> None:
        """One launch stores k and v in the batch's slots, and the next attends."""
        tokens = len(batch.slots)
        if rotation is None:
            table = unturning_table(q.shape[-1], q.device)
            rotation = Rotation(Rotary(table), batch.lengths.new_zeros(tokens))
        else:
            q, k = q.clone(), k.clone()
        rope(
            q[:tokens],
            k[:tokens],
            rotation.positions.flatten()[:tokens],
            rotation.rotary,
            v=v[:tokens],
            k_cache=cache.keys,
            v_cache=cache.values,
            slots=batch.slots,
            k_scale=cache.k_scale,
            v_scale=cache.v_scale,
        )
        self.read(q, out, cache, batch)

    def read(self, q: Tensor, out: Tensor, cache: Cache, batch: Batch, **appended: Any) -> None:
        self._attend(
            q,
            cache.keys,
            cache.values,
            out,
            batch,
            page_table=batch.page_table,
            lengths=batch.lengths,
            k_scale=cache.k_scale,
            v_scale=cache.v_scale,
            **appended,
        )

    def encode(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, batch: Batch) -> None:
        """Without a cache, each sequence's keys lie in k beside the other sequences'."""
        starts, ends = batch.query_starts[:-1], batch.query_starts[1:]
        if self.batch_invariant:  # Each token is a page, so no sum depends on where a sequence is.
            offsets = torch.arange(batch.max_queries, dtype=starts.dtype, device=starts.device)
            places = {"page_table": starts[:, None] + offsets, "lengths": ends - starts}
            self._attend(q, k[:, None], v[:, None], out, batch, **places)
            return
        first_pages = _zero(starts.device).expand(len(starts), 1)
        places = {"page_table": first_pages, "lengths": ends, "key_starts": starts}
        self._attend(q, k[None], v[None], out, batch, **places)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, batch: Batch, **options: Any
    ) -> None:
        attention(
            q,
            k,
            v,
            out,
            query_starts=batch.query_starts,
            causal=batch.causal,
            scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            sinks=self.sinks,
            batch_invariant=self.batch_invariant,
            max_queries=batch.max_queries,
            **options,
        )


def may_take_one_launch(max_queries: int, sequences: int, heads: int, kv_heads: int) -> bool:
    """If not, `attention` is sure to store every new key before it reads any."""
    few_rows = max(8 * _MOST_PROCESSORS // (sequences * kv_heads), 32)
    return max_queries * (heads // kv_heads) <= few_rows


def _counts_tokens(positions: Tensor, batch: Batch) -> bool:
    """Whether these are vLLM's own positions, which `attention` can find from the lengths."""
    if batch.positions is not None and positions.data_ptr() == batch.positions.data_ptr():
        return True
    _warn_of_own_positions()
    return False


@functools.cache
def _warn_of_own_positions() -> None:
    logging.getLogger("vllm.precast").warning(
        "The model makes its own positions, so RoPE takes launches of its own in each layer"
    )


@functools.cache
def _zero(device: torch.device) -> Tensor:
    return torch.zeros(1, 1, dtype=torch.int32, device=device)
