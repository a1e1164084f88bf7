"""`save_pretrained` for a model with quantised layers."""

from __future__ import annotations

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from precast._arrays.host import to_numpy
from precast._arrays.safetensors import as_path
from precast._spec.errors import InputError
from precast._spec.quantization.own_form import FILE_STEM
from precast.integrations.transformers._classes import build_outline, without_quantization
from precast.integrations.transformers._compressed_layer import NoEquivalentError
from precast.integrations.transformers._compressed_model import to_compressed_tensors
from precast.integrations.transformers._folder import USUAL_STEM, write_model
from precast.integrations.transformers._own_form import to_own_form
from precast.integrations.transformers._restorable import check_restorable
from precast.integrations.transformers._stored import take_apart
from precast.torch._pretrained import originals_of

log = logging.getLogger("precast")

# transformers' own arguments, with the values that ask for nothing else than what happens here.
_USUAL_ARGUMENTS = {
    "state_dict": None,
    "push_to_hub": False,
    "variant": None,
    "token": None,
    "safe_serialization": True,
    "save_peft_format": True,
    "save_original_format": True,
}


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    max_shard_size: int | str = "50GB",
    **arguments: Any,
) -> None:
    """Writes compressed-tensors, or our own form for a model which that format cannot hold."""
    for name, value in arguments.items():
        if name not in _USUAL_ARGUMENTS or value is not _USUAL_ARGUMENTS[name]:
            raise InputError(f"a quantised model's save_pretrained has no {name}: leave it out")
    folder = as_path(save_directory)
    if not is_main_process:
        return
    config = without_quantization(model.config)
    config.architectures = [type(model).__name__]
    outline = build_outline(config, type(model), dtype=model.dtype)
    check_restorable(model, outline)
    layers, others = take_apart(model, outline)
    try:
        settings, tensors = to_compressed_tensors(layers, others, outline)
        stem = USUAL_STEM
    except NoEquivalentError as lack:
        log.warning(
            "Saving in Precast's own form, which only Precast reads, because "
            "compressed-tensors and its readers do not support %s",
            lack,
        )
        settings, tensors = to_own_form(layers)
        tensors |= {key: to_numpy(tensor, key) for key, tensor in others.items()}
        stem = FILE_STEM
    outline.config.quantization_config = settings
    small_files = _small_files(model, outline.config)
    write_model(
        folder,
        small_files,
        tensors,
        stem=stem,
        max_shard_size=max_shard_size,
        originals=originals_of(model),
    )


def _small_files(model: Any, config: Any) -> dict[str, bytes]:
    """The configs, and any code that the model brought, as transformers writes them."""
    with tempfile.TemporaryDirectory() as scratch:
        if model.is_remote_code():
            custom_object_save(model, scratch, config=config)
        config.save_pretrained(scratch)
        if model.can_generate():
            try:
                model.generation_config.save_pretrained(scratch)
            except ValueError as error:
                raise InputError(f"correct model.generation_config: {error}") from error
        return {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
