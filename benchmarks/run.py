"""Benchmarks the installed wheel, writes benchmarks/results/, and prints the docs' tables."""

from __future__ import annotations

import argparse
import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path

import torch

import latency
import options
import peers
import report
import timing
import untuned
from operands import FORMATS

COLUMNS = ["peer", "format", "M", "N", "K", "microseconds", "card"]
PARTS = ["peers", "options", "decoder", "sweep", "untuned", "latency"]


def _write(path: Path, rows: Iterable[dict[str, object]], card: str) -> None:
    rounded = [row | {"microseconds": f"{row['microseconds']:.2f}", "card": card} for row in rows]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rounded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--m", nargs="+", type=int, default=peers.BATCHES)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()

    card = torch.cuda.get_device_name()
    stem = arguments.output / re.sub(r"[^a-z0-9]+", "-", card.lower())
    arguments.output.mkdir(parents=True, exist_ok=True)
    timing.start()
    tables = {
        "options": options.measure_options,
        "decoder": options.measure_decoder_layer,
        "sweep": options.measure_sweep,
        "untuned": untuned.measure,
    }
    for part in arguments.parts:
        print(f"measuring: {part}", flush=True)
        if part == "peers":
            peers.fill_compiler_caches(arguments.formats, arguments.m)
            _write(Path(f"{stem}.csv"), peers.measure(arguments.formats, arguments.m), card)
        elif part == "latency":
            figures = {name: round(value, 4) for name, value in latency.measure().items()}
            text = json.dumps({"card": card} | figures, indent=2)
            Path(f"{stem}-latency.json").write_text(text + "\n")
        else:
            _write(Path(f"{stem}-{part}.csv"), tables[part](), card)
    report.report(stem)


if __name__ == "__main__":
    main()
