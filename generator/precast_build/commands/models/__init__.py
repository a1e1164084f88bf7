"""A catalog for the linear layers and the experts of a Hugging Face model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from precast_build.commands.models.files import find_files
from precast_build.commands.models.formats import formats_of
from precast_build.commands.models.outline import outline_of
from precast_build.commands.models.splitting import Layers, share_on
from precast_build.core.errors import BuildError
from precast_build.core.toml_values import unique
from precast_build.operators.interface import Table
from precast_build.operators.matmul.catalog import (
    DEFAULT_M,
    DEFAULT_SEARCH,
    MatmulTable,
    parse_formats,
)
from precast_build.operators.matmul.problem import FORMATS, Format
from precast_build.operators.moe.catalog import ExpertsTable, Layer
from precast_build.packing.cards import Card, for_cards
from precast_build.packing.catalog import Catalog
from precast_build.packing.operator_table import OPERATORS
from precast_build.spec.decoders import (
    MODEL_TYPES,
    ConfigError,
    Decoder,
    NeedsModel,
    read_decoder,
)
from precast_build.spec.dtypes import HALF_TYPES
from precast_build.spec.errors import PrecastError
from precast_build.spec.quantization import CONFIG
from precast_build.spec.weight_types import BLOCK_ROWS
from precast_build.targets.cuda.architectures import ARCHITECTURES

__all__ = ["DEFAULT_ARCHITECTURES", "MODEL_TYPES", "catalog_for_model"]

DEFAULT_ARCHITECTURES = ("sm_80", "sm_89", "sm_90a", "sm_100", "sm_120")
_STEP_KINDS = ("attention", "rope", "rms_norm", "sample", "llm", "gated_activation")
_HEAD_M = (1, 16, 64)  # The head sees one token of each sequence.


def catalog_for_model(
    model: str,
    formats: Sequence[str],
    tensor_parallel: Sequence[int],
    activations: Sequence[str] = (),
    cards: Sequence[Card] = (),
    with_decoder: bool = False,
) -> Catalog:
    """The catalog for a model's folder, config.json or hub id, on each number of GPUs.

    With no `formats`, the model's own are used, or else the default one. With no `cards`, it is
    for every card. `with_decoder` adds the rest of a decoder's step.
    """
    if activations and not formats:
        raise BuildError("--activation: it needs weights to go with; add --format")
    requested = parse_formats(formats, "--format", activations or HALF_TYPES)
    for world in tensor_parallel:
        if world < 1:
            raise BuildError(f"--tp {world}: the number of GPUs must be at least 1")
    path, files = find_files(model, with_side_files=not requested)
    try:
        groups = [requested] if requested else formats_of(files)
        layers = _layers_of(files[CONFIG])
        shares = [share_on(layers, world) for world in tensor_parallel or (1,)]
        step_tables = _step_tables(layers) if with_decoder else ()
    except (PrecastError, ConfigError) as error:
        raise BuildError(f"{path}: {error}") from None
    shapes = unique(shape for share in shares for shape in share.shapes)
    tables: list[Table] = [MatmulTable(item, shapes, DEFAULT_M, DEFAULT_SEARCH) for item in groups]
    if experts := unique(layer for share in shares for layer in share.experts):
        tables += [_experts_table(group, experts) for group in groups]
    catalog = Catalog(tuple(ARCHITECTURES[name] for name in DEFAULT_ARCHITECTURES), unique(tables))
    catalog = for_cards(catalog, cards)
    with_kernels = filter(catalog.has_kernels_for, catalog.architectures)
    return Catalog(tuple(with_kernels), (*catalog.tables, *step_tables))


def _step_tables(layers: Layers) -> list[Table]:
    if not isinstance(layers, Decoder):
        raise BuildError(
            "--decoder: the attention of this type of model is not known; leave the option out, "
            "and add the tables by hand"
        )
    keys: dict[str, dict[str, object]] = {"attention": {"head_sizes": layers.head_dim}}
    tables = [OPERATORS[kind].read_table(keys.get(kind, {}), "--decoder") for kind in _STEP_KINDS]
    # A head and routers stay 16-bit, whatever the layers' format.
    dense = parse_formats(["dense"], "--decoder", HALF_TYPES)
    return [*tables, MatmulTable(dense, ((layers.vocabulary, layers.hidden),), _HEAD_M, "basic")]


def _experts_table(formats: Sequence[Format], layers: tuple[Layer, ...]) -> ExpertsTable:
    usable = [format for format in formats if format.activation_bits >= 8]
    if not usable:  # Experts take no int4 activations.
        usable = [FORMATS[f"{item.weight_name}_{name}"] for item in formats for name in HALF_TYPES]
    if any(layer.inner % BLOCK_ROWS for layer in layers):  # A cut inside a block needs row scales.
        usable += [replace(format, block_rows=1) for format in usable]
    if all(format.has_wide_activations for format in usable):
        return ExpertsTable(unique(usable), layers)
    return ExpertsTable(unique(usable), layers, dtypes=HALF_TYPES)


def _layers_of(config: Mapping[str, Any]) -> Layers:
    """From the config alone where that is enough, as transformers takes seconds to import."""
    try:
        return read_decoder(config)
    except NeedsModel as reason:
        return outline_of(config, str(reason))
