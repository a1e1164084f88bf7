"""The catalog file: which operators a build tunes for, and on which architectures."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import tomli

from precast_build.core.errors import BuildError, CaseError
from precast_build.core.program import Hardware
from precast_build.core.toml_values import Vocabulary, read_list, read_table, unique
from precast_build.operators.fixed.kinds import FixedOperator
from precast_build.operators.interface import Request, Table
from precast_build.packing import catalog_limits
from precast_build.packing.operator_table import OPERATORS
from precast_build.packing.toml_lines import line_of
from precast_build.packing.wheel_facts import WheelFacts, read_wheel_table
from precast_build.spec import cpu
from precast_build.spec.catalog_text import VERSION, as_toml, catalog_text
from precast_build.targets.cpu.architectures import HOST, INSTRUCTION_SETS, instruction_sets_named
from precast_build.targets.cuda.architectures import ARCHITECTURES, Architecture

DEFAULT_CATALOG = Path(__file__).parents[1] / "catalogs" / "default.toml"

_CATALOG_KEYS = Vocabulary("key", ("version", "architectures", "operator", "wheel"))
_ARCHITECTURES = Vocabulary(
    "architecture",
    (*ARCHITECTURES, HOST, *INSTRUCTION_SETS),
    {name.replace("_", ""): name for name in ARCHITECTURES},
)


@dataclass(frozen=True)
class Catalog:
    architectures: tuple[Architecture, ...]
    tables: tuple[Table, ...]
    wheel: WheelFacts = field(default_factory=WheelFacts)
    cpus: tuple[str, ...] = ()  # the entries of the file's `architectures` that are no GPU's

    @property
    def targets(self) -> tuple[Hardware, ...]:
        instruction_sets = (item for name in self.cpus for item in instruction_sets_named(name))
        return *self.architectures, *unique(instruction_sets)

    @property
    def files(self) -> tuple[Path, ...]:
        """The source files of its own kernels."""
        return unique(path for table in self.tables for path in table.files())

    @property
    def has_own_kernels(self) -> bool:
        return any(OPERATORS[table.operator].is_defined_by_catalogs for table in self.tables)

    @functools.cached_property
    def requests(self) -> list[Request]:
        """What the tables ask for, with one request for each key."""
        groups: dict[tuple[str, str], list[Request]] = defaultdict(list)
        for table in self.tables:
            for request in table.requests():
                groups[request.key].append(request)
        return [first.pooled(others) for first, *others in groups.values()]

    def requests_for(self, architecture: Hardware) -> list[Request]:
        """The requests that run on it, and that no earlier architecture's code serves there."""
        if not isinstance(architecture, Architecture):
            return [request for request in self.requests if request.runs_on_cpu]
        earlier = self.stand_ins(architecture)
        return [
            request
            for request in self.requests
            if request.runs_on(architecture) and not any(map(request.runs_on, earlier))
        ]

    def has_kernels_for(self, architecture: Architecture) -> bool:
        return bool(self.requests_for(architecture))

    def stand_ins(self, architecture: Architecture) -> list[Architecture]:
        """The earlier architectures whose code runs on this one's GPUs."""
        return [
            other
            for other in self.architectures
            if other.capability < architecture.capability and other.runs_on(architecture.capability)
        ]


def load_catalog(path: Path) -> Catalog:
    """Read a catalog, or raise a BuildError that names the file, line, key and fix."""
    text = ""
    try:
        content = catalog_limits.read_text(path)
        document = _read_toml(content)
        text = content  # Only valid TOML is searched for a key's line.
        return _read_catalog(document, path.parent)
    except OSError as error:
        raise BuildError(f"{path}: cannot read the catalog: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BuildError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except BuildError as error:
        raise _placed(error, path, text) from None


@contextmanager
def placing_cases_in(path: Path) -> Iterator[None]:
    """Adds the file and line to the error for a case, which shows only on some architectures."""
    try:
        yield
    except CaseError as error:
        raise _placed(error, path, catalog_limits.read_text(path)) from None


def _placed(error: BuildError, path: Path, text: str) -> BuildError:
    line = line_of(text, key=str(error).partition(": ")[0])
    place = f"{path}:{line}" if line else path
    return BuildError(f"{place}: {error}")


def render_catalog(catalog: Catalog) -> str:
    """The TOML text that `load_catalog` reads back as this catalog."""
    names = [*(architecture.name for architecture in catalog.architectures), *catalog.cpus]
    tables = [table.written() for table in catalog.tables]
    return catalog_text(names, tables, one_shape_a_line=True) + catalog.wheel.as_table()


def _read_toml(text: str) -> dict[str, object]:
    try:
        # Python's own tomllib takes time and memory by the square of a dotted key's parts.
        document: dict[str, object] = tomli.loads(text)
    except RecursionError:
        raise BuildError(
            "its lists or dotted keys nest too deeply; a catalog needs three levels"
        ) from None
    except ValueError as error:  # also a number of thousands of digits
        raise BuildError(f"not valid TOML: {error}") from None
    return document


def _read_catalog(document: dict[str, object], folder: Path) -> Catalog:
    # The version comes first, because it explains the unknown keys of a newer file.
    for key, value in document.items():
        if key.strip().lower() == "version":
            _check_version(value)
    table = read_table(
        document,
        "",
        _CATALOG_KEYS,
        required={
            "version": f"`version = {VERSION}` as the first line",
            "architectures": '`architectures = ["sm_90a"]` above the first [[operator]]',
            "operator": "an [[operator]] table with kind, formats and shapes",
        },
    )
    names = read_list(table["architectures"], "architectures", _ARCHITECTURES.read)
    catalog_limits.check_tables(table["operator"])
    architectures = tuple(ARCHITECTURES[name] for name in names if name in ARCHITECTURES)
    tables = _read_tables(table["operator"], architectures, folder)
    cpus = tuple(name for name in names if name not in ARCHITECTURES)
    catalog = Catalog(
        architectures, tables, read_wheel_table(table.get("wheel", {}), "wheel"), cpus
    )
    _ = catalog.requests  # Pooling them refuses tables that contradict each other.
    _check_cpus(catalog)
    return catalog


def _check_cpus(catalog: Catalog) -> None:
    """Neither the CPU nor a table may be listed in vain."""
    if catalog.cpus and not any(request.runs_on_cpu for request in catalog.requests):
        raise BuildError(
            f'architectures: no table has kernels for "{catalog.cpus[0]}"; remove it, or add a '
            f'table with `kind = "{cpu.KIND}"` for the built-in operators, or a `function` of yours'
        )
    for request in catalog.requests:
        if not request.runs_on_cpu and not catalog.architectures:
            raise BuildError(
                f"architectures: {request.title} has kernels only for GPUs; "
                'add one such as "sm_90a", or remove its table'
            )
        if request.operator == cpu.KIND and not catalog.cpus:
            raise BuildError(f'architectures: a table has `kind = "{cpu.KIND}"`; add "{HOST}" here')


def _check_version(value: object) -> None:
    if type(value) is int and value > VERSION:
        raise BuildError(
            f"version: {value} is newer than this precast-build, which reads version {VERSION}; "
            "upgrade precast-build"
        )
    if type(value) is not int or value != VERSION:
        raise BuildError(f"version: {as_toml(value)} is not valid; write `version = {VERSION}`")


def _read_tables(
    value: object, architectures: Sequence[Architecture], folder: Path
) -> tuple[Table, ...]:
    """Each operator's limits are checked before the next reads its tables, which may be slow."""
    written: dict[str, dict[str, object]] = {}

    def note(item: object, key: str) -> None:
        if not isinstance(item, dict):
            raise BuildError(f"{key}: expected an [[operator]] table, not {as_toml(item)}")
        written[key] = item

    read_list(value, "operator", note)
    kinds = {key: _kind_of(item, key) for key, item in written.items()}
    tables: dict[str, Table] = {}
    for name in OPERATORS:
        operator = OPERATORS[name].for_catalog_in(folder)
        own = {key: operator.read_table(written[key], key) for key in kinds if kinds[key] == name}
        operator.check_tables(unique(own.values()), architectures)
        tables |= own
    _check_names(tables)
    return unique(tables[key] for key in written)


def _check_names(tables: Mapping[str, Table]) -> None:
    """A call gives a name, so no two kinds may share one.

    A kind is a name too, unless it is fixed: those are called by names such as `precast.rope`.
    """
    kinds = {name: name for name, item in OPERATORS.items() if not isinstance(item, FixedOperator)}
    for key, table in tables.items():
        if table.called and kinds.setdefault(table.called, table.operator) != table.operator:
            raise BuildError(
                f"{key}.name: {table.called} already names an operator of the kind "
                f'"{kinds[table.called]}"; choose another name'
            )


def _kind_of(written: Mapping[str, object], key: str) -> str:
    """The kind is read first, because it decides which keys are valid."""
    for spelling, value in written.items():
        if spelling.strip().lower() == "kind":
            return Vocabulary("kind", OPERATORS).read(value, f"{key}.kind")
    return next(iter(OPERATORS))
