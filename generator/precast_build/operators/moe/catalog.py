"""Reads and writes the experts' [[operator]] table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import Vocabulary, read_flag, read_list, read_size, read_table
from precast_build.operators.case import Case
from precast_build.operators.interface import Table
from precast_build.operators.matmul.catalog import read_formats, read_search, written_formats
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.support import is_refused
from precast_build.operators.moe.request import ExpertsRequest
from precast_build.spec.catalog_text import as_toml
from precast_build.spec.dtypes import HALF_TYPES
from precast_build.spec.experts import KIND, MOST_EXPERTS
from precast_build.targets.cuda.architectures import Architecture

DEFAULT_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)
DEFAULT_DTYPES = ("bfloat16",)

_KEYS = Vocabulary(
    "key", ("kind", "formats", "activations", "dtypes", "layers", "tokens", "search")
)
_DTYPES = Vocabulary("dtype", HALF_TYPES, {"fp16": "float16", "bf16": "bfloat16"})
_EXAMPLE = "{ hidden = 2048, inner = 768, experts = 128, top_k = 8 }"


class Layer(NamedTuple):
    """The part of a layer that one GPU holds."""

    hidden: int
    inner: int
    experts: int
    top_k: int
    gated: bool = True

    @classmethod
    def of(cls, case: Mapping[str, Any]) -> Layer:
        """The inverse of `case`. Raises BuildError for sizes that no catalog could list."""
        sizes = {name: case.get(name) for name in cls._fields}
        return read_layer(sizes | {"gated": sizes["gated"] != 0}, "case")

    @property
    def text(self) -> str:
        return " ".join(f"{key}={as_toml(value)}" for key, value in self.written().items())

    def case(self, tokens: int) -> Case:
        return Case.of(self._asdict() | {"gated": int(self.gated), "tokens": tokens})

    def written(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not True}


@dataclass(frozen=True)
class ExpertsTable(Table):
    formats: tuple[Format, ...]  # every weight format with every activation
    layers: tuple[Layer, ...]
    tokens: tuple[int, ...] = DEFAULT_TOKENS
    search: str = "full"
    dtypes: tuple[str, ...] = DEFAULT_DTYPES  # of x and y, where the activation has 8 bits

    @property
    def operator(self) -> str:
        return KIND

    @property
    def case_count(self) -> int:
        return len(self.formats) * len(self.layers) * len(self.tokens)

    def requests(self) -> list[ExpertsRequest]:
        cases = [layer.case(tokens) for layer in self.layers for tokens in self.tokens]
        searched = tuple((case, self.search) for case in cases)
        return [
            ExpertsRequest(format.kernel_format, dtype, searched)
            for format in self.formats
            for dtype in ([format.activation] if format.has_wide_activations else self.dtypes)
        ]

    def written(self) -> dict[str, Any]:
        return {
            "kind": KIND,
            **written_formats(self.formats),
            **({} if self.dtypes == DEFAULT_DTYPES else {"dtypes": self.dtypes}),
            "layers": [layer.written() for layer in self.layers],
            "tokens": self.tokens,
            "search": self.search,
        }

    def narrowed(self, architectures: Sequence[Architecture]) -> ExpertsTable | None:
        formats = tuple(
            format
            for format in self.formats
            if not all(is_refused(format, architecture) for architecture in architectures)
        )
        if formats and all(format.has_wide_activations for format in formats):
            return replace(self, formats=formats, dtypes=DEFAULT_DTYPES)
        return replace(self, formats=formats) if formats else None


def read_experts(value: dict[str, object], key: str) -> ExpertsTable:
    required = {"formats": '`formats = ["int4_g128"]`', "layers": f"`layers = [{_EXAMPLE}]`"}
    table = read_table(value, f"{key}.", _KEYS, required)
    formats = read_formats(table, key)
    if any(format.activation_bits < 8 for format in formats):
        raise BuildError(f"{key}.activations: experts take no int4 activations; use int8")
    if "dtypes" in table and all(format.has_wide_activations for format in formats):
        raise BuildError(
            f"{key}.dtypes: it is for 8-bit activations, since a 16-bit one is the type of x "
            "itself; leave it out, and set `activations`"
        )
    tokens = read_list(table.get("tokens", list(DEFAULT_TOKENS)), f"{key}.tokens", read_size)
    return ExpertsTable(
        formats=formats,
        layers=read_list(table["layers"], f"{key}.layers", read_layer),
        tokens=tuple(sorted(tokens)),
        search=read_search(table, key),
        dtypes=read_list(table.get("dtypes", list(DEFAULT_DTYPES)), f"{key}.dtypes", _DTYPES.read),
    )


def read_layer(value: object, key: str) -> Layer:
    if not isinstance(value, dict):
        raise BuildError(f"{key}: expected a layer such as {_EXAMPLE}, not {as_toml(value)}")
    required = {name: f"it, as in {_EXAMPLE}" for name in Layer._fields if name != "gated"}
    sizes = read_table(value, f"{key}.", Vocabulary("key", Layer._fields), required)
    return Layer(
        hidden=read_size(sizes["hidden"], f"{key}.hidden"),
        inner=read_size(sizes["inner"], f"{key}.inner"),
        experts=read_size(sizes["experts"], f"{key}.experts", most=MOST_EXPERTS),
        top_k=read_size(sizes["top_k"], f"{key}.top_k", most=MOST_EXPERTS),
        gated=read_flag(sizes.get("gated", True), f"{key}.gated"),
    )
