"""The operator `precast::moe`."""

from __future__ import annotations

import torch
from torch import Tensor

from precast._operators.moe.arguments import check_arrays
from precast._operators.moe.cpu import cpu_moe
from precast._operators.moe.gpu import gpu_moe
from precast._spec.errors import UnsupportedError
from precast.torch._binding import check_device, check_together
from precast.torch._cpu_binding import experts_on_cpu
from precast.torch._moe_binding import bound_on_gpu
from precast.torch._moe_layout import GpuLayout, parse_experts_layout
from precast.torch._registration import NO_GRADIENT, register
from precast.torch._watchers import has_other_derivatives, is_watched


def moe(
    x: Tensor,
    experts: Tensor,
    layout: str,
    ids: Tensor,
    weights: Tensor,
    *,
    expert_map: Tensor | None = None,
) -> Tensor:
    """`precast.moe` for the tensor and the layout that `prepare_experts` gave.

    Whatever traces or watches a call sees the operator `torch.ops.precast.moe`. Any other call
    skips the dispatcher. The inputs may have any strides, and are copied unless contiguous.
    """
    if _is_compiling():
        return _operator(x, experts, layout, ids, weights, expert_map)
    return _call(x, experts, layout, ids, weights, expert_map)


def _call(
    x: Tensor,
    experts: Tensor,
    layout: str,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None = None,
) -> Tensor:
    """Goes through torch's dispatcher only if something there has a part in the call."""
    if not (isinstance(x, Tensor) and isinstance(ids, Tensor) and isinstance(weights, Tensor)):
        check_together(experts, {"x": x, "ids": ids, "weights": weights})
    if (
        type(x) is not Tensor
        or is_watched((x, experts, ids, weights, expert_map))
        or (_is_grad_enabled() and (x.requires_grad or weights.requires_grad))
    ):
        if has_other_derivatives(x, weights):
            raise UnsupportedError(NO_GRADIENT)
        return _dispatch(x, experts, layout, ids, weights, expert_map)
    return _run(x, experts, layout, ids, weights, expert_map)


def _run(
    x: Tensor,
    experts: Tensor,
    layout: str,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None = None,
) -> Tensor:
    if experts.is_cuda:
        bound = bound_on_gpu(experts, layout)
        if isinstance(expert_map, Tensor):
            expert_map = expert_map.contiguous()
        return gpu_moe(x.contiguous(), bound, bound.stored, ids, weights, None, expert_map)
    if experts.is_meta:
        return _describe_result(x, experts, layout, ids, weights, expert_map)
    return cpu_moe(x, experts_on_cpu(experts, layout), ids, weights, None, expert_map)


def _describe_result(
    x: Tensor,
    experts: Tensor,
    layout: str,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None = None,
) -> Tensor:
    """It reads only the layout, so tracing needs no GPU and puts no guard on the tokens."""
    parsed = parse_experts_layout(layout)
    check_device(experts, is_for_gpu=isinstance(parsed, GpuLayout))
    inputs = {"x": x, "ids": ids, "weights": weights}
    check_together(experts, inputs if expert_map is None else inputs | {"expert_map": expert_map})
    check_arrays(parsed.settings, x, ids, weights, None, expert_map)
    return x.new_empty(x.shape)


_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled

_operator, _dispatch = register(
    "moe(Tensor x, Tensor experts, str layout, Tensor ids, Tensor weights, "
    "Tensor? expert_map=None) -> Tensor",
    _run,
    _describe_result,
    _call,
)
