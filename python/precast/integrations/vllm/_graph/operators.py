"""The operators that rewritten graphs call."""

# vLLM reads an operator's schema from its annotations, so those are evaluated here.

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

from precast._operators.norm.call import rms_norm
from precast._operators.rope.rotary import Rotary
from precast._spec.dtypes import ACTIVATION_TYPES
from precast._weights.formats import group_count
from precast.integrations.vllm._attention.layer import Rotation
from precast.integrations.vllm._attention.tables import table_of


@eager_break_during_capture  # type: ignore[untyped-decorator]
@maybe_transfer_kv_layer  # type: ignore[untyped-decorator]
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    layer_name: LayerNameType,
    positions: Tensor,
    angles: Tensor,
    factor: float,
    interleaved: bool,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
) -> None:
    """vLLM's attention, for a query and a key that have yet to be rotated."""
    batch, layer, cache, _ = get_attention_context(_resolve_layer_name(layer_name))
    table = table_of(angles, factor, layer.impl.most_positions)
    rotary = Rotary(table, interleaved=interleaved, q_norm=q_norm, k_norm=k_norm, eps=eps)
    rotation = Rotation(rotary, positions)
    layer.impl.forward(layer, query, key, value, cache, batch, output, rotation=rotation)


def _norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x, weight, eps=eps, residual=residual)


def _describe_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x.new_empty(x.shape)


def _narrow_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, dtype: str, group_size: int | None
) -> tuple[Tensor, Tensor]:
    codes, scales = rms_norm(
        x, weight, eps=eps, residual=residual, out_dtype=dtype, group_size=group_size
    )
    return codes, scales


def _describe_narrow_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, dtype: str, group_size: int | None
) -> tuple[Tensor, Tensor]:
    codes = x.new_empty(x.shape, dtype=getattr(torch, ACTIVATION_TYPES[dtype].storage))
    groups = group_count(x.shape[1], group_size)
    return codes, x.new_empty(x.shape[0], groups, dtype=torch.float32)


direct_register_custom_op("precast_attention", _attend, ["output"])
direct_register_custom_op("precast_norm", _norm, ["residual"], _describe_norm)
direct_register_custom_op("precast_narrow_norm", _narrow_norm, ["residual"], _describe_narrow_norm)

ATTENTION = torch.ops.vllm.precast_attention.default
NORM = torch.ops.vllm.precast_norm.default
NARROW_NORM = torch.ops.vllm.precast_narrow_norm.default
