"""Tables and the plot, from a card's results.

python benchmarks/report.py RESULTS.csv [FORMAT ...], where each format named gets all its cells.
"""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import narrow
import peers
import portable
import records
import small_kernels_report
from attention import report as attention_report
from experts import report as experts_report
from floor import floor_microseconds
from formats import SHAPES
from printing import MISSING, print_failures, print_table

# format -> M -> (N, K) -> contender -> microseconds
Cells = dict[tuple[int, int], dict[str, float]]
Results = dict[str, dict[int, Cells]]
Figure = Callable[[int, tuple[int, int], dict[str, float]], float]

LABELS = {
    "humming": "Humming",
    "machete": "Machete",
    "marlin": "Marlin",
    "cublas": "cuBLAS (dense)",
    "cutlass": "CUTLASS",
    "cutlass_w4a8": "CUTLASS",
    "deepgemm": "DeepGEMM",
    "scaled_mm": "`_scaled_mm`",
}
W4A16_PEERS = ("humming", "machete", "marlin", "cublas")


def _read(path: Path) -> Results:
    results: Results = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for case, microseconds, _ in sorted(records.read(path), key=lambda outcome: outcome.case.m):
        if microseconds is not None:
            results[case.format][case.m][case.n, case.k][case.peer] = microseconds
    return results


def _whole(format: str, by_m: dict[int, Cells]) -> dict[int, Cells]:
    """The values of M at which every entrant has a time for every shape: others would mislead."""
    return {
        m: {shape: cells[shape] for shape in SHAPES}
        for m, cells in by_m.items()
        if all(cells.get(shape, {}).keys() >= set(peers.entrants(format, m)) for shape in SHAPES)
    }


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


def _leads(results: Results) -> None:
    timed = {format: results[format] for format in peers.PEERS if format in results}
    batches = sorted({m for by_m in timed.values() for m in by_m})
    means, worst = {}, {}
    for format, by_m in timed.items():
        leads = {
            m: {shape: _lead(m, shape, cell) for shape, cell in cells.items()}
            for m, cells in _whole(format, by_m).items()
        }
        means[f"`{format}`"] = [
            geometric_mean(leads[m].values()) if m in leads else MISSING for m in batches
        ]
        if leads:
            m, (n, k) = min(product(leads, SHAPES), key=lambda cell: leads[cell[0]][cell[1]])
            lowest = [min(leads[m].values()) if m in leads else MISSING for m in batches]
            worst[f"`{format}`"] = [*lowest, f"{m} x {n} x {k}"]
    print_table("best peer / Precast, at M", batches, means)
    print_table("worst cell, at M", [*batches, "worst M x N x K"], worst)


def _floors(results: Results) -> None:
    def over_floor(format: str, m: int) -> float | str:
        cells = results[format].get(m, {})
        times = {shape: cells.get(shape, {}).get("precast") for shape in SHAPES}
        if None in times.values():
            return MISSING
        return geometric_mean(t / floor_microseconds(format, m, *s) for s, t in times.items())

    formats = [format for format in peers.PEERS if format in results]
    batches = sorted({m for format in formats for m in results[format]})
    rows = {f"`{format}`": [over_floor(format, m) for m in batches] for format in formats}
    print_table("Precast / floor, at M", batches, rows)


def _w4a16(plain: dict[int, Cells], half: dict[int, Cells]) -> None:
    rows = {f"{LABELS[p]} / Precast": _by_m(plain, _ratio(p, "precast")) for p in W4A16_PEERS}
    if half.keys() == plain.keys():
        rows["fp16 / bf16"] = _by_m(half, lambda m, s, c: c["precast"] / plain[m][s]["precast"])
    print_table("`w4a16`, at M", plain, rows)


def _cells(format: str, by_m: dict[int, Cells]) -> None:
    def describe(cell: dict[str, float]) -> str:
        ours = f"{cell['precast']:.4g}" if "precast" in cell else MISSING
        if cell.keys() <= {"precast"}:
            return ours
        time, name = _best_peer(cell)
        text = f"{ours} / {time:.4g} {LABELS.get(name, name).split()[0]}"
        return f"**{text}**" if time < cell.get("precast", 0) else text

    shapes = dict.fromkeys(shape for cells in by_m.values() for shape in cells)
    rows = {f"{n} x {k}": [describe(by_m[m].get((n, k), {})) for m in by_m] for n, k in shapes}
    print_table(f"`{format}`, N x K", (f"M = {m}" for m in by_m), rows)


def _portable(results: Results) -> None:
    lead, rows = _ratio("marlin", portable.OURS), {}
    for format, by_m in results.items():
        means, least = _by_m(by_m, lead), _by_m(by_m, lead, min)
        rows[f"`{format}`"] = [f"{a:.2f} ({b:.2f})" for a, b in zip(means, least, strict=True)]
    print_table("Marlin / portable (worst shape), at M", by_m, rows)


def _narrow(path: Path) -> None:
    times = {case: time for case, time, _ in records.read(path) if time is not None}
    batches = sorted({case.m for case in times if (case.n, case.k) != narrow.HEADLINE_SHAPE})

    def ratios(
        top: tuple[str, str], bottom: tuple[str, str], m: int, shapes: Iterable[tuple[int, int]]
    ) -> list[float]:
        """Empty if any of the times is missing."""
        pairs = [[times.get((*who, m, *shape)) for who in (top, bottom)] for shape in shapes]
        return [a / b for a, b in pairs] if all(map(all, pairs)) else []

    def step(narrower: str, wider: str, m: int) -> str:
        found = ratios(("precast", narrower), ("precast", wider), m, SHAPES)
        return f"{geometric_mean(found):.2f} ({max(found):.2f})" if found else MISSING

    steps = [pair for ladder in narrow.LADDERS for pair in pairwise(ladder)]
    rows = {f"`{a}` / `{b}`": [step(a, b, m) for m in batches] for a, b in steps}
    print_table("narrower / wider time (worst shape), at M", batches, rows)

    ours, dense = narrow.HEADLINE_ENTRANTS
    leads = [ratios(dense, ours, m, [narrow.HEADLINE_SHAPE]) for m in narrow.HEADLINE_BATCHES]
    headline = {"cuBLAS fp16 / `ternary_int8`": [lead[0] if lead else MISSING for lead in leads]}
    print_table("{} x {}, at M".format(*narrow.HEADLINE_SHAPE), narrow.HEADLINE_BATCHES, headline)

    def cost(*cell: object) -> str:
        given, made = (times.get((name, *cell)) for name in ("precast", "precast_quantizing"))
        return f"{made - given:+.1f} ({made / given:.2f})" if given and made else MISSING

    costs = {
        f"`{format}`, {n} x {k}": [cost(format, m, n, k) for m in batches]
        for format, (n, k) in product(narrow.QUANTIZING_FORMATS, narrow.QUANTIZING_SHAPES)
    }
    print_table("quantising x in the call, µs (and ratio), at M", batches, costs)


def _options(by_m: dict[int, Cells], rivals: dict[int, Cells]) -> None:
    invariant = _by_m(by_m, _ratio("precast_batch_invariant", "precast"))
    print_table("M", by_m, {"batch-invariant / default": invariant})
    small = {m: cells for m, cells in by_m.items() if m <= 64}
    behind = _ratio("precast_behind_ordinary", "precast_dependent_behind_ordinary")
    rows = {
        "ordinary / dependent, back to back": _by_m(small, _ratio("precast", "precast_dependent")),
        "ordinary / dependent, each behind an ordinary kernel": _by_m(small, behind),
    }
    if small.keys() <= rivals.keys():
        rows["best peer / dependent, back to back"] = _by_m(
            small, lambda m, s, c: _best_peer(rivals[m][s])[0] / c["precast_dependent"]
        )
    print_table("M", small, rows)


def _cliffs(by_m: dict[int, Cells]) -> None:
    rows = {}
    for n, k in next(iter(by_m.values())):
        times = {m: cells[n, k]["precast"] for m, cells in by_m.items()}
        worst = max((times[a] / times[b], a, b) for a in times for b in times if a < b)
        rows[f"{n} x {k}"] = worst
    print_table("N x K", ["worst time of a smaller M over a larger", "smaller M", "larger M"], rows)


def _plot(by_m: dict[int, Cells], path: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(8, 3.4), layout="constrained")
    axes = canvas.subplots()
    names = {"precast": "Precast"} | {name: LABELS[name] for name in W4A16_PEERS}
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


def _model(contenders: dict[str, dict[str, Any]]) -> None:
    measured = {name: figures for name, figures in contenders.items() if "failure" not in figures}
    labels = LABELS | {"precast": "Precast", "cublas": "bf16"}
    titles = {
        "weights_gib": "GPU memory of the weights, GiB",
        "process_gib": "GPU memory of the process at batch 64, GiB",
        "first_token_seconds": "Process start to first token, s",
        "torch_seconds": "of which importing torch and starting CUDA",
        "linear_seconds": "of which importing and loading the linear layers",
        "logit_error": "Relative error of the logits, at worst",
    }
    rows: dict[str, Sequence[object]] = {
        f"Tokens a second, batch {batch}": [
            round(figures["tokens_per_second"][batch]) for figures in measured.values()
        ]
        for batch in next(iter(measured.values()), {}).get("tokens_per_second", ())
    }
    rows |= {title: [f[key] for f in measured.values()] for key, title in titles.items()}
    print_table("Llama-3 8B", [labels[name] for name in measured], rows)
    for name in contenders.keys() - measured.keys():
        print(f"FAILED: {name}, the whole model: {contenders[name]['failure']}")


def engine_tables(engines: dict[str, dict[str, Any]]) -> None:
    timed = {job: figures for job, figures in engines.items() if "prefill_ms" in figures}
    first = next(iter(timed.values()), {"tokens_per_second": (), "prefill_ms": ()})
    header = [f"tokens/s, batch {batch}" for batch in first["tokens_per_second"]]
    header += [f"prefill of {length}, ms" for length in first["prefill_ms"]]
    rows = {
        job: [
            *map(round, figures["tokens_per_second"].values()),
            *(f"{milliseconds:.1f}" for milliseconds in figures["prefill_ms"].values()),
            f"{figures['loading_seconds']:.1f}" if "loading_seconds" in figures else "",
        ]
        for job, figures in timed.items()
    }
    print_table("Engine", [*header, "loading, s"], rows)
    for job, figures in engines.items():
        print(f"{job}: {figures.get('failure') or figures['error']}")


def _epilogues(results: Results) -> None:
    dense, gated = results["fp16"], results["w4a16_fp16"]
    lead, gain = _ratio("cublas", "precast"), _ratio("precast_apart", "precast")
    rows = {
        "fp16 with bias and GELU: cuBLAS and torch's GELU / Precast": _by_m(dense, lead),
        "the worst shape": _by_m(dense, lead, min),
        "`w4a16_fp16` with `silu(y) * up`: torch's two kernels after ours / fused": _by_m(
            gated, gain
        ),
    }
    print_table("M", dense, rows)


def _compiled_speeds(models: dict[str, Any], suffix: str, figure: str, title: str) -> None:
    """`suffix` picks the compilers' settings. Models that lack the figure are left out."""
    speeds, leads = {}, []
    for model, figures in models.items():
        names = ("eager", f"inductor{suffix}", f"precast{suffix}")
        for batch in (key for key in figures.get("eager", ()) if key.startswith("batch_")):
            eager, inductor, ours = (figures.get(name, {}).get(batch, {}) for name in names)
            if not all(figure in entry for entry in (eager, inductor, ours)):
                continue
            times = [entry[figure] for entry in (eager, inductor, ours)]
            leads.append(times[1] / times[2])
            speeds[f"{model}, {batch.replace('_', ' ')}"] = [
                *map(round, times),
                times[0] / times[2],
                leads[-1],
                f"{ours['error']:.1e} / {eager['error']:.1e}",
            ]
    if speeds:
        times_header = ["eager", "Inductor", "Precast", "eager / Precast", "Inductor / Precast"]
        print_table(title, [*times_header, "error: Precast / eager"], speeds)
        print(f"\nInductor / Precast, geometric mean: {geometric_mean(leads):.2f}")


def compiled_tables(models: dict[str, dict[str, dict[str, Any]]]) -> None:
    _compiled_speeds(models, "", "microseconds", "Defaults, microseconds")
    _compiled_speeds(models, "_frozen", "microseconds", "Frozen, microseconds")
    _compiled_speeds(models, "", "uncaptured_microseconds", "Defaults, without a CUDA graph")
    starts = {}
    for model, figures in models.items():
        if "dynamo" in figures:
            names = ("inductor", "precast", "dynamo")
            seconds = [figures[name]["first_call_seconds"] for name in names]
            share = f"{figures['precast']['flops_share']:.1%}"
            starts[model] = [*seconds, seconds[1] / seconds[0], share]
    print_table(
        "First call, s",
        ["Inductor", "Precast", "Dynamo alone", "Precast / Inductor", "FLOPs covered"],
        starts,
    )


def report(stem: Path, detailed_formats: Sequence[str] = ("w4a16",)) -> None:
    peers_path, narrow_path = Path(f"{stem}.csv"), Path(f"{stem}-narrow.csv")
    results = _read(peers_path)
    if results:
        _leads(results)
        _floors(results)
    if plain := _whole("w4a16", results.get("w4a16", {})):
        _w4a16(plain, _whole("w4a16_fp16", results.get("w4a16_fp16", {})))
        _plot(plain, Path(f"{stem}.svg"))
    for format in detailed_formats:
        if format in results:
            _cells(format, results[format])
    if beside_marlin := _read(Path(f"{stem}-portable.csv")):
        _portable(beside_marlin)
    if narrow_path.exists():
        _narrow(narrow_path)
    if options := _read(Path(f"{stem}-options.csv")):
        _options(options["w4a16"], plain)
    if decoder := _read(Path(f"{stem}-decoder.csv"))["w4a16"]:
        names = ("precast", "precast_dependent")
        rows = {name: [cells[0, 0][name] for cells in decoder.values()] for name in names}
        print_table("Decoder layer, microseconds at M", decoder, rows)
    if sweep := _read(Path(f"{stem}-sweep.csv")):
        _cliffs(sweep["w4a16"])
    if untuned := _read(Path(f"{stem}-untuned.csv"))["w4a16"]:
        loss = _ratio("precast", "precast_tuned")
        rows = {"modelled / tuned": _by_m(untuned, loss), "worst": _by_m(untuned, loss, max)}
        print_table("M", untuned, rows)
    if epilogues := _read(Path(f"{stem}-epilogues.csv")):
        _epilogues(epilogues)
    if (compiled := Path(f"{stem}-compiled.json")).exists():
        compiled_tables(json.loads(compiled.read_text())["models"])
    if (latency := Path(f"{stem}-latency.json")).exists():
        print("", latency.read_text(), sep="\n")
    if (model := Path(f"{stem}-model.json")).exists():
        _model(json.loads(model.read_text())["contenders"])
    if (engines := Path(f"{stem}-engines.json")).exists():
        engine_tables(json.loads(engines.read_text())["engines"])
    experts_report.report(stem)
    attention_report.report(stem)
    small_kernels_report.report(stem)
    print_failures(records.read(peers_path) + records.read(narrow_path))


if __name__ == "__main__":
    report(Path(sys.argv[1]).with_suffix(""), sys.argv[2:] or ["w4a16"])
