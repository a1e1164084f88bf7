"""`from_pretrained`: transformers loads what stays float, and the rest follows layer by layer."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import torch

from precast._arrays.safetensors import as_path
from precast._hub import locate
from precast._spec.errors import InputError
from precast.integrations.transformers._accounting import check_loaded, check_unused
from precast.integrations.transformers._classes import (
    build_outline,
    is_for_another_task,
    read_config,
    read_generation_config,
)
from precast.integrations.transformers._filling import Filler, float_state
from precast.integrations.transformers._plan import Plan, make_plan
from precast.integrations.transformers._quantizer import PrecastConfig
from precast.integrations.transformers._sources import Source
from precast.torch._blank import USUAL
from precast.torch._conversion import USUAL_SKIP, checked_patterns
from precast.torch._float_experts import is_llama4
from precast.torch._linear import Options
from precast.torch._migration import accept_stored_biases, accept_stored_floats
from precast.torch._model_experts import ModelExperts
from precast.torch._name_patterns import NamePatterns
from precast.torch._preparing import resolve_device
from precast.torch._pretrained import note_original


def from_pretrained(
    path: str | os.PathLike[str],
    weight_dtype: str | None = None,
    group_size: int | None = USUAL,
    *,
    device: Any = None,
    dtype: torch.dtype | None = None,
    skip: Iterable[str] = USUAL_SKIP,
    auto_class: Any = None,
    ignore_tensors: Iterable[str] = (),
    attn_implementation: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """A transformers model with Precast's `Linear` and `Experts`. No whole float model is held.

    Every stored tensor is used or known to be harmless, and every parameter comes from the
    checkpoint, except the head of a task that it was not made for. Anything else is refused.

    Args:
        path: A model's folder, a safetensors file in it, or a name on the Hugging Face Hub.
        weight_dtype: For a float checkpoint, the type to quantise to. By default "int4".
        group_size: Likewise, as for `precast.quantize`.
        device: By default the current GPU, or the CPU if torch has none.
        dtype: The model's float type. By default its config's, or else bfloat16.
        skip: For a float checkpoint, the layers to leave, as for `precast.torch.quantize_model`.
        auto_class: Which of transformers' auto classes picks the model. By default, the model
            has the class that its config's `architectures` names.
        ignore_tensors: Patterns like those of `skip`, for stored tensors that may go unused.
        options: Those of `precast.prepare`. Without `activation`, a checkpoint's own applies.
    """
    Options.of(options)
    device = resolve_device(_usual_device() if device is None else device)
    place = locate(path, revision, ["*.json", "*.py"] if trust_remote_code else [])
    folder = place if place.is_dir() else place.parent
    source = Source(folder, place, weight_dtype, group_size)

    config = read_config(folder, trust_remote_code)
    settings = {"dtype": config.dtype or torch.bfloat16 if dtype in (None, "auto") else dtype}
    if attn_implementation is not None:
        settings["attn_implementation"] = attn_implementation
    outline = build_outline(config, auto_class, trust_remote_code, **settings)
    generation_config = read_generation_config(folder) if outline.can_generate() else None
    patterns = checked_patterns(skip, outline).patterns
    plan = make_plan(outline, source, patterns)
    _check_choice(plan, source, patterns)
    ignored = NamePatterns(ignore_tensors, "ignore_tensors")
    check_unused(plan.unused, outline, config, source, ignored)

    model, report = _load_floats(outline, plan, source, settings)
    has_other_task = auto_class is not None and is_for_another_task(model, config)
    check_loaded(report, model, has_other_task)
    Filler(model, source, device, options).fill(plan, NamePatterns(patterns))
    for name in plan.experts:
        if is_llama4(experts := outline.get_submodule(name)):
            accept_stored_floats(model, name, experts)
    accept_stored_biases(model)
    mixtures = [module for module in model.modules() if isinstance(module, ModelExperts)]
    model.hf_quantizer.reads_routing_on_host = not all(module.is_fused for module in mixtures)
    model.name_or_path = model.config.name_or_path = os.fsdecode(path)
    if generation_config is not None:
        model.generation_config = generation_config

    has_other_types = (
        settings["dtype"] != config.dtype
        or options.get("activation") is not None
        or source.has_lost_activations
        or source.has_rounded_floats
    )
    holds_everything = source.is_quantized and not (plan.unused or has_other_types)
    is_downloaded = place != as_path(path)
    note_original(model, None if holds_everything and not is_downloaded else folder)
    return model.to(device).eval()


def _usual_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _check_choice(plan: Plan, source: Source, skip: tuple[str, ...]) -> None:
    """Raises if `skip` leaves nothing to quantise, or asks for floats that the files lack."""
    if source.is_quantized and skip not in (USUAL_SKIP, ()):
        raise InputError("the checkpoint is quantised already: leave skip out")
    if not (source.is_quantized or plan.layers() or plan.rearranged or plan.unused):
        raise InputError(
            "the model has no layer to quantise: pass one with a linear layer that is not "
            "skipped or tied to an embedding"
        )


def _load_floats(
    outline: Any, plan: Plan, source: Source, settings: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The model without the layers that the plan takes, and transformers' report on it."""
    try:
        model, report = type(outline).from_pretrained(
            None,
            config=outline.config,
            state_dict=float_state(plan, source, outline),
            quantization_config=PrecastConfig(plan.taken, source.is_verbatim),
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
            **settings,
        )
    except RuntimeError as error:
        if "conversion" not in str(error).lower():
            raise
        raise InputError(
            "transformers cannot join the stored tensors into the model's, as its report above "
            "shows: check that the download is whole, and that the config fits the files"
        ) from error
    return model, report
