"""What is built and measured, by architecture and format; and the records that are stale."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from precast_build.commands.report.contents import Contents
from precast_build.commands.report.entries import Entry, operator_name
from precast_build.commands.report.markup import Markup, counted, section, table, tag
from precast_build.spec import cpu, experts
from precast_build.spec.operator_table import Operator
from precast_build.spec.pack_index import Image
from precast_build.targets.cuda.architectures import ARCHITECTURES

_ORIGINS = ("measured", "inherited", "modelled")

Cell = tuple[str, str]  # an operator and an architecture


def of_build(contents: Contents, entries: Sequence[Entry]) -> Markup:
    built: Counter[Cell] = Counter()
    for family in contents.families:
        built[family.format, family.architecture] += len(family.matmuls)
    images: dict[Cell, set[Image]] = defaultdict(set)
    for row in contents.public_operators:
        cell = operator_name(row), row.architecture
        if _shares_kernels(row):
            steps = (step for variant in row.variants for step in variant.steps)
            images[cell] |= {contents.images[s.kernel] for s in steps if s.kernel is not None}
        else:
            built[cell] += len(row.variants)
    built.update({cell: len(found) for cell, found in images.items()})
    guests: dict[str, set[str]] = defaultdict(set)
    for described in contents.description["families"]:
        guests[described["format"]] |= set(described["serves"]) - {described["format"]}
    described_sets = contents.description.get("instruction_sets", ())
    architectures = [*contents.description["architectures"], *described_sets]
    origins = contents.description.get("choices", {})  # which a pack of candidates lacks
    lead = (
        "A choice is measured if it was timed with this source and compiler, inherited if with "
        "others, and modelled if never. A format marked +2 lends its kernels to two more."
    )
    if {"sm_80", "sm_89"} <= set(architectures):
        lead += " Where sm_89 has no kernels, its GPUs run those of sm_80."
    return section(
        "Coverage",
        lead,
        tag("div.origins", (_origins(a, origins[a]) for a in architectures if a in origins)),
        _matrix(architectures, entries, built, guests),
    )


def _shares_kernels(row: Operator) -> bool:
    """Whether its variants combine a few kernels, so that their images are counted instead."""
    return row.signature.kind in (experts.KIND, cpu.KIND) or not row.cases


def of_database(entries: Sequence[Entry]) -> Markup:
    architectures = list(dict.fromkeys([*ARCHITECTURES, *(item.architecture for item in entries)]))
    return section(
        "Coverage",
        "Records by format and architecture. Where there are none, a build takes the model's pick.",
        _matrix(architectures, entries, {}, {}),
    )


def _origins(architecture: str, counts: Mapping[str, int]) -> Markup:
    present = [origin for origin in _ORIGINS if counts[origin]]
    return tag(
        "div.card",
        tag("strong", architecture),
        tag("div.stack", (tag(f"i.{o}", style=f"flex:{int(counts[o])}") for o in present)),
        (tag("div.key", tag(f"i.{o}"), o, tag("b", f"{counts[o]:,}")) for o in _ORIGINS),
    )


def _matrix(
    architectures: Sequence[str],
    entries: Sequence[Entry],
    built: Mapping[Cell, int],
    guests: Mapping[str, set[str]],
) -> list[Markup]:
    records = Counter((item.operator, item.architecture, bool(item.stale)) for item in entries)

    def cell(*place: str) -> list[Markup]:
        kernels = built.get((place[0], place[1]))
        current, stale = (records[place[0], place[1], is_stale] for is_stale in (False, True))
        parts = [tag("span.kernels", counted(kernels, "kernel"))] if kernels else []
        parts += [tag("span.pill.measured", f"{current:,} measured")] if current else []
        parts += [tag("span.pill.inherited", f"{stale:,} stale")] if stale else []
        return parts or [tag("span.absent", "\N{EN DASH}")]

    def name(operator: str) -> list[Markup]:
        served = sorted(guests.get(operator, ()))
        more = tag("small", f"+{len(served)}", title=f"also serves {', '.join(served)}")
        return [tag("code", operator), *[more] * bool(served)]

    def listed(operators: set[str]) -> Markup:
        rows = (
            [name(operator), *(cell(operator, architecture) for architecture in architectures)]
            for operator in sorted(operators, key=lambda text: (" " in text, text))  # routines last
        )
        return table(["Format or routine", *architectures], rows, ".matrix")

    tuned = {entry.operator for entry in entries}
    untuned = {operator for operator, _ in built} - tuned
    if not tuned or not untuned:
        return [listed(tuned | untuned)]
    summary = tag("summary", f"{len(untuned):,} more, whose choices are all modelled")
    return [listed(tuned), tag("div.list", tag("details", summary, listed(untuned)))]


def stale_records(entries: Sequence[Entry]) -> Markup:
    groups: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    for item in entries:
        if item.stale:
            groups[item.operator, f"{item.gpu}, {item.architecture}", item.stale].append(item)
    lead = "A stale record never passes as measured. Tune again to replace it."
    if not groups:
        verdict = f"None of {counted(len(entries), 'record')} is stale."
        return section("Stale", lead, tag("p.card", verdict))
    details = (
        tag(
            "details",
            tag(
                "summary.stale",
                tag("code", operator),
                tag("span.pill.inherited", f"{len(found):,} stale"),
                tag("span.note", f"{where}: {why}"),
            ),
            table(["Problem", "Kernel"], ([e.problem, tag("code", e.kernel)] for e in found)),
        )
        for (operator, where, why), found in sorted(groups.items())
    )
    return section("Stale", lead, tag("div.list", details))
