"""Reads and writes the matmul's [[operator]] table."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import Vocabulary, read_list, read_size, read_table, unique
from precast_build.operators.interface import Table
from precast_build.operators.matmul.problem import ACTIVATIONS, FORMATS, Format
from precast_build.operators.matmul.request import NAME, SEARCHES, Grid, MatmulRequest
from precast_build.operators.matmul.support import is_refused
from precast_build.spec.catalog_text import as_toml
from precast_build.spec.dtypes import HALF_TYPES
from precast_build.targets.cuda.architectures import Architecture

DEFAULT_M = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
ALL_FORMATS = "all"  # every weight format that the operator's activations can multiply
DEFAULT_SEARCH = "full"

_OPERATOR_KEYS = Vocabulary("key", ("kind", "formats", "activations", "shapes", "m", "search"))
_SEARCHES = Vocabulary("search", SEARCHES)
_WEIGHT_FORMATS = Vocabulary(
    "format",
    (format.weight_name for format in FORMATS.values()),
    {
        "w4a16": "int4_g128",
        "w4a16_zp": "uint4_g128",
        "mxfp4": "mxfp4_g32",
        "nvfp4": "nvfp4_g16",
        "dense": "dense_channel",
    },
)
_ACTIVATIONS = Vocabulary(
    "activation",
    ACTIVATIONS,
    {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp8": "fp8_e4m3"},
)


@dataclass(frozen=True)
class MatmulTable(Table):
    formats: tuple[Format, ...]  # every weight format with every activation
    shapes: tuple[tuple[int, int], ...]  # (N, K)
    m: tuple[int, ...]
    search: str

    @property
    def operator(self) -> str:
        return NAME

    @property
    def case_count(self) -> int:
        return len(self.formats) * len(self.shapes) * len(self.m)

    def requests(self) -> list[MatmulRequest]:
        grid = Grid(self.shapes, self.m, self.search)
        return [MatmulRequest(format.kernel_format, (format,), (grid,)) for format in self.formats]

    def written(self) -> dict[str, Any]:
        return {
            "kind": NAME,
            **written_formats(self.formats),
            "shapes": self.shapes,
            "m": self.m,
            "search": self.search,
        }

    def narrowed(self, architectures: Sequence[Architecture]) -> MatmulTable | None:
        formats = tuple(
            format
            for format in self.formats
            if not all(is_refused(format, architecture) for architecture in architectures)
        )
        return replace(self, formats=formats) if formats else None


def parse_formats(
    names: Sequence[str], option: str, activations: Sequence[str]
) -> tuple[Format, ...]:
    """The formats that a command-line option names, with each activation."""
    return _product(
        unique(_WEIGHT_FORMATS.read(name, option) for name in names),
        unique(_ACTIVATIONS.read(name, "--activation") for name in activations),
        option,
    )


def _weight_names(formats: Sequence[Format], activations: Sequence[str]) -> str | Sequence[str]:
    if set(formats) == set(_all_formats(activations)):
        return ALL_FORMATS
    names = unique(format.weight_name for format in formats)
    if len(set(formats)) != len(names) * len(activations):
        raise ValueError("an operator must pair every weight format with every activation")
    return names


def _all_formats(activations: Sequence[str]) -> tuple[Format, ...]:
    return tuple(format for format in FORMATS.values() if format.activation_name in activations)


def read_matmul(value: dict[str, object], key: str) -> MatmulTable:
    table = read_table(
        value,
        f"{key}.",
        _OPERATOR_KEYS,
        required={
            "kind": '`kind = "matmul"`',
            "formats": '`formats = ["int4_g128"]`',
            "shapes": "`shapes = [[N, K]]`",
        },
    )
    return MatmulTable(
        formats=read_formats(table, key),
        shapes=_read_shapes(table["shapes"], f"{key}.shapes"),
        m=tuple(sorted(read_list(table.get("m", list(DEFAULT_M)), f"{key}.m", read_size))),
        search=read_search(table, key),
    )


def read_formats(table: Mapping[str, object], key: str) -> tuple[Format, ...]:
    """Each of a table's `formats` with each of its `activations`."""
    written = table.get("activations", list(HALF_TYPES))
    activations = read_list(written, f"{key}.activations", _ACTIVATIONS.read)
    if read_list(table["formats"], f"{key}.formats", _is_all) == (True,):
        return _all_formats(activations)
    weight_names = read_list(table["formats"], f"{key}.formats", _WEIGHT_FORMATS.read)
    return _product(weight_names, activations, key)


def read_search(table: Mapping[str, object], key: str) -> str:
    return _SEARCHES.read(table.get("search", DEFAULT_SEARCH), f"{key}.search")


def written_formats(formats: Sequence[Format]) -> dict[str, Any]:
    """The inverse of `read_formats`."""
    activations = unique(format.activation_name for format in formats)
    return {"formats": _weight_names(formats, activations), "activations": activations}


def _is_all(value: object, key: str) -> bool:
    return isinstance(value, str) and value.strip().lower() == ALL_FORMATS


def _read_shapes(value: object, key: str) -> tuple[tuple[int, int], ...]:
    if isinstance(value, list) and value and all(isinstance(item, int) for item in value):
        return (_read_shape(value, key),)
    return read_list(value, key, _read_shape)


def _read_shape(value: object, key: str) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2:
        raise BuildError(f"{key}: expected [N, K], such as [4096, 4096], not {as_toml(value)}")
    return read_size(value[0], f"{key}[0]"), read_size(value[1], f"{key}[1]")


def _product(
    weight_names: Sequence[str], activations: Sequence[str], key: str
) -> tuple[Format, ...]:
    for weight_name, activation in itertools.product(weight_names, activations):
        if f"{weight_name}_{activation}" not in FORMATS:
            able = [f.activation_name for f in FORMATS.values() if f.weight_name == weight_name]
            raise BuildError(
                f"{key}: there are no kernels for {weight_name} with {activation} activations; "
                f"use it with {', '.join(able)}"
            )
    return tuple(FORMATS["_".join(pair)] for pair in itertools.product(weight_names, activations))
