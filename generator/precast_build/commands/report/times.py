"""Time against M beside the floor: a row for each format, with a chart for each shape."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from precast_build.commands.report.entries import Entry, compiler_name
from precast_build.commands.report.markup import Markup, counted, section, table, tag
from precast_build.operators.matmul import floor
from precast_build.operators.matmul.problem import FORMATS
from precast_build.operators.moe.catalog import Layer
from precast_build.spec.weight_types import FLOAT_ZEROS, INTEGER_ZEROS

_WIDTH, _HEIGHT = 250, 160
_LEFT, _RIGHT, _TOP, _BOTTOM = 38, 234, 8, 138
_FLOOR_STEPS = 32
_MOST_COLUMNS = 12
_SHADES = (1.25, 1.6, 2.5, 5)  # of time over floor


class _Point(NamedTuple):
    m: int
    microseconds: float
    entry: Entry


_Shapes = dict[tuple[int, int], list[_Point]]


def times(entries: Sequence[Entry]) -> Markup:
    settings: dict[tuple[str, str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.microseconds is not None:
            settings[entry.gpu, entry.architecture, entry.compiler].append(entry)
    untimed = len(entries) - sum(map(len, settings.values()))
    notice = f"The database lacks the times of {counted(untimed, 'record')}: see --database."
    return section(
        "Times",
        "The floor is the longer of moving each operand once and of doing the arithmetic at "
        "cuBLAS's best rate. Small shapes lie far above it, since it leaves out the launch, and a "
        "kernel that outruns cuBLAS dips below it.",
        [tag("p.card", notice)] * bool(untimed),
        [tag("p.card", "Nothing has been timed.")] * (not entries),
        (_setting(*setting, found) for setting, found in sorted(settings.items())),
    )


def _setting(gpu: str, architecture: str, compiler: str, entries: list[Entry]) -> Iterator[Markup]:
    formats: dict[str, _Shapes] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        time = entry.microseconds or 0
        if entry.sizes and min(entry.sizes) > 0 and 0 < time < math.inf:  # the axes are logarithmic
            formats[entry.operator][entry.sizes[:2]].append(_Point(entry.sizes[2], time, entry))
    yield tag(
        "h3", gpu, tag("span.note", f"{architecture}, {compiler_name(architecture)} {compiler}")
    )
    if formats:
        yield from _formats(formats, has_floor=gpu == floor.GPU)
    if any(entry.experts for entry in entries):
        yield _experts(entries)
    if routines := [entry for entry in entries if not entry.sizes and not entry.experts]:
        rows = (
            [tag("code", e.operator), e.problem, tag("code", e.kernel), f"{e.microseconds:,.2f}"]
            for e in sorted(routines, key=lambda entry: entry.operator)
        )
        summary = tag("summary", f"Routines: {counted(len(routines), 'case')}")
        header = ["Routine", "Case", "Variant", "\N{MICRO SIGN}s"]
        yield tag("div.list", tag("details", summary, table(header, rows, ".routines")))


def _experts(entries: Sequence[Entry]) -> Markup:
    """A row for each format and layer, and a column for each number of tokens."""
    layers: dict[tuple[str, Layer], dict[int, Markup]] = defaultdict(dict)
    for entry in entries:
        if entry.experts:
            layer, tokens = entry.experts
            style = "span.pill.inherited" if entry.stale else "span"
            time = tag(style, f"{entry.microseconds:,.1f}", title=entry.kernel)
            layers[entry.operator, layer][tokens] = time
    counts = sorted({tokens for cells in layers.values() for tokens in cells})
    rows = (
        [tag("code", name), layer.text, *(cells.get(tokens, "") for tokens in counts)]
        for (name, layer), cells in sorted(layers.items())
    )
    note = tag("span.note", "\N{MICRO SIGN}s by the number of tokens. Point at one for its variant")
    summary = tag("summary", f"Experts: {counted(len(layers), 'layer')}", note)
    listed = table(["Format", "Layer", *counts], rows, ".experts")
    return tag("div.list", tag("details", summary, listed))


def _formats(formats: dict[str, _Shapes], has_floor: bool) -> Iterator[Markup]:
    batches = sorted({p.m for shapes in formats.values() for ps in shapes.values() for p in ps})
    batches = batches[:: math.ceil(len(batches) / _MOST_COLUMNS)] if has_floor else []
    yield tag(
        "p.legend",
        "Time over floor, each summed over the shapes. Open a row for its charts: "
        if has_floor
        else "The floor of this GPU is not known. Open a row for its charts: ",
        tag("span", tag("i.line"), "measured"),
        [tag("span", tag("i.line.floor"), "floor")] * has_floor,
        tag("span", tag("i.dot.inherited"), "stale"),
    )
    rows = [tag("div.heading", tag("span.name", "M"), (tag("span.ratio", m) for m in batches))]
    for name, shapes in sorted(formats.items()):
        known = has_floor and name in FORMATS
        label = tag("span.name", tag("code", name), tag("small", counted(len(shapes), "shape")))
        summary = tag("summary", label, (_ratio(name, shapes, m) for m in batches if known))
        charts = (
            _chart(name if known else None, *shape, points)
            for shape, points in sorted(shapes.items(), key=lambda item: -math.prod(item[0]))
        )
        opened = {"open": ""} if name == min(formats) else {}
        rows.append(tag("details", summary, tag("div.charts", charts), **opened))
    yield tag("div.scroll", tag("div.ratios", rows[not batches :]))


def _floor(name: str, m: float, n: int, k: int) -> float:
    """For the fewest bytes in which the format's checkpoints hold a weight."""
    format = FORMATS[name]
    kind = format.weight_type
    scale = 0 if kind.is_dense else 1 if kind.scale_type else 2  # Fixed types of scale are bytes.
    zero = {INTEGER_ZEROS: kind.bits / 8, FLOAT_ZEROS: 2}.get(kind.zeros, 0)
    weight = floor.weight_bytes(n, k, kind.bits, format.group_size, format.block_rows, scale + zero)
    return floor.floor_microseconds(m, n, k, weight, format.activation_bits / 8)


def _ratio(name: str, shapes: _Shapes, m: int) -> Markup:
    """Of sums, so that tiny shapes, which are all launch, weigh as little as they cost."""
    timed = [(shape, p.microseconds) for shape, ps in shapes.items() for p in ps if p.m == m]
    if not timed:
        return tag("span.ratio")
    ratio = sum(time for _, time in timed) / sum(_floor(name, m, *shape) for shape, _ in timed)
    return tag(f"span.ratio.shade{sum(ratio > limit for limit in _SHADES)}", f"{ratio:.2f}")


def _chart(format: str | None, n: int, k: int, points: list[_Point]) -> Markup:
    """Without a format there is no floor."""
    points = sorted(points, key=lambda point: point.m)
    first, last = points[0].m, max(points[-1].m, 2 * points[0].m)
    along = [first * (last / first) ** (step / _FLOOR_STEPS) for step in range(_FLOOR_STEPS + 1)]
    floors = [(m, _floor(format, m, n, k)) for m in along] if format else []
    measured = [(point.m, point.microseconds) for point in points]
    logarithms = [math.log10(time) for _, time in measured + floors]
    low = math.floor(min(logarithms))
    high = max(math.ceil(max(logarithms)), low + 1)

    def x(m: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(m / first) / math.log(last / first), 1)

    def y(time: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (math.log10(time) - low) / (high - low), 1)

    def line(style: str, pairs: Sequence[tuple[float, float]]) -> Markup:
        return tag(f"polyline.{style}", points=" ".join(f"{x(m)},{y(time)}" for m, time in pairs))

    parts = []
    for time in (10.0**power for power in range(low, high + 1)):
        parts.append(line("grid", [(first, time), (last, time)]))
        parts.append(tag("text.y", f"{time:g}", x=_LEFT - 6, y=y(time) + 3))
    labelled = -math.inf
    for point in points:
        if x(point.m) - labelled >= 26:  # or the labels would touch
            parts.append(tag("text", point.m, x=(labelled := x(point.m)), y=_HEIGHT - 7))
    parts += [line("floor", floors), line("time", measured)]
    for m, time, entry in points:
        tip = f"M = {m}: {time:g} \N{MICRO SIGN}s"
        tip += f", floor {_floor(format, m, n, k):.3g}" if format else ""
        style = "circle.inherited" if entry.stale else "circle"
        parts.append(tag(style, tag("title", f"{tip}\n{entry.kernel}"), cx=x(m), cy=y(time), r=3))
    caption = tag("figcaption", f"N {n}, K {k}", tag("small", "\N{MICRO SIGN}s against M"))
    return tag("figure", caption, tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img"))
