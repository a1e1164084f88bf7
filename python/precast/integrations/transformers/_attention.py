"""`attn_implementation="precast"`: the function that a model's attention layers call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from precast._spec.errors import UnsupportedError
from precast.integrations.transformers._masks import ADVICE, Mask, make_mask
from precast.torch import attention

NAME = "precast"
# Arguments by which models ask for what the kernels lack.
_LACKING = {
    "position_bias": "a bias for each pair of tokens",
    "cu_seq_lens_q": "sequences that are packed into one row",
    "indices": "a choice of keys",
    "block_indices": "a choice of keys",
    "sinks": "sinks of the model's own kind",
    "cache": "continuous batching's cache",
}


def register_attention() -> None:
    """Without a function for masks, a padded batch would arrive with no mask at all."""
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, D], and gives [batch, tokens, heads, D] without the weights."""
    _check(query, attention_mask, dropout, others)
    mask = attention_mask
    if mask is None:  # The model makes none, so the layer decides.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        mask = Mask(bool(causal), sliding_window, None, None)
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    shape = q.shape
    places = {"key_starts": mask.key_starts, "lengths": mask.lengths}
    if not mask.causal and mask.window is not None and mask.lengths is not None:
        q, places = q.flatten(0, 1), _with_padding_apart(mask, shape[1])
    result = attention(
        q,
        k,
        v,
        **places,
        causal=mask.causal,
        window=mask.window,
        scale=scaling,
        soft_cap=softcap,
        sinks=s_aux,
    )
    return result.view(shape), None


def _check(query: Tensor, mask: Any, dropout: float, others: dict[str, Any]) -> None:
    lacking = [text for name, text in _LACKING.items() if others.get(name) is not None]
    if mask is not None and not isinstance(mask, Mask):
        lacking.append("a mask for each pair of tokens")
    if dropout:
        lacking.append("dropout, which model.eval() turns off")
    if others.get("output_attentions"):
        lacking.append("output_attentions")
    if lacking:
        raise UnsupportedError(f"Precast's attention does not take {lacking[0]}: {ADVICE}")
    if query.dtype not in (torch.float16, torch.bfloat16):
        raise UnsupportedError(
            f"the model is {query.dtype}, and Precast's attention is 16-bit: load it with "
            'dtype="bfloat16" or "float16"'
        )


def _with_padding_apart(mask: Mask, tokens: int) -> dict[str, Tensor | None]:
    """Makes the padding at each row's end a sequence of its own, which has no keys.

    A window is measured as if the queries were their sequence's last tokens.
    """
    assert mask.lengths is not None
    assert mask.key_starts is not None
    rows = torch.arange(len(mask.lengths), dtype=torch.int32, device=mask.lengths.device)
    nothing = torch.zeros_like(rows)

    def in_turns(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first, second], dim=1).flatten()

    ends = in_turns(rows * tokens + mask.lengths, (rows + 1) * tokens)
    return {
        "query_starts": torch.cat([nothing[:1], ends]),
        "page_table": in_turns(rows, rows)[:, None],
        "key_starts": in_turns(mask.key_starts, nothing),
        "lengths": in_turns(mask.lengths, nothing),
    }
