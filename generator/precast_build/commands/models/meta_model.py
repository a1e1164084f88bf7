"""Builds a model with transformers on the meta device, and describes its layers.

As a program, it reads a config from its input and prints the description, both as JSON.
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from precast_build.core.errors import BuildError

# These keys would make transformers run the model's own code, load kernels or quantise.
_IGNORED_KEYS = (
    "auto_map",
    "quantization_config",
    "compression_config",
    "attn_implementation",
    "experts_implementation",
)
_MOST_LAYERS = 2048
_LAYER_COUNTS = ("layers", "layer")
_ROUTERS = ("gate", "router")
_LAST_IN_EXPERT = ("down_proj", "output_linear", "w2")
# The stacks that make a layer of experts, with the down projection last.
_EXPERT_STACKS = (
    ("gate_up_proj", "down_proj"),
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "v1", "w2"),
    ("up_proj", "down_proj"),
)
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts")


def describe(config: Mapping[str, Any]) -> dict[str, Any]:
    """The number of attention heads, and each distinct module of linear layers or of experts."""
    model = _language_model(config)
    head = model.get_output_embeddings()
    heads = _size(model.config, "num_attention_heads")
    hidden = _size(model.config, "hidden_size")
    blocks, experts, top_k = [], [], _top_k(model)
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in _ROUTERS:
            continue
        stacks = _stacks_in(module, name, hidden)
        layers = _linear_layers_in(module, head)
        if layer := _layer_of_experts(module, stacks, top_k):
            if layer not in experts:
                experts.append(layer)
        else:  # Any experts then run one at a time, as matmuls.
            layers = {stack: shape[1:] for stack, shape in stacks.items()} | layers
        usual_head_dim = hidden // heads if hidden and heads else None
        block = {"layers": layers, "head_dim": _size(module, "head_dim") or usual_head_dim}
        if layers and block not in blocks:
            blocks.append(block)
    if not blocks:
        raise BuildError(f"{type(model).__name__} has no linear layers")
    return {"heads": heads, "blocks": blocks, "experts": experts}


def _language_model(values: Mapping[str, Any]) -> Any:
    """The model without its vision or audio towers, built only from transformers' own classes."""
    import torch
    import transformers

    model_type = str(values.get("model_type")).strip().lower()
    if model_type not in transformers.CONFIG_MAPPING:
        raise BuildError(
            f"model_type: the layers of {json.dumps(values.get('model_type'))} are not known to "
            f"transformers {transformers.__version__}, and a model's own code is never run"
        )
    with tempfile.TemporaryDirectory() as folder:
        # Only in a file does transformers decode its own spelling of infinity.
        path = Path(folder) / "config.json"
        path.write_text(json.dumps(_cleaned({**values, "model_type": model_type})))
        config = transformers.CONFIG_MAPPING[model_type].from_json_file(path)
    text = config if config.is_encoder_decoder else config.get_text_config(decoder=True)
    kinds = (
        (transformers.AutoModel, transformers.MODEL_MAPPING),
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        (
            transformers.AutoModelForImageTextToText,
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        ),
    )
    for part in (text, config):
        for auto_class, classes in kinds:
            if type(part) in classes:
                with torch.device("meta"):
                    model = auto_class.from_config(
                        part, attn_implementation="eager", trust_remote_code=False
                    )
                return model if part is text else model.get_decoder()
    raise BuildError(f"model_type: transformers has no whole model for {json.dumps(model_type)}")


def _cleaned(config: Mapping[str, Any]) -> dict[str, Any]:
    cleaned = {}
    for key, value in config.items():
        if key.endswith(_LAYER_COUNTS) and isinstance(value, int) and value > _MOST_LAYERS:
            raise BuildError(f"{key}: {value} exceeds the limit of {_MOST_LAYERS}")
        if not any(ignored in key for ignored in _IGNORED_KEYS):
            cleaned[key] = _cleaned(value) if isinstance(value, dict) else value
    return cleaned


def _linear_layers_in(module: Any, head: Any) -> dict[str, list[int]]:
    import torch
    from transformers.pytorch_utils import Conv1D

    children = dict(module.named_children())
    has_experts = any("expert" in name for name in children)
    layers = {}
    for name, child in children.items():
        if child is head or (has_experts and name in _ROUTERS):
            continue
        if isinstance(child, torch.nn.Linear) and child.weight.numel():
            layers[name] = list(child.weight.shape[-2:])
        elif isinstance(child, Conv1D):
            layers[name] = list(reversed(child.weight.shape))
    return layers


def _stacks_in(module: Any, module_name: str, hidden: int | None) -> dict[str, list[int]]:
    """The [E, N, K] of each parameter of experts, which some models keep as [E, K, N]."""
    if "expert" not in f"{module_name} {type(module).__name__}".lower():
        return {}
    layers = {}
    for name, stack in module.named_parameters(recurse=False):
        if stack.ndim == 2 and (experts := _size(module, "moe_num_experts")):
            stack = stack.unflatten(0, (experts, -1))  # DBRX joins its experts' rows
        if stack.ndim != 3 or not stack.numel():
            continue
        name = module_name.rpartition(".")[2] if name == "weight" else name
        count, rows, columns = stack.shape
        outer_size = rows if name in _LAST_IN_EXPERT else columns  # the hidden size, if [N, K]
        looks_transposed = outer_size != hidden and hidden in (rows, columns)
        is_transposed = getattr(module, "is_transposed", looks_transposed)
        layers[name] = [count, columns, rows] if is_transposed else [count, rows, columns]
    return layers


def _layer_of_experts(
    module: Any, stacks: Mapping[str, list[int]], top_k: int | None
) -> dict[str, Any] | None:
    """Its sizes as a catalog has them, if `moe` can compute the module."""
    if type(module).__name__ == "SwitchTransformersExperts":  # whose layers are stacked on loading
        count, (inner, hidden), top_k = len(module), module.expert_0.wi.weight.shape, 1
        stacks = {"up_proj": [count, inner, hidden], "down_proj": [count, hidden, inner]}
    if getattr(module, "has_post_expert_norm", False):  # Each slot then runs as a token of its own.
        top_k = 1
    names = next((names for names in _EXPERT_STACKS if set(names) == set(stacks)), None)
    if names is None or top_k is None:
        return None
    count, hidden, inner = stacks[names[-1]]
    is_gated = sum(stacks[name][1] for name in names[:-1]) == 2 * inner
    return {"hidden": hidden, "inner": inner, "experts": count, "top_k": top_k, "gated": is_gated}


def _top_k(model: Any) -> int | None:
    """The experts for each token. Where a config has its own name for that, a router has it too."""
    stated = [_size(model.config, key) for key in _TOP_K_KEYS]
    for module in model.modules():
        children = dict(module.named_children())
        if any("expert" in name for name in children):
            stated += [_size(owner, "top_k") for owner in (module, *children.values())]
    return next(filter(None, stated), None)


def _size(owner: Any, name: str) -> int | None:
    try:
        value = getattr(owner, name, None)
    except RuntimeError:  # a config raises this for a size that differs between its layers
        return None
    return value if type(value) is int and value > 0 else None


def main() -> None:
    try:
        description = describe(json.load(sys.stdin))
    except BuildError as error:
        sys.exit(str(error))
    except Exception as error:  # a model class may raise anything for sizes that do not fit
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        sys.exit(f"transformers cannot build this model ({cause})")
    print(json.dumps(description))


if __name__ == "__main__":
    main()
