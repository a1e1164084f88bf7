"""Refuses to save a model that its config and its tensors would not bring back."""

from __future__ import annotations

from typing import Any

from torch import nn

from precast._spec.errors import InputError
from precast.integrations.transformers._scaled import ScaledActivation
from precast.torch import Linear
from precast.torch._float_layers import is_transposed
from precast.torch._model_experts import ModelExperts

Shapes = dict[str, tuple[int, ...]]


def check_restorable(model: Any, outline: Any) -> None:
    """`outline` is the float model that the config describes."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if isinstance(module, Linear | ModelExperts) and _has_users_hooks(module):
            raise InputError(
                f"the layer {name!r} has a forward hook, which no file can hold: remove the hook "
                "before saving, and add it again after loading"
            )
    # Loading makes these itself. It also gives a quantised layer any bias that is stored.
    rebuilt = {
        name for name, m in modules.items() if isinstance(m, ModelExperts | ScaledActivation)
    }
    quantized = {name for name, module in modules.items() if isinstance(module, Linear)}
    found, described = (_shapes(whole, "", rebuilt, quantized) for whole in (model, outline))
    for key in sorted(found.keys() | described.keys()):
        if found.get(key) != described.get(key):
            raise InputError(
                f"{key} {_state_of(key, found)} in the model, but {_state_of(key, described)} by "
                "its config, so the files would not load: update model.config or undo the change, "
                "or store the state dict"
            )


def _has_users_hooks(layer: nn.Module) -> bool:
    """transformers records a router's outputs with hooks, which it adds again after loading."""
    hooks = (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def _shapes(module: nn.Module, name: str, rebuilt: set[str], quantized: set[str]) -> Shapes:
    """The shapes in a module's state dict, where a quantised layer has only its weight's."""
    prefix = f"{name}." if name else ""
    if name in rebuilt:
        return {}
    if isinstance(module, Linear):
        return {f"{prefix}weight": (module.out_features, module.in_features)}
    if name in quantized and hasattr(module, "weight"):
        weight = module.weight.T if is_transposed(module) else module.weight
        return {f"{prefix}weight": tuple(weight.shape)}
    own: dict[str, Any] = {}
    module._save_to_state_dict(own, prefix, keep_vars=False)
    shapes = {key: tuple(tensor.shape) for key, tensor in own.items()}
    for child_name, child in module._modules.items():
        if child is not None:
            shapes |= _shapes(child, prefix + child_name, rebuilt, quantized)
    return shapes


def _state_of(key: str, shapes: Shapes) -> str:
    return f"has shape {list(shapes[key])}" if key in shapes else "is absent"
