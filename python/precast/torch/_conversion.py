"""Replaces a model's linear layers and experts with quantised ones."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import torch
from torch import nn

from precast._spec.errors import InputError, blaming_layer
from precast.torch._blank import USUAL
from precast.torch._float_experts import (
    has_float_stacks,
    is_llama4,
    projection_names,
    quantize_stacks,
)
from precast.torch._float_layers import (
    check_own_forward,
    check_replaceable,
    hand_over_handles,
    is_plain_linear,
)
from precast.torch._linear import Linear
from precast.torch._llama4 import adapt_block, is_llama4_block
from precast.torch._migration import accept_stored_biases, accept_stored_codes, accept_stored_floats
from precast.torch._model_experts import LoopWarning, ModelExperts
from precast.torch._name_patterns import NamePatterns
from precast.torch._pretrained import (
    compute_buffers_on_loading,
    folder_of,
    kept_in_float32,
    note_original,
    pretrained_models,
)
from precast.torch._switch import can_fuse_switch, fuse_switch

log = logging.getLogger("precast")

USUAL_SKIP = ("lm_head",)
_EXPERTS_CLASS = re.compile(r"Experts?(GLU)?$")


def quantize_model(
    model: nn.Module,
    dtype: str = "int4",
    group_size: int | None = USUAL,
    *,
    skip: Iterable[str] = USUAL_SKIP,
    device: Any = None,
    **options: Any,
) -> nn.Module:
    """Replace each linear layer by `Linear.from_linear` of it, in place, and return the model.

    A transformers model's stacked experts become `Experts`.
    These stay as they are: layers that `skip` names, subclasses of `nn.Linear`, and layers whose
    weight another kind of module shares, such as an embedding. `skip` holds glob patterns, each
    for a layer, or a module above it, by its full name or its last parts.
    With `device`, each new layer is made there, and the rest of the model follows at the end.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}: pass a torch.nn.Module")
    patterns = checked_patterns(skip, model)
    if is_plain_linear(model):
        return Linear.from_linear(model, dtype, group_size, device=device, **options)
    warning = LoopWarning()

    def experts_for(old: nn.Module) -> ModelExperts:
        place = old.down_proj.device if device is None else device
        matrices = quantize_stacks(old, dtype, group_size)
        return ModelExperts(old, matrices, place, old.down_proj.dtype, options, warning)

    mixtures = _mixtures(model, patterns)
    for names in mixtures:
        with blaming_layer(names[0]):
            check_own_forward(model.get_submodule(names[0]))
    if mixtures == [[""]]:
        return experts_for(model)
    # Only names are held, so that each float layer is freed as it is replaced.
    layers = _convertible(model, patterns)
    wide = _kept_wide(model, [name for names in layers for name in names])
    layers = [names for names in layers if wide.isdisjoint(names)]
    if not (layers or mixtures):
        raise InputError(
            f"{type(model).__name__} has no layer to quantise: pass a model with an nn.Linear "
            "that is not skipped, tied to an embedding, of a subclass, or quantised already"
        )
    for names in layers:
        with blaming_layer(names[0]):
            check_replaceable(model.get_submodule(names[0]))
    for pretrained in list(pretrained_models(model).values()):
        compute_buffers_on_loading(pretrained)

    for names in layers:
        old = model.get_submodule(names[0])
        with blaming_layer(names[0]):
            layer = Linear.from_linear(old, dtype, group_size, device=device, **options)
        hand_over_handles(old, layer)
        for name in names:
            replace_module(model, name, layer)
            if type(old) is not nn.Linear:
                accept_stored_floats(model, name, old)
    for names in mixtures:
        old = model.get_submodule(names[0])
        with blaming_layer(names[0]):
            experts = experts_for(old)
        for name in names:
            replace_experts(model, name, experts)
            accept_stored_floats(model, name, old)
    finish_experts(model, patterns, warning)
    for name in wide:
        sizes = {} if group_size is USUAL else {"group_size": group_size}
        accept_stored_codes(model, name, {"dtype": dtype, **sizes, **options})
    accept_stored_biases(model)
    _disable_fused_encoders(model)
    note_original(model, folder_of(model))
    return model if device is None else model.to(device)


def checked_patterns(skip: Iterable[str], model: nn.Module) -> NamePatterns:
    """The patterns of `skip`, each of which must match something unless they are the default."""
    patterns = NamePatterns(skip)
    if isinstance(skip, tuple) and skip == USUAL_SKIP:
        return patterns
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    names += [name for name, _ in model.named_parameters(remove_duplicate=False)]
    used = {pattern for name in names for pattern in patterns.matching(name)}
    for pattern in patterns.patterns:
        if pattern not in used:
            parts = {part for name in names for part in name.split(".")}
            nearest = get_close_matches(pattern, parts, n=1)
            raise InputError(
                f"skip has {pattern!r}, which matches no module of {type(model).__name__}: "
                "remove it, or use a glob pattern for whole parts of a name"
                + (f", such as {nearest[0]!r}" if nearest else "")
            )
    return patterns


def replace_module(model: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, module)


def replace_experts(model: nn.Module, name: str, experts: ModelExperts) -> None:
    replace_module(model, name, experts)
    if is_llama4_block(block := model.get_submodule(name.rpartition(".")[0])):
        adapt_block(block)


def finish_experts(model: nn.Module, skip: NamePatterns, warning: LoopWarning) -> None:
    """Fuses experts that are separate layers, and warns of any experts that no rule knows."""
    for name in [name for name, module in model.named_modules() if can_fuse_switch(module)]:
        with blaming_layer(name):
            replace_module(model, name, fuse_switch(model.get_submodule(name), warning))
    others = {name: m for name, m in model.named_modules() if _has_unknown_experts(name, m)}
    if listed := [name for name, module in others.items() if _lists_quantized_layers(module)]:
        warning.give(
            f"the model's own code calls each expert of {listed[0]}: "
            "put a precast.torch.Experts in the place of that loop"
        )
    unknown = [
        key
        for name, module in others.items()
        for key, stack in module.named_parameters(name, recurse=False)
        if stack.ndim > 1 and not skip.matching(key)
    ]
    if unknown:
        log.warning(
            "Leaving %d weights of experts as floats, such as %s, because their module lacks "
            "transformers' common interface for experts",
            len(unknown),
            unknown[0],
        )


def _has_unknown_experts(name: str, module: nn.Module) -> bool:
    is_named = name.rpartition(".")[2] == "experts" or _EXPERTS_CLASS.search(type(module).__name__)
    return bool(is_named) and not projection_names(module)


def _lists_quantized_layers(module: nn.Module) -> bool:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return is_list and any(isinstance(layer, Linear) for layer in module.modules())


def _mixtures(model: nn.Module, skip: NamePatterns) -> list[list[str]]:
    """The names of each module of stacked experts that is to be converted."""
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if has_float_stacks(module):
            names.setdefault(module, []).append(name)
    owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    is_narrow = getattr(model, "dtype", None) != torch.float32
    wide = NamePatterns(kept_in_float32(model) if is_narrow else ())

    def stays(module: nn.Module, name: str) -> bool:
        if is_llama4(module) and not is_llama4_block(model.get_submodule(name.rpartition(".")[0])):
            return True  # Only its block knows the routing, so that must be there too.
        stacks = {f"{name}.{key}": getattr(module, key) for key in projection_names(module)}
        return any(
            owners[stack] > 1
            or skip.matching(key)
            or (stack.dtype == torch.float32 and wide.matching(key))
            for key, stack in stacks.items()
        )

    return [
        aliases
        for module, aliases in names.items()
        if not any(stays(module, name) for name in aliases)
    ]


def _convertible(model: nn.Module, skip: NamePatterns) -> list[list[str]]:
    """The names of each layer, which has several if the model uses it in several places."""
    names: dict[nn.Module, list[str]] = {}
    held_by_others = set()
    for name, module in model.named_modules(remove_duplicate=False):
        if is_plain_linear(module):
            names.setdefault(module, []).append(name)
        else:
            held_by_others |= set(module.parameters(recurse=False))

    def stays(layer: nn.Module, name: str) -> bool:
        is_shared = layer._parameters.get("weight") in held_by_others
        return is_shared or bool(skip.matching(f"{name}.weight"))

    return [
        aliases
        for layer, aliases in names.items()
        if not any(stays(layer, name) for name in aliases)
    ]


def _kept_wide(model: nn.Module, names: Iterable[str]) -> set[str]:
    """Those of these layers that a 16-bit transformers model keeps in float32."""
    if getattr(model, "dtype", None) == torch.float32:
        return set()
    patterns = NamePatterns(kept_in_float32(model))
    named = filter(patterns.matching, names)
    return {name for name in named if model.get_submodule(name).weight.dtype == torch.float32}


def _disable_fused_encoders(model: nn.Module) -> None:
    """Their fast paths read float weights out of the layers, in place of calling them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder) and any(
            isinstance(inner, Linear) for inner in module.modules()
        ):
            is_layer = isinstance(module, nn.TransformerEncoderLayer)
            setattr(module, "activation_relu_or_gelu" if is_layer else "use_nested_tensor", False)
