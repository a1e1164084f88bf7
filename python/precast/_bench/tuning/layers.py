"""The layers that Precast's loaders prepare for a model, read from its config or GGUF header."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from precast._bench.tuning.gguf_layers import layers_in_gguf
from precast._bench.tuning.wanted import Layer, dense, kind_of
from precast._hub import locate
from precast._packs.installed import known_packs
from precast._packs.pack import WeightKind
from precast._spec import decoders
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import InputError, UnsupportedError, blaming
from precast._spec.quantization import (
    CONFIG,
    KV_CACHE,
    SIDE_FILES,
    Method,
    Settings,
    Weights,
    choose_settings,
    method_of,
    read_json,
)
from precast._spec.weight_types import WEIGHT_TYPES
from precast.checkpoints._files import gguf_file

_ROUNDED_TYPES = ("int4", "int8")  # which a float model's loaders are usually asked for
_USUAL_GROUP = 128
_WIDEST_INTEGER = 8  # The loaders hold 5 to 7 bits in this many.
_BY_HAND = "leave the model out, and give --format and a --shape N K for each of its layers"

Kinds = tuple[WeightKind, ...]  # as in `Layer`


def wanted_layers(
    model: str | None,
    *,
    revision: str | None,
    shapes: Sequence[tuple[int, int]],
    formats: Sequence[str],
    dtype: str | None,
    worlds: Sequence[int],
) -> list[Layer]:
    """`worlds` has each number of GPUs that may share the model. `shapes` are further layers."""
    named: list[Kinds] = [(_kind_named(format),) for format in formats]
    is_whole = set(worlds) == {1}
    if model is None:
        if not shapes or not formats:
            raise InputError("there is nothing to tune: give a model, or --shape and --format")
        if not is_whole:
            raise InputError("--tp cuts a model's layers: give each --shape as one GPU holds it")
        return [Layer(kinds, shape, "bfloat16") for kinds in named for shape in shapes]
    place = _locate(model, revision)
    if (file := gguf_file(place)) is None:
        return _layers_in_config(place, shapes, named, dtype, worlds)
    if not is_whole or formats or shapes:
        raise InputError(
            "a GGUF model runs on one GPU, as it is stored: leave out --tp, --format and --shape"
        )
    return layers_in_gguf(file, dtype or "bfloat16")


def _kind_named(format: str) -> WeightKind:
    holder = next(pack for pack in known_packs() if format in pack.description["formats"])
    return holder.kind(format, 1, 1)


def _locate(model: str, revision: str | None) -> Path:
    if not os.path.lexists(model) and importlib.util.find_spec("huggingface_hub") is None:
        raise InputError(
            f"{model} does not exist: pass a model's folder or file, or for a name on the Hub, "
            "run `pip install huggingface_hub`"
        )
    return locate(model, revision, (), with_weights=False)


def _layers_in_config(
    place: Path,
    further_shapes: Sequence[tuple[int, int]],
    named: list[Kinds],
    dtype: str | None,
    worlds: Sequence[int],
) -> list[Layer]:
    path, files = _read_files(place, with_side_files=not named)
    with blaming(str(path)):
        decoder = _read_decoder(files[CONFIG])
        dtype = dtype or _float_type(Settings(files[CONFIG], CONFIG))
        linear_kinds, expert_kinds = (named, named) if named else _own_kinds(files, dtype)
    shapes, stacks = list(further_shapes), list[decoders.Experts]()
    for world in worlds:
        try:
            shapes += decoder.shapes(world)
            stacks += [decoders.share_of_experts(layer, world) for layer in decoder.experts]
        except decoders.Uneven as obstacle:
            raise InputError(f"--tp {world} {obstacle}: give another number of GPUs") from None
    layers = [Layer(kinds, shape, dtype) for kinds in linear_kinds for shape in shapes]
    layers += [Layer(kinds, stack, dtype) for kinds in expert_kinds for stack in stacks]
    if 1 in worlds and not named:  # Only `precast.llm` multiplies by a head and by routers.
        floats = (dense(dtype),)
        layers += [Layer(floats, (item.experts, item.hidden), dtype) for item in decoder.experts]
        layers.append(Layer(floats, (decoder.vocabulary, decoder.hidden), dtype, is_head=True))
    return layers


def _read_files(place: Path, with_side_files: bool) -> tuple[Path, dict[str, dict[str, Any]]]:
    """The config's path, and the content of that and of its side files, by their usual names."""
    path = place / CONFIG if place.is_dir() else place
    if path.suffix != ".json":
        path = path.with_name(CONFIG)
    if not path.exists():
        raise InputError(f"{path.parent} has no {CONFIG}: pass the folder of a transformers model")
    paths = {CONFIG: path}
    if with_side_files and path.name == CONFIG:  # Another name need not be its neighbours' config.
        beside = {name: path.with_name(name) for name in SIDE_FILES}
        paths |= {name: side for name, side in beside.items() if os.path.lexists(side)}
    return path, {name: read_json(found) for name, found in paths.items()}


def _read_decoder(config: dict[str, Any]) -> decoders.Decoder:
    try:
        return decoders.read_decoder(config)
    except decoders.ConfigError as error:
        raise InputError(str(error)) from None
    except decoders.NeedsModel as reason:
        raise UnsupportedError(f"{reason}: {_BY_HAND}") from None


def _float_type(config: Settings) -> str:
    sections = (config, config.section("text_config"))
    stated = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    return "float16" if next(filter(None, stated), None) == "float16" else "bfloat16"


def _own_kinds(files: dict[str, dict[str, Any]], dtype: str) -> tuple[list[Kinds], list[Kinds]]:
    """Those of the linear layers, and those of the experts."""
    settings = choose_settings(files, applies=(KV_CACHE,))
    if settings is None:
        kinds: list[Kinds] = [(dense(dtype),)]
        kinds += [(kind_of(name, _USUAL_GROUP, dtype),) for name in _ROUNDED_TYPES]
        return kinds, kinds
    method = method_of(settings)
    method.check()
    kinds = [_kinds_of(method, scheme, dtype) for scheme in method.schemes()]
    has_float_layers = settings.method == "mxfp4"  # as in gpt-oss, which quantises only experts
    return [(dense(dtype),)] if has_float_layers else kinds, kinds


def _kinds_of(method: Method, scheme: Settings, dtype: str) -> Kinds:
    """Where the declared activations cannot run, the loaders keep 16-bit ones."""
    weights = method.weights(scheme)
    wide = kind_of(_type_name(weights), weights.group_size, dtype)
    if weights.group_size is not None and weights.block_rows is not None:
        wide = replace(wide, block_rows=weights.block_rows)
    try:
        inputs = method.inputs(scheme)
    except UnsupportedError:
        inputs = None
    if inputs is None or inputs.dtype in HALF_TYPES:
        return (wide,)
    return replace(wide, activation=inputs.dtype, activation_group_size=inputs.group_size), wide


def _type_name(weights: Weights) -> str:
    if weights.kind != "int":
        return weights.kind
    signed = f"int{weights.bits}"
    if signed not in WEIGHT_TYPES:
        signed = f"int{_WIDEST_INTEGER}"
    return signed if weights.is_symmetric else f"u{signed}"
