"""A quantised model as compressed-tensors, under the names that its float checkpoints have."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from precast._arrays.host import to_numpy
from precast.integrations.transformers._compressed_layer import (
    Arrays,
    NoEquivalentError,
    Scheme,
    compress,
    with_one_global_scale,
)
from precast.integrations.transformers._names import Names, Place
from precast.integrations.transformers._stored import StoredLayer
from precast.torch._float_experts import is_llama4, projection_names

# The release whose layout is written. Readers tell the two layouts of 3-bit codes apart by it.
_VERSION = "0.21.0"
# vLLM runs each of these sets of neighbours as one layer.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def to_compressed_tensors(
    layers: Mapping[str, StoredLayer], others: Mapping[str, Tensor], outline: Any
) -> tuple[dict[str, Any], Arrays]:
    """The settings and all tensors of a model. Raises `NoEquivalentError` if it has none."""
    names = Names(outline)
    own_names, stored_names = Names(outline, is_verbatim=True), _stored_names(names)
    floats, float_mixtures = _stored_floats(others, names, stored_names)
    layers = _with_joined_scales(dict(layers))

    tensors: Arrays = {}
    targets: dict[str, list[str]] = {}  # by scheme, as JSON
    expert_schemes = set()
    for name, layer in layers.items():
        place = own_names.layer(name)
        if place is None:
            raise NoEquivalentError(f"the layer {name}, which the model's class does not have")
        scheme, arrays = compress(layer)
        text = json.dumps(scheme, sort_keys=True)
        if is_llama4(outline.get_submodule(place.module)):
            stored = name  # for this format, transformers gives each expert linear layers
        elif place.expert is None:
            stored = _linear_name(place, layer, names, stored_names)
        else:
            stored = _expert_name(place, scheme, stored_names)
            expert_schemes.add(text)
        tensors |= {f"{stored}.{suffix}": array for suffix, array in arrays.items()}
        targets.setdefault(text, []).extend(dict.fromkeys([name, stored]))
    if len(expert_schemes) > 1:
        raise NoEquivalentError("experts of several types, which transformers reads as one")

    tensors |= {key: to_numpy(tensor, key) for key, tensor in floats.items()}
    usual = next(iter(expert_schemes), None) or max(targets, key=lambda text: len(targets[text]))
    ignored = _float_layers(outline, layers, floats)
    ignored += [rf"re:{re.escape(name)}(\..*)?$" for name in float_mixtures]
    settings = _settings(targets, usual, ignored, _head_names(outline))
    is_uniform = len(targets) == 1 and all(layer.activation is None for layer in layers.values())
    if is_uniform and "weight" not in arrays and _initializer_needs_weights(outline, layers):
        settings["dequantize"] = True  # while loading, and not in the first forward pass
    return settings, tensors


def _stored_names(names: Names) -> dict[tuple[str, int | None, int], str]:
    """The layers that a float checkpoint stores as they are, by target, expert and position."""
    stored = {}
    for key in revert_weight_conversion(names.model, dict(names.state)):
        place = names.layer(key.removesuffix(".weight")) if key.endswith(".weight") else None
        if place is not None and not place.steps:
            stored[place.target, place.expert, place.position] = key.removesuffix(".weight")
    return stored


def _linear_name(place: Place, layer: StoredLayer, names: Names, stored_names: Any) -> str:
    module, ties = names.model.get_submodule(place.module), names.model.all_tied_weights_keys
    if not isinstance(module, nn.Linear):
        raise NoEquivalentError(f"{type(module).__name__} layers")
    if {place.target, f"{place.module}.bias"} & {*ties, *ties.values()}:
        raise NoEquivalentError(f"a quantised layer that is tied to another, as {place.module} is")
    if (module.bias is None) != (layer.bias is None):
        raise NoEquivalentError(f"a bias for {place.module}, which the config does not give it")
    # A rule that renames the weight need not rename the tensors that take its place.
    scale = f"{place.module}.weight_scale"
    stored: str | None = stored_names.get((place.target, None, 0))
    if stored is None or not names.tensor(f"{stored}.weight_scale", among={scale: True}):
        raise NoEquivalentError(f"layers that transformers rearranges, such as {place.module}")
    return stored


def _expert_name(place: Place, scheme: Scheme, stored_names: Any) -> str:
    """transformers dequantises experts as it stacks them, from their codes and scales alone."""
    weights = scheme["weights"]
    is_packed = scheme["format"] == "pack-quantized" and weights["symmetric"]
    if not is_packed and (weights["type"], weights["strategy"]) != ("float", "channel"):
        raise NoEquivalentError("experts of this type, which transformers would read wrongly")
    position = 0 if place.parameter == "up_proj" else place.position  # experts without a gate
    stored: str | None = stored_names.get((place.target, place.expert, position))
    if stored is None:
        raise NoEquivalentError("experts that transformers reads only as whole stacks")
    return stored


def _with_joined_scales(layers: dict[str, StoredLayer]) -> dict[str, StoredLayer]:
    """vLLM gives the NVFP4 layers that it joins one global scale, and does not make up for it."""
    fp4 = {name for name, layer in layers.items() if layer.parts.dtype == "nvfp4"}
    for parent in {name.rpartition(".")[0] for name in fp4}:
        for roles in _JOINED:
            if members := [f"{parent}.{role}" for role in roles if f"{parent}.{role}" in fp4]:
                shared = with_one_global_scale([layers[name].parts for name in members])
                for name, parts in zip(members, shared, strict=True):
                    layers[name] = replace(layers[name], parts=parts)
    return layers


def _stored_floats(
    others: Mapping[str, Tensor], names: Names, stored_names: Any
) -> tuple[dict[str, Tensor], list[str]]:
    """The float tensors by their stored names, and the names of mixtures that are all floats."""
    usual: dict[str, Tensor] = {}
    special: dict[str, Tensor] = {}
    mixtures = set()
    for key, tensor in others.items():
        if key not in names.state:
            raise NoEquivalentError(f"{key}, which the model's class does not have")
        place = Place(key, key)
        module = names.model.get_submodule(place.module)
        if place.parameter not in projection_names(module):
            usual[key] = tensor
            continue
        mixtures.add(place.module)
        if is_llama4(module):
            special |= _llama4_layers(place, tensor)
        elif first_expert := stored_names.get((key, 0, 0)):
            # transformers would take float experts that are stored apart for quantised ones.
            mixture = first_expert.rsplit(".", 2)[0]
            mixtures.add(mixture)
            special[f"{mixture}.{place.parameter}"] = tensor
        else:
            usual[key] = tensor
    return revert_weight_conversion(names.model, usual) | special, sorted(mixtures)


def _llama4_layers(place: Place, stack: Tensor) -> dict[str, Tensor]:
    roles = ("gate_proj", "up_proj") if place.parameter == "gate_up_proj" else (place.parameter,)
    return {
        f"{place.module}.{expert}.{role}.weight": weight
        for expert, matrix in enumerate(stack.mT)
        for role, weight in zip(roles, matrix.chunk(len(roles)), strict=True)
    }


def _initializer_needs_weights(outline: Any, layers: Mapping[str, StoredLayer]) -> bool:
    """Whether transformers' loader would fail on this class, whose packed layers have no weight."""
    packed = {module: module.weight for name, module in outline.named_modules() if name in layers}
    for module in outline.modules():
        vars(module).pop("_is_hf_initialized", None)
    for module in packed:
        del module.weight
    try:
        with torch.device("meta"):
            outline.initialize_weights()
    except AttributeError:
        return True
    finally:
        for module, weight in packed.items():
            module.weight = weight
    return False


def _float_layers(
    outline: Any, quantized: Mapping[str, StoredLayer], floats: Mapping[str, Tensor]
) -> list[str]:
    """transformers knows layers by their modules' names, and vLLM by the stored ones.

    vLLM also takes routers and experts for linear layers.
    """
    modules = dict(outline.named_modules(remove_duplicate=False))
    ignored = {n for n, m in modules.items() if isinstance(m, nn.Linear) and n not in quantized}
    for key, tensor in floats.items():
        name = key.removesuffix(".weight")
        if name != key and tensor.ndim == 2 and not isinstance(modules.get(name), nn.Embedding):
            ignored.add(name)
    return sorted(ignored)


def _head_names(outline: Any) -> set[str]:
    head = outline.get_output_embeddings()
    return {name for name, module in outline.named_modules() if module is head}


def _settings(
    targets: dict[str, list[str]], usual: str, ignored: list[str], heads: set[str]
) -> dict[str, Any]:
    """The usual scheme targets the class of linear layers, and any other its layers by name."""
    # To vLLM, a head is of another class.
    usual_targets = ["Linear", *sorted(heads.intersection(targets[usual]))]
    ordered = {usual: usual_targets} | {text: n for text, n in targets.items() if text != usual}
    groups = [json.loads(text) | {"targets": names} for text, names in ordered.items()]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "version": _VERSION,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignored,
    }
