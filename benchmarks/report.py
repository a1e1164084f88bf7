"""Tables and the plot, from a card's results: python benchmarks/report.py RESULTS.csv"""

from __future__ import annotations

import csv
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from floor import floor_microseconds

# format -> M -> (N, K) -> contender -> microseconds
Cells = dict[tuple[int, int], dict[str, float]]
Results = dict[str, dict[int, Cells]]
Figure = Callable[[int, tuple[int, int], dict[str, float]], float]

PEERS = {"humming": "Humming", "machete": "Machete", "marlin": "Marlin", "cublas": "cuBLAS (dense)"}


def _read(path: Path) -> Results:
    results: Results = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    if path.exists():
        for row in csv.DictReader(path.read_text().splitlines()):
            cell = results[row["format"]][int(row["M"])][int(row["N"]), int(row["K"])]
            cell[row["peer"]] = float(row["microseconds"])
    return results


def _best_peer(cell: dict[str, float]) -> tuple[float, str]:
    return min((time, name) for name, time in cell.items() if name != "precast")


def _lead(m: int, shape: tuple[int, int], cell: dict[str, float]) -> float:
    return _best_peer(cell)[0] / cell["precast"]


def _ratio(slower: str, faster: str) -> Figure:
    return lambda m, shape, cell: cell[slower] / cell[faster]


def _by_m(
    by_m: dict[int, Cells], figure: Figure, summary: Callable = geometric_mean
) -> list[float]:
    return [summary([figure(m, *item) for item in cells.items()]) for m, cells in by_m.items()]


def _table(title: str, header: Iterable[object], rows: dict[str, Sequence[object]]) -> None:
    columns = [title, *map(str, header)]
    print("", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", sep="\n")
    for name, values in rows.items():
        texts = (f"{value:.2f}" if isinstance(value, float) else str(value) for value in values)
        print(f"| {name} | {' | '.join(texts)} |")


def _peers(results: Results) -> None:
    plain = results["w4a16"]
    rows = {f"best peer / Precast, `{name}`": _by_m(by_m, _lead) for name, by_m in results.items()}
    rows |= {f"worst cell, `{name}`": _by_m(by_m, _lead, min) for name, by_m in results.items()}
    rows |= {f"{label} / Precast": _by_m(plain, _ratio(p, "precast")) for p, label in PEERS.items()}
    rows["Precast / floor"] = _by_m(plain, lambda m, s, c: c["precast"] / floor_microseconds(m, *s))
    if half := results.get("w4a16_fp16"):
        rows["fp16 / bf16"] = _by_m(half, lambda m, s, c: c["precast"] / plain[m][s]["precast"])
    _table("M", plain, rows)

    def describe(cell: dict[str, float]) -> str:
        time, name = _best_peer(cell)
        text = f"{cell['precast']:.4g} / {time:.4g} {PEERS.get(name, name).split()[0]}"
        return f"**{text}**" if time < cell["precast"] else text

    shapes = next(iter(plain.values()))
    cells = {f"{n} x {k}": [describe(plain[m][n, k]) for m in plain] for n, k in shapes}
    _table("N x K", (f"M = {m}" for m in plain), cells)


def _options(by_m: dict[int, Cells], peers: dict[int, Cells]) -> None:
    invariant = _by_m(by_m, _ratio("precast_batch_invariant", "precast"))
    _table("M", by_m, {"batch-invariant / default": invariant})
    small = {m: cells for m, cells in by_m.items() if m <= 64}
    behind = _ratio("precast_behind_ordinary", "precast_dependent_behind_ordinary")
    rows = {
        "ordinary / dependent, back to back": _by_m(small, _ratio("precast", "precast_dependent")),
        "ordinary / dependent, each behind an ordinary kernel": _by_m(small, behind),
    }
    if small.keys() <= peers.keys():
        rows["best peer / dependent, back to back"] = _by_m(
            small, lambda m, s, c: _best_peer(peers[m][s])[0] / c["precast_dependent"]
        )
    _table("M", small, rows)


def _cliffs(by_m: dict[int, Cells]) -> None:
    rows = {}
    for n, k in next(iter(by_m.values())):
        times = {m: cells[n, k]["precast"] for m, cells in by_m.items()}
        worst = max((times[a] / times[b], a, b) for a in times for b in times if a < b)
        rows[f"{n} x {k}"] = worst
    _table("N x K", ["worst time of a smaller M over a larger", "smaller M", "larger M"], rows)


def _plot(by_m: dict[int, Cells], path: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(8, 3.4), layout="constrained")
    axes, names = canvas.subplots(), {"precast": "Precast"} | PEERS
    width = 0.85 / len(names)
    colours = ["#d1495b", "#00798c", "#30638e", "#66a182", "#9aa0a6"]
    for index, ((name, label), colour) in enumerate(zip(names.items(), colours, strict=True)):
        speeds = _by_m(by_m, _ratio("precast", name))
        places = [place + (index - len(names) // 2) * width for place in range(len(by_m))]
        bars = axes.bar(places, speeds, width, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=6.5)
    axes.set_xticks(range(len(by_m)), [f"M = {m}" for m in by_m])
    axes.set(ylim=(0, 1.3), ylabel="speed relative to Precast")
    axes.set_title(
        "W4A16, geometric mean over eight Llama-3 shapes (higher is faster)", fontsize=10
    )
    axes.legend(ncols=len(names), frameon=False, loc="upper center", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, metadata={"Date": None})


def report(stem: Path) -> None:
    results = _read(Path(f"{stem}.csv"))
    if results:
        _peers(results)
        _plot(results["w4a16"], Path(f"{stem}.svg"))
    if options := _read(Path(f"{stem}-options.csv")):
        _options(options["w4a16"], results["w4a16"])
    if decoder := _read(Path(f"{stem}-decoder.csv"))["w4a16"]:
        names = ("precast", "precast_dependent")
        rows = {name: [cells[0, 0][name] for cells in decoder.values()] for name in names}
        _table("Decoder layer, microseconds at M", decoder, rows)
    if sweep := _read(Path(f"{stem}-sweep.csv")):
        _cliffs(sweep["w4a16"])
    if untuned := _read(Path(f"{stem}-untuned.csv"))["w4a16"]:
        loss = _ratio("precast", "precast_tuned")
        rows = {"modelled / tuned": _by_m(untuned, loss), "worst": _by_m(untuned, loss, max)}
        _table("M", untuned, rows)
    if (latency := Path(f"{stem}-latency.json")).exists():
        print("", latency.read_text(), sep="\n")


if __name__ == "__main__":
    report(Path(sys.argv[1]).with_suffix(""))
