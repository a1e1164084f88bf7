"""The tables of the experts' results."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from statistics import geometric_mean

import records
from experts.cases import FLOOR, LAYERS, LOADS, PEERS, Load, load_of, surveyed_winner
from printing import MISSING, print_failures, print_table
from records import ExpertsCase

Cell = tuple[str, str, Load]  # format, layer and load
Times = dict[Cell, dict[str, float]]
Figures = dict[Cell, float]

LABELS = {
    "humming": "H",
    "humming_grouped": "G",
    "triton": "T",
    "triton_kernels": "K",
    "deepgemm": "D",
    "marlin": "M",
}


def _read(path: Path) -> Times:
    times: Times = defaultdict(dict)
    for case, microseconds, _ in records.read(path, ExpertsCase):
        if microseconds is not None:
            times[case.format, case.layer, load_of(case)][case.peer] = microseconds
    return dict(times)


def _best_peer(cell: Cell, times: dict[str, float]) -> str | None:
    """None unless the survey's fastest peer has a time, since a lead over others would mislead."""
    format, layer, load = cell
    peers = [peer for peer in PEERS[format] if peer in times]
    if surveyed_winner(format, layer, load) not in peers:
        return None
    return min(peers, key=times.__getitem__)


def _ratios(results: Times, slower: str, faster: str) -> Figures:
    return {
        cell: times[slower] / times[faster]
        for cell, times in results.items()
        if slower in times and faster in times
    }


def _over_layers(
    figures: Figures,
    format: str,
    summary: Callable[[list[float]], float] = geometric_mean,
    layers: Collection[str] = LAYERS,
    loads: Sequence[Load] = LOADS,
) -> list[float | str]:
    """For each load, the summary of the layers' figures, if every layer has one."""
    columns = ([figures.get((format, layer, load)) for layer in layers] for load in loads)
    return [MISSING if None in column else summary(column) for column in columns]


def _leads(results: Times, formats: Sequence[str]) -> None:
    leads = {
        cell: times[peer] / times["precast"]
        for cell, times in results.items()
        if "precast" in times and (peer := _best_peer(cell, times))
    }
    means, worst = {}, {}
    for format in formats:
        if cells := [cell for cell in leads if cell[0] == format]:
            _, layer, load = min(cells, key=leads.__getitem__)
            means[f"`{format}`"] = _over_layers(leads, format)
            worst[f"`{format}`"] = [*_over_layers(leads, format, min), f"{layer} at {load}"]
    if leads:
        print_table("Experts: best peer / Precast, at tokens", LOADS, means)
        print_table("worst layer, at tokens", [*LOADS, "worst cell"], worst)


def _cells(results: Times, formats: Sequence[str]) -> None:
    def describe(cell: Cell) -> str:
        times = results.get(cell, {})
        ours = f"{times['precast']:.4g}" if "precast" in times else MISSING
        if (peer := _best_peer(cell, times)) is None:
            return ours
        text = f"{ours} / {times[peer]:.4g} {LABELS[peer]}"
        return f"**{text}**" if times[peer] < times.get("precast", 0) else text

    rows = {
        f"`{format}`, {layer}": [describe((format, layer, load)) for load in LOADS]
        for format in formats
        for layer in LAYERS
    }
    print_table("µs of Precast / the best peer, at tokens", LOADS, rows)


def _races(results: Times) -> None:
    formats = [format for format in PEERS if any(cell[0] == format for cell in results)]
    _leads(results, formats)
    over_floor = _ratios(results, "precast", FLOOR)
    rows = {f"`{format}`": _over_layers(over_floor, format) for format in formats}
    print_table("Experts: Precast / floor, at tokens", LOADS, rows)
    _cells(results, formats)


def _loss(results: Times, slower: str, faster: str, title: str) -> None:
    layers = dict.fromkeys(layer for _, layer, _ in results)
    loads = list(dict.fromkeys(load for _, _, load in results))
    ratios = _ratios(results, slower, faster)
    rows = {
        name: _over_layers(ratios, "w4a16", summary, layers, loads)
        for name, summary in ((title, geometric_mean), ("worst", max))
    }
    header = [load if load.routing == "skewed" else load.tokens for load in loads]
    print_table("Experts of `w4a16`, at tokens", header, rows)


def _latency(figures: dict[str, float]) -> None:
    rows = {
        f"`{format}`": [
            f"{figures.pop(f'prepared_over_portable_{format}_{layer}'):.3f}" for layer in LAYERS
        ]
        for format in PEERS
    }
    print_table("Experts: prepared bytes / codes and scales", LAYERS, rows)
    print("", json.dumps(figures, indent=2), sep="\n")


def report(stem: Path) -> None:
    races_path, options_path = Path(f"{stem}-experts.csv"), Path(f"{stem}-experts-options.csv")
    if results := _read(races_path):
        _races(results)
    if options := _read(options_path):
        _loss(options, "precast_batch_invariant", "precast", "batch-invariant / default")
    if untuned := _read(Path(f"{stem}-experts-untuned.csv")):
        _loss(untuned, "precast", "precast_tuned", "modelled / fastest variant")
    if (latency := Path(f"{stem}-experts-latency.json")).exists():
        _latency(json.loads(latency.read_text()))
    print_failures(records.read(races_path, ExpertsCase) + records.read(options_path, ExpertsCase))
