"""What takes up the size of a wheel, and of its pack."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from precast_build.commands.report.contents import Contents, is_shown
from precast_build.commands.report.entries import operator_name
from precast_build.commands.report.markup import Markup, counted, section, tag
from precast_build.spec.pack_index import Image

_MOST_BARS = 12
_HELPERS = "prepare and other helpers"
_INDEX = "index and selection tables"


def readable(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.0f} kB"


def sizes(contents: Contents) -> Markup:
    by_architecture, by_operator = (Counter({_INDEX: contents.index_bytes}) for _ in range(2))
    seen: set[Image] = set()
    for row, architecture, operator in _owners(contents):
        if (image := contents.images[row]) not in seen:
            seen.add(image)
            by_architecture[architecture] += image.size
            by_operator[operator] += image.size
    files: Counter[str] = Counter()
    for name, compressed, _ in contents.members:
        folder = name.partition("/")[0]
        is_metadata = folder.endswith(".dist-info")
        group = "metadata and licences" if is_metadata else name.rpartition("/")[2]
        files["Python source" if name.endswith((".py", ".pyi")) else group] += compressed
    return section(
        "Size",
        "The pack is shown unpacked. A kernel that several formats share counts under the first.",
        tag(
            "div.sizes",
            tag(
                "div",
                [_bars("The wheel's files, compressed", files, 5)] if files else [],
                _bars("The pack, by architecture", by_architecture, _MOST_BARS),
            ),
            _bars("The pack, by format or routine", by_operator, _MOST_BARS),
        ),
    )


def _owners(contents: Contents) -> Iterator[tuple[int, str, str]]:
    """Rows of the kernel table, each with an architecture and an operator that uses it."""
    for family in contents.families:
        yield from ((row, family.architecture, family.format) for row in family.matmuls)
        yield from ((row, family.architecture, _HELPERS) for row in family.helpers)
    for row in contents.operators:
        name = operator_name(row) if is_shown(row) else _HELPERS
        steps = (step for variant in row.variants for step in variant.steps)
        yield from ((s.kernel, row.architecture, name) for s in steps if s.kernel is not None)


def _bars(title: str, parts: Counter[str], most: int) -> Markup:
    ranked, total = parts.most_common(), parts.total()

    def row(name: str, size: int, has_bar: bool = True) -> Markup:
        bar = tag("i", style=f"width:{100 * size / ranked[0][1]:.1f}%")
        share = tag("small", f"{size / total:.0%}")
        cells = tag("span", name), tag("div", [bar] * has_bar), tag("b", readable(size)), share
        return tag("div.bar", cells)

    rows = [row(*part) for part in ranked[:most]]
    if rest := ranked[most:]:  # whose bar would dwarf the others
        rows.append(row(counted(len(rest), "other"), sum(size for _, size in rest), has_bar=False))
    return tag("div.card", tag("h4", title, tag("span.note", readable(total))), rows)
