"""Narrows a catalog to the cards that a user has. A card is named by its compute capability."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import Vocabulary, unique
from precast_build.packing.catalog import Catalog
from precast_build.targets.cpu.architectures import HOST
from precast_build.targets.cuda.architectures import ARCHITECTURES, Architecture

# sm_90 and sm_90a name the same cards. The last three run an earlier architecture's kernels.
_CAPABILITIES = {name: architecture.capability for name, architecture in ARCHITECTURES.items()}
_CAPABILITIES |= {"sm_86": 86, "sm_103": 103, "sm_121": 121}
_NAMES = Vocabulary(
    "architecture",
    sorted(_CAPABILITIES, key=_CAPABILITIES.__getitem__),
    {name.replace("_", ""): name for name in _CAPABILITIES},
)


class Card(NamedTuple):
    name: str
    capability: int


def read_cards(texts: Iterable[str], option: str) -> tuple[Card, ...]:
    """The cards that an option or a variable names. Each text may list several, with commas."""
    names = unique(_NAMES.read(name, option) for text in texts for name in text.split(","))
    return tuple(Card(name, _CAPABILITIES[name]) for name in names)


def architectures_on(cards: Sequence[Card], offered: Iterable[Architecture]) -> list[Architecture]:
    """The architectures whose kernels run on any of the cards. No cards stand for every card."""
    if not cards:
        return list(offered)
    return [item for item in offered if any(item.runs_on(card.capability) for card in cards)]


def for_cards(catalog: Catalog, cards: Sequence[Card]) -> Catalog:
    """The part of the catalog that gives each card the very kernels that the whole gives it."""
    for card in cards:
        _require_kernels(catalog, card)
    architectures = tuple(architectures_on(cards, catalog.architectures))
    parts = (table.narrowed(architectures) for table in catalog.tables)
    return replace(catalog, architectures=architectures, tables=tuple(filter(None, parts)))


def for_cpu(catalog: Catalog) -> Catalog:
    """The part of the catalog that a machine without a GPU runs."""
    if not catalog.cpus:
        raise BuildError(
            f'the catalog has no kernels for the CPU: add "{HOST}" to its `architectures`, and a '
            'table with `kind = "cpu"`'
        )
    tables = (item for item in catalog.tables if all(r.runs_on_cpu for r in item.requests()))
    return replace(catalog, architectures=(), tables=tuple(tables))


def what_is_kept(whole: Catalog, part: Catalog) -> str:
    """A line that names the part's architectures, and what it lacks."""
    if not part.architectures:
        return "only the CPU's kernels are kept"
    names = [item.name for item in part.architectures if part.has_kernels_for(item)]
    line = f"only the kernels of {', '.join(names)} are kept"
    kept = {request.key for request in part.requests}
    if lost := sorted({item.requirement for item in whole.requests if item.key not in kept}):
        line += f", and none for {', '.join(lost)}, which those cards cannot run"
    return line


def _require_kernels(catalog: Catalog, card: Card) -> None:
    usable = architectures_on([card], catalog.architectures)
    if not usable:
        listed = ", ".join(item.name for item in catalog.architectures)
        newest = architectures_on([card], ARCHITECTURES.values())[-1]
        raise BuildError(
            f"none of the catalog's architectures ({listed}) runs on {card.name}: "
            f'add "{newest.name}" to its `architectures`, or name another card'
        )
    if not any(map(catalog.has_kernels_for, usable)):
        needs = ", ".join(sorted({request.requirement for request in catalog.requests}))
        raise BuildError(
            f"{card.name} cannot run {needs}, and the catalog has no others: "
            "add other activations, or name another card"
        )
