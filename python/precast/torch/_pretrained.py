"""What a transformers model needs around its quantised layers, without importing transformers."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from precast.torch._pretrained_methods import pretrained_class


def pretrained_models(model: nn.Module) -> dict[str, Any]:
    """The transformers models among a model's modules by name, the outer ones first."""
    base = pretrained_class()
    if base is None:  # whoever holds such a model has imported it
        return {}
    return {name: inner for name, inner in model.named_modules() if isinstance(inner, base)}


def kept_in_float32(model: Any) -> tuple[str, ...]:
    """The modules that the model says would overflow, or lose too much, in its float type."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if getattr(model, "dtype", None) == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    return tuple(patterns)


def note_original(model: nn.Module, original: Path | None) -> None:
    """`original` is the folder that the model came from, if saving over it would lose something."""
    for pretrained in pretrained_models(model).values():
        pretrained._precast_original = original


def originals_of(model: nn.Module) -> list[Path]:
    """The folders whose models this one, or a part of it, was made from and cannot restore."""
    folders = [
        getattr(pretrained, "_precast_original", folder_of(pretrained))
        for pretrained in pretrained_models(model).values()
    ]
    return [folder for folder in folders if folder is not None and folder.is_dir()]


def folder_of(model: nn.Module) -> Path | None:
    """The folder that transformers loaded a model from, if it was given one."""
    names = [pretrained.name_or_path for pretrained in pretrained_models(model).values()]
    return next((Path(name).absolute() for name in names if name and Path(name).is_dir()), None)


def compute_buffers_on_loading(model: Any) -> None:
    """Has `load_state_dict` fill the buffers of a meta model that no state dict holds.

    Rotary frequencies are such buffers. transformers computes them in `initialize_weights`, which
    is harmless only now, while the parameters have no values.
    """
    if not all(parameter.is_meta for parameter in model.parameters()):
        return
    stored = model.state_dict().keys()
    blanks = {n: b for n, b in model.named_buffers() if b.is_meta and n not in stored}
    if not blanks:
        return
    for name, blank in blanks.items():
        _set_buffer(model, name, torch.zeros_like(blank, device="cpu"))
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    with torch.device("cpu"):
        model.initialize_weights()
    values = {name: model.get_buffer(name) for name in blanks}
    for name, blank in blanks.items():
        _set_buffer(model, name, blank)
    model.register_load_state_dict_post_hook(_BufferFiller(values))


@dataclass
class _BufferFiller:
    """A hook that fills buffers once, when their model has left the meta device."""

    values: dict[str, Tensor]

    def __call__(self, model: nn.Module, incompatible_keys: Any) -> None:
        device = next(model.parameters()).device
        while self.values and device.type != "meta":
            name, value = self.values.popitem()
            _set_buffer(model, name, value.to(device, model.get_buffer(name).dtype))


def _set_buffer(model: nn.Module, name: str, value: Tensor) -> None:
    owner, _, buffer = name.rpartition(".")
    setattr(model.get_submodule(owner), buffer, value)
