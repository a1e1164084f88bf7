"""Tells whether a call of an operator concerns any part of torch but its kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def has_other_derivatives(*inputs: Any) -> bool:
    """Forward mode would silently get zeros from an operator, and torch.func an obscure error."""
    for tensor in (item for item in inputs if isinstance(item, Tensor)):
        is_transformed = tensor.requires_grad and _is_wrapped_by_transform(tensor)
        if is_transformed or forward_ad.unpack_dual(tensor).tangent is not None:
            return True
    return False


def _watcher_test() -> Callable[[tuple[Any, ...]], Any]:
    """Whether a mode, a subclass, a transform or a tracer wants to see a call on these tensors."""
    names = ("_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_is_tracing")
    if not (all(hasattr(torch._C, n) for n in names) and hasattr(forward_ad, "_current_level")):
        return lambda tensors: True  # those are private, and the operator is always right
    modes, transforms, traces = (getattr(torch._C, name) for name in names)
    overrides = torch.overrides.has_torch_function
    return lambda tensors: (
        overrides(tensors) or modes() or transforms() or traces() or forward_ad._current_level >= 0
    )


is_watched = _watcher_test()
_is_wrapped_by_transform = torch._C._functorch.is_functorch_wrapped_tensor
