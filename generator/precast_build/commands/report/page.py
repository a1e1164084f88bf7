"""Puts the page together. It has no script, and loads nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from precast_build.commands.report import coverage, entries, sizes
from precast_build.commands.report.contents import read_build
from precast_build.commands.report.markup import Markup, tag
from precast_build.commands.report.times import times
from precast_build.core.record import Record
from precast_build.spec import experts
from precast_build.targets.cuda import toolchain

_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""


def for_build(path: Path, database: Sequence[Record]) -> str:
    contents = read_build(path)
    found, description = entries.of_build(contents, database), contents.description
    signatures = {row.signature for row in contents.public_operators}
    of_experts = sum(signature.kind == experts.KIND for signature in signatures)
    figures = {
        "on disk": sizes.readable(path.stat().st_size),
        "kernels": f"{description['kernels']:,}",
        "formats": f"{len(description['formats']):,}",
        "formats of experts": f"{of_experts:,}",
        "routines": f"{len(signatures) - of_experts:,}",
    }
    sections = {"Coverage": coverage.of_build(contents, found)} | _of_records(found)
    sections["Size"] = sizes.sizes(contents)
    kind = f"{'Wheel' if contents.members else 'Pack'}, compiled by nvcc {description['cuda']}"
    return _page(path.name, kind, figures | _record_figures(found), sections)


def for_database(folder: Path, database: Sequence[Record]) -> str:
    found = entries.of_database(database)
    gpus = len({entry.gpu for entry in found})
    figures = {
        "GPU model" if gpus == 1 else "GPU models": f"{gpus:,}",
        "formats": f"{len({entry.operator for entry in found if entry.sizes}):,}",
        "cases of experts": f"{sum(bool(entry.experts) for entry in found):,}",
        "routine cases": f"{sum(not entry.sizes and not entry.experts for entry in found):,}",
    }
    sections = {"Coverage": coverage.of_database(found)} | _of_records(found)
    kind = f"Tuning database, checked against nvcc {toolchain.compiler_version()}"
    if any(map(entries.needs_its_catalog, database)):
        kind += ". Only the report of a pack shows whether your own kernels have changed"
    return _page(folder.resolve().name, kind, figures | _record_figures(found), sections)


def _of_records(found: Sequence[entries.Entry]) -> dict[str, Markup]:
    return {"Times": times(found), "Stale": coverage.stale_records(found)}


def _record_figures(found: Sequence[entries.Entry]) -> dict[str, str]:
    return {"records": f"{len(found):,}", "stale": f"{sum(bool(e.stale) for e in found):,}"}


def _page(name: str, kind: str, figures: Mapping[str, str], sections: Mapping[str, Markup]) -> str:
    style = Markup(Path(__file__).with_name("page.css").read_text())
    links = (tag("a", title, href=f"#{title.lower()}") for title in sections)
    body = tag(
        "body",
        tag("nav", tag("div", tag("b", "Precast"), links)),
        tag(
            "main",
            tag("header", tag("h1", name), tag("p.lead", kind)),
            tag("div.figures", (tag("div.card", tag("b", v), k) for k, v in figures.items())),
            sections.values(),
        ),
    )
    head = tag("head", Markup(_HEAD), tag("title", f"Precast: {name}"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, body, lang='en').html}\n"
