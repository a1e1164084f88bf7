"""The catalog file: which problems a build tunes for, and on which architectures."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import TypeVar

from .architectures import ARCHITECTURES, Architecture
from .errors import BuildError
from .problem import ACTIVATIONS, FORMATS, WIDE_ACTIVATIONS, Format, Problem
from .support import TABLE, is_refused, support

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
DEFAULT_CATALOG = Path(__file__).parent / "catalogs" / "default.toml"
DEFAULT_M = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
ALL_FORMATS = "all"  # every weight format that the operator's activations can multiply
SEARCHES = ("minimal", "basic", "full")  # from the narrowest
DEFAULT_SEARCH = "full"
LARGEST_SIZE = 2**31 - 256  # still a 32-bit integer when rounded up to a whole tile

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Operator:
    kind: str
    formats: tuple[Format, ...]  # every weight format with every activation
    shapes: tuple[tuple[int, int], ...]  # (N, K)
    m: tuple[int, ...]
    search: str

    def problems(self) -> list[Problem]:
        return [
            Problem(format, n, k, m)
            for format in self.formats
            for n, k in self.shapes
            for m in self.m
        ]


@dataclass(frozen=True)
class Catalog:
    architectures: tuple[Architecture, ...]
    operators: tuple[Operator, ...]

    @property
    def formats(self) -> list[Format]:
        return sorted({format for operator in self.operators for format in operator.formats})

    def builds(self, format: Format, architecture: Architecture) -> bool:
        """Not if it is refused, nor if an earlier architecture's code runs there as it is."""
        return not is_refused(format, architecture) and not any(
            other.capability < architecture.capability
            and other.runs_on(architecture.capability)
            and not is_refused(format, other)
            for other in self.architectures
        )


def load_catalog(path: Path) -> Catalog:
    """Read a catalog, or raise a BuildError that names the file, the key and the fix."""
    try:
        return _read_catalog(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise BuildError(f"{path}: cannot read the catalog: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BuildError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise BuildError(f"{path}: not valid TOML: {error}") from None
    except BuildError as error:
        raise BuildError(f"{path}: {error}") from None


def parse_formats(
    names: Sequence[str], option: str, activations: Sequence[str]
) -> tuple[Format, ...]:
    """The formats that a command-line option names, with each activation."""
    return _product(
        _unique(_WEIGHT_FORMATS.read(name, option) for name in names),
        _unique(_ACTIVATIONS.read(name, "--activation") for name in activations),
        option,
    )


def render_catalog(catalog: Catalog) -> str:
    """The TOML text that `load_catalog` reads back as this catalog."""
    lines = [
        f"version = {VERSION}",
        f"architectures = {_as_toml([target.name for target in catalog.architectures])}",
    ]
    for operator in catalog.operators:
        weight_names = _unique(format.weight_name for format in operator.formats)
        activations = _unique(format.activation_name for format in operator.formats)
        if set(operator.formats) != set(_product(weight_names, activations, "formats")):
            raise ValueError("an operator must pair every weight format with every activation")
        lines += [
            "",
            "[[operator]]",
            f"kind = {_as_toml(operator.kind)}",
            f"formats = {_as_toml(weight_names)}",
            f"activations = {_as_toml(activations)}",
            "shapes = [ # [N, K]",
            *(f"    {_as_toml(shape)}," for shape in operator.shapes),
            "]",
            f"m = {_as_toml(operator.m)}",
            f"search = {_as_toml(operator.search)}",
        ]
    return "\n".join(lines) + "\n"


class _Vocabulary:
    """The names that are valid in one place, and other spellings of them."""

    def __init__(
        self, noun: str, names: Iterable[str], aliases: Mapping[str, str] | None = None
    ) -> None:
        self.noun = noun
        self.names = _unique(names)
        self.spellings = {name: name for name in self.names} | dict(aliases or {})

    def read(self, value: object, key: str) -> str:
        spelling = str(value).strip().lower()
        if isinstance(value, str) and spelling in self.spellings:
            return self.spellings[spelling]
        nearest = max(
            self.spellings, key=lambda known: SequenceMatcher(None, spelling, known).ratio()
        )
        raise BuildError(
            f"{key}: unknown {self.noun} {_as_toml(value)}; "
            f'did you mean "{self.spellings[nearest]}"? Valid: {", ".join(self.names)}'
        )


def _unique(items: Iterable[_Item]) -> tuple[_Item, ...]:
    return tuple(dict.fromkeys(items))


_CATALOG_KEYS = _Vocabulary("key", ("version", "architectures", "operator"))
_OPERATOR_KEYS = _Vocabulary("key", ("kind", "formats", "activations", "shapes", "m", "search"))
_KINDS = _Vocabulary("kind", ("matmul",))
_SEARCHES = _Vocabulary("search", SEARCHES)
_ARCHITECTURES = _Vocabulary(
    "architecture", ARCHITECTURES, {name.replace("_", ""): name for name in ARCHITECTURES}
)
_WEIGHT_FORMATS = _Vocabulary(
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
_ACTIVATIONS = _Vocabulary(
    "activation",
    ACTIVATIONS,
    {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp8": "fp8_e4m3"},
)


def _read_catalog(document: dict[str, object]) -> Catalog:
    # The version comes first, because it explains the unknown keys of a newer file.
    for key, value in document.items():
        if key.strip().lower() == "version":
            _check_version(value)
    table = _read_table(
        document,
        "",
        _CATALOG_KEYS,
        required={
            "version": f"`version = {VERSION}` as the first line",
            "architectures": '`architectures = ["sm_90a"]` above the first [[operator]]',
            "operator": "an [[operator]] table with kind, formats and shapes",
        },
    )
    names = _read_list(table["architectures"], "architectures", _ARCHITECTURES.read)
    catalog = Catalog(
        architectures=tuple(ARCHITECTURES[name] for name in names),
        operators=_read_list(table["operator"], "operator", _read_operator),
    )
    for format in catalog.formats:
        if all(is_refused(format, architecture) for architecture in catalog.architectures):
            able = [name for name in TABLE if support(format, name).instructions]
            raise BuildError(
                f"architectures: none of them runs {format.activation} activations; "
                f"add one of {', '.join(able)}"
            )
    return catalog


def _check_version(value: object) -> None:
    if type(value) is int and value > VERSION:
        raise BuildError(
            f"version: {value} is newer than this precast-build, which reads version {VERSION}; "
            "upgrade precast-build"
        )
    if type(value) is not int or value != VERSION:
        raise BuildError(f"version: {_as_toml(value)} is not valid; write `version = {VERSION}`")


def _read_operator(value: object, key: str) -> Operator:
    if not isinstance(value, dict):
        raise BuildError(f"{key}: expected an [[operator]] table, not {_as_toml(value)}")
    table = _read_table(
        value,
        f"{key}.",
        _OPERATOR_KEYS,
        required={
            "kind": '`kind = "matmul"`',
            "formats": '`formats = ["int4_g128"]`',
            "shapes": "`shapes = [[N, K]]`",
        },
    )
    written = table.get("activations", list(WIDE_ACTIVATIONS))
    activations = _read_list(written, f"{key}.activations", _ACTIVATIONS.read)
    if table["formats"] in (ALL_FORMATS, [ALL_FORMATS]):
        formats = tuple(f for f in FORMATS.values() if f.activation_name in activations)
    else:
        weight_names = _read_list(table["formats"], f"{key}.formats", _WEIGHT_FORMATS.read)
        formats = _product(weight_names, activations, key)
    return Operator(
        kind=_KINDS.read(table["kind"], f"{key}.kind"),
        formats=formats,
        shapes=_read_shapes(table["shapes"], f"{key}.shapes"),
        m=tuple(sorted(_read_list(table.get("m", list(DEFAULT_M)), f"{key}.m", _read_size))),
        search=_SEARCHES.read(table.get("search", DEFAULT_SEARCH), f"{key}.search"),
    )


def _read_table(
    written: dict[str, object], prefix: str, keys: _Vocabulary, required: Mapping[str, str]
) -> dict[str, object]:
    """The table under its canonical keys. `required` holds an example for each such key."""
    table: dict[str, object] = {}
    for spelling, value in written.items():
        name = keys.read(spelling, prefix + spelling)
        if table.setdefault(name, value) != value:
            raise BuildError(f"{prefix}{spelling}: conflicts with an earlier `{name}`; keep one")
    for name, example in required.items():
        if name not in table:
            raise BuildError(f"{prefix}{name}: missing; add {example}")
    return table


def _read_list(
    value: object, key: str, read_item: Callable[[object, str], _Item]
) -> tuple[_Item, ...]:
    if not isinstance(value, list):
        return (read_item(value, key),)
    if not value:
        raise BuildError(f"{key}: the list is empty; give at least one value")
    return _unique(read_item(item, f"{key}[{index}]") for index, item in enumerate(value))


def _read_shapes(value: object, key: str) -> tuple[tuple[int, int], ...]:
    if isinstance(value, list) and value and all(isinstance(item, int) for item in value):
        return (_read_shape(value, key),)
    return _read_list(value, key, _read_shape)


def _read_shape(value: object, key: str) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2:
        raise BuildError(f"{key}: expected [N, K], such as [4096, 4096], not {_as_toml(value)}")
    return _read_size(value[0], f"{key}[0]"), _read_size(value[1], f"{key}[1]")


def _read_size(value: object, key: str) -> int:
    if type(value) is int and 1 <= value <= LARGEST_SIZE:
        return value
    message = f"{key}: expected an integer from 1 to {LARGEST_SIZE}, not {_as_toml(value)}"
    with suppress(ValueError, OverflowError):  # only a finite number has a nearest size
        message += f"; did you mean {min(max(round(float(str(value))), 1), LARGEST_SIZE)}?"
    raise BuildError(message)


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


def _as_toml(value: object) -> str:
    # JSON spells strings, numbers, booleans and lists as TOML does.
    return json.dumps(value, default=str)
