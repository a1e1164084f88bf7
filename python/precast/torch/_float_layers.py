"""What a float layer computes, which its weight and bias alone do not always say."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from precast._spec.errors import InputError, UnsupportedError

# These run before each call, and compute the weight or the bias from other parameters.
_RECOMPUTING_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
_WRAPPER = ("forward", "_old_forward", "_hf_hook")
_WAY_OUT = "leave the layer as it is, with skip"


def is_transposed(module: nn.Module) -> bool:
    """Whether this is transformers' Conv1D, a linear layer whose weight is [K, N]."""
    # Whoever holds such a layer has imported its module already.
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and isinstance(module, utilities.Conv1D)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module's class does nothing but multiply. Routers, for one, do more."""
    kind = type_before_parametrizations(module)
    if is_transposed(module):
        return bool(kind.__module__ == "transformers.pytorch_utils")
    is_falcons = kind.__name__ == "FalconLinear"  # which adds its bias in a step of its own
    return kind is nn.Linear or (is_falcons and isinstance(module, nn.Linear))


def check_replaceable(layer: nn.Module) -> None:
    """Raises unless a product with the layer's weight, and its hooks, are all that it does."""
    kind = type(layer)
    if not (isinstance(layer, nn.Linear) or is_transposed(layer)):
        raise InputError(f"linear is a {kind.__name__}: pass a torch.nn.Linear")
    is_inherited = kind.forward is nn.Linear.forward and kind.__call__ is nn.Linear.__call__
    if not (is_plain_linear(layer) or is_inherited):
        raise UnsupportedError(
            f"{kind.__name__} has a forward of its own, which a quantised layer would not run: "
            f"{_WAY_OUT}, or build one with Linear.from_weight"
        )
    check_own_forward(layer)
    hooks = layer._forward_pre_hooks.values()
    is_recomputed = any(isinstance(hook, _RECOMPUTING_HOOKS) for hook in hooks)
    if hooks and not is_recomputed and vars(layer).keys() & {"weight", "bias"}:
        raise UnsupportedError(
            "the layer's weight or bias is not a parameter, so a hook may compute it anew for "
            f"each call: make it a parameter and remove the hook, or {_WAY_OUT}"
        )


def check_own_forward(layer: nn.Module) -> None:
    if "forward" in vars(layer) and not _only_moves_inputs(layer):
        raise UnsupportedError(
            "the layer's forward has been replaced, as offloading does, and a quantised layer "
            f"would not run the replacement: remove it, or {_WAY_OUT}"
        )


def without_wrapper(module: nn.Module) -> dict[str, Any]:
    """The module's attributes, but for those with which accelerate wraps its forward."""
    return {name: value for name, value in vars(module).items() if name not in _WRAPPER}


def weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    """The weight [N, K] and the bias that the layer's next call would use."""
    with torch.no_grad():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, _RECOMPUTING_HOOKS):
                hook(layer, ())
        return layer.weight.T if is_transposed(layer) else layer.weight, layer.bias


def copy_hooks(old: nn.Module, new: nn.Module) -> None:
    """Gives `new` the forward hooks of `old`, and whatever else of `old`'s they may read."""
    hooks = old._forward_pre_hooks
    spent = {key for key, hook in hooks.items() if isinstance(hook, _RECOMPUTING_HOOKS)}
    for table in HOOK_TABLES:
        kept = {key: value for key, value in getattr(old, table).items() if key not in spent}
        getattr(new, table).update(kept)
    if not (new._forward_pre_hooks or new._forward_hooks):
        return

    def is_wanted(name: str) -> bool:
        is_part_of_weight = spent and name.startswith(("weight_", "bias_"))
        is_replaced = name in ("weight", "parametrizations", *_WRAPPER)
        return not (is_part_of_weight or is_replaced or hasattr(new, name))

    for name, value in (vars(old) | old._parameters | old._modules).items():
        if is_wanted(name):
            setattr(new, name, value)
    for name, buffer in old._buffers.items():
        if is_wanted(name):
            new.register_buffer(name, buffer, name not in old._non_persistent_buffers_set)


def hand_over_handles(old: nn.Module, new: nn.Module) -> None:
    """After `copy_hooks`, lets the handle of a hook on `old` remove it from `new`."""
    for name in HOOK_TABLES:
        table = getattr(old, name)
        if table and table.keys() == getattr(new, name).keys():
            setattr(new, name, table)


def _only_moves_inputs(layer: nn.Module) -> bool:
    """Whether the layer's forward is accelerate's, for a weight that stays on its device."""
    hook: Any = vars(layer).get("_hf_hook")
    return type(hook).__name__ == "AlignDevicesHook" and not hook.offload
