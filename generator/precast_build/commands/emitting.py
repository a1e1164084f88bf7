"""`precast-build emit`: the names of a catalog's programs, and the source of one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from precast_build.core import compiler
from precast_build.core.errors import BuildError
from precast_build.core.launch import Launch, TensorMap
from precast_build.core.program import Program
from precast_build.core.record import Record
from precast_build.core.toml_values import unique
from precast_build.operators.interface import Request
from precast_build.operators.moe.request import ExpertsRequest
from precast_build.operators.variant import Variant
from precast_build.packing import planner
from precast_build.packing.catalog import Catalog, load_catalog
from precast_build.packing.operator_table import OPERATORS
from precast_build.spec import expression


def program_names(catalog: Catalog, database: Iterable[Record]) -> list[str]:
    """The names of the programs that a build of the catalog would compile."""
    lineups = planner.plan(catalog, planner.for_shipping(database), catalog.targets)
    return sorted({program.name for lineup in lineups for program in lineup.programs()})


def show(name: str, catalog: Path) -> list[str]:
    """The launch facts and source of a program, or of each program of a variant."""
    lines = []
    for module in map(compiler.emit, _find(name, catalog)):
        lines += [f"// {fact}" for launch in module.launches for fact in _launch_facts(launch)]
        lines.append(module.source)
    return lines


def _find(name: str, catalog: Path) -> Sequence[Program]:
    for operator in OPERATORS.values():
        if program := operator.program_named(name):
            return [program]
    if found := unique(_offered_as(name, load_catalog(catalog))):
        return found
    raise BuildError(
        f"there is no kernel {name!r}; `precast-build emit --list` shows the names. "
        f"If it is not one of {catalog}, name its catalog with --catalog"
    )


def _offered_as(name: str, catalog: Catalog) -> Iterator[Program]:
    for architecture in catalog.targets:
        for request in catalog.requests_for(architecture):
            search = request.search_on(architecture, failures={})
            yield from (item for item in search.helpers(is_shipped=True) if item.name == name)
            offered = [item for case in request.cases for item in search.offered(case)]
            offered += [*search.yardsticks(), *search.untuned()]
            for variant in {item.name: item for item in offered}.values():
                names = _names_of(request, variant)
                yield from (item for item in variant.programs if name in (*names, item.name))


def _names_of(request: Request, variant: Variant) -> list[str]:
    """Every format has the same variants of experts, so `precast.explain` adds the format."""
    if not isinstance(request, ExpertsRequest):
        return [variant.name]
    return [variant.name, f"{request.operator}_{request.format.name}_{variant.name}"]


def _launch_facts(launch: Launch) -> list[str]:
    def listed(expressions: Sequence[str]) -> str:
        return f"[{', '.join(map(expression.readable, expressions))}]"

    threads = launch.threads if isinstance(launch.threads, int) else listed(launch.threads)
    lines = [f"symbol: {launch.symbol}", f"grid: {listed(launch.grid)}"]
    lines += [f"cluster: {listed(launch.cluster)}", f"threads: {threads}"]
    lines += [f"shared memory: {expression.readable(str(launch.shared_bytes))} bytes", "arguments:"]
    for argument in launch.arguments:
        value = argument.value
        if isinstance(value, TensorMap):
            text = f"{value.data}, dims {listed(value.dims)}, box {listed(value.box)}, "
            text += f"byte strides {listed(value.byte_strides)}"
        else:
            text = expression.readable(value)
        lines.append(f"  {argument.type} {argument.name} = {text}")
    return lines
