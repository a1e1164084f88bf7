"""Turns the mask that a model asks for into a run of keys for each sequence, once in each pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from precast._spec.errors import UnsupportedError
from precast.integrations.transformers._formulas import formula_of

ADVICE = 'use attn_implementation="sdpa" or "eager"'
_GAP = (
    "attention_mask has padding between a row's tokens, and Precast's attention takes it only "
    f"before and after them: pad prompts on the left, or {ADVICE}"
)


@dataclass(frozen=True)
class Mask:
    """It takes the place of a model's mask, with the arguments of `precast.attention`."""

    causal: bool
    window: int | None
    key_starts: Tensor | None
    lengths: Tensor | None

    ndim = 4  # by which transformers knows a mask that is ready

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise UnsupportedError(
            f"the model computes with its mask, and Precast's attention makes none: {ADVICE}"
        )

    __getitem__ = __radd__ = __add__ = __invert__ = to = _refuse


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    device: Any = None,
    **others: Any,
) -> Mask:
    """An offset counts the tokens in front of the first query, or of the cache's first key."""
    if isinstance(attention_mask, Mask):  # `generate` has made it, for a static cache.
        return attention_mask
    causal, window = _pattern_of(mask_function, local_size)
    starts = ends = None
    if attention_mask is not None:
        starts, ends = _run_of(attention_mask[:, kv_offset : kv_offset + kv_length])
    if not causal:
        if window is not None and q_length != kv_length:
            raise UnsupportedError(
                f"Precast's attention has no window that looks ahead into a cache: {ADVICE}"
            )
        return Mask(causal, window, starts, ends)
    # Only padding sees the padding after a sequence, so a causal mask need not hide that.
    length = q_offset + q_length - kv_offset
    if not isinstance(length, Tensor) and length == kv_length:
        return Mask(causal, window, starts, None)
    lengths = torch.zeros(batch_size, dtype=torch.int32, device=device) + length
    return Mask(causal, window, starts, lengths.int())


def _pattern_of(function: Callable[..., Any], size: int | None) -> tuple[bool, int | None]:
    """Whether the mask is causal, and its window."""
    if function is masking_utils.causal_mask_function:
        return True, None
    if function is masking_utils.bidirectional_mask_function:
        return False, None
    if size is not None and (formula := formula_of(function)) is not None:
        if formula == formula_of(masking_utils.sliding_window_causal_mask_function(size)):
            return True, size
        if formula == formula_of(masking_utils.sliding_window_bidirectional_mask_function(size)):
            return False, size + 1
    raise UnsupportedError(
        "the model's mask is more than padding, causality and a sliding window, as with chunks, "
        "images or sequences packed into one row, and Precast's attention cannot apply it: "
        f"{ADVICE}"
    )


def _run_of(is_token: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row's tokens start and end."""
    starts = (is_token.cumsum(1) == 0).sum(1, dtype=torch.int32)
    ends = starts + is_token.sum(1, dtype=torch.int32)
    places = torch.arange(is_token.shape[1], device=is_token.device)
    is_whole = ~(is_token & (places >= ends[:, None])).any()
    is_recorded = torch.compiler.is_compiling() or (
        is_token.is_cuda and torch.cuda.is_current_stream_capturing()
    )
    if is_recorded:
        torch._assert_async(is_whole, _GAP)
    elif not is_whole:
        raise UnsupportedError(_GAP)
    return starts, ends
