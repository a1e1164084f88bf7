"""Benchmarks the installed wheel, adds to benchmarks/results/, and prints the docs' tables.

A new timing replaces the earlier one of the same contender, format and size. Other rows stay.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import time
import traceback
from pathlib import Path

import torch

import epilogues
import latency
import model
import narrow
import options
import peers
import portable
import precompile
import records
import report
import small_kernels
import supervisor
import timing
import untuned
from attention import cases as attention_cases
from attention import races as attention_races
from engines import supervisor as engine_runs
from experts import cases as expert_cases
from experts import latency as expert_latency
from experts import options as expert_options
from experts import races as expert_races
from experts import untuned as expert_untuned
from formats import BATCHES, FORMATS, SHAPES
from heats import CONTENDERS, Heat

RACES = {"peers": peers.heats, "narrow": narrow.heats, "portable": portable.heats}
STUDIES = {
    "options": options.measure_options,
    "decoder": options.measure_decoder_layer,
    "sweep": options.measure_sweep,
    "untuned": untuned.measure,
    "epilogues": epilogues.measure,
}
EXPERT_STUDIES = {
    "experts-options": expert_options.measure,
    "experts-untuned": expert_untuned.measure,
}
LATENCIES = {"latency": latency.measure, "experts-latency": expert_latency.measure}
USUAL_PARTS = ["compile", "peers", "narrow", *STUDIES, "latency", "model"]
PARTS = [*USUAL_PARTS, "compiled", "engines", "experts", *EXPERT_STUDIES, "experts-latency"]
PARTS += ["attention", "small-kernels", "portable"]


def _shape(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=USUAL_PARTS,
        help="`compile` fills the peers' caches on every core; without them `peers` is very slow. "
        "`compiled`, `portable`, `engines`, `attention`, `small-kernels` and the experts' parts "
        "run only when named: the first two need a wheel of their own catalog, and the third a "
        "whole vLLM 0.35",
    )
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument(
        "--engines",
        nargs="+",
        default=engine_runs.USUAL_JOBS,
        metavar="SIZE:FORMAT:KERNELS",
        help="for the part engines, such as 8b:gptq:precast",
    )
    races = parser.add_argument_group("for the parts compile, peers, narrow and portable")
    races.add_argument(
        "--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="for `experts` too"
    )
    races.add_argument(
        "--peers", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="for `model` too"
    )
    races.add_argument("--shapes", nargs="+", type=_shape, default=SHAPES, metavar="NxK")
    races.add_argument("--m", nargs="+", type=int, default=BATCHES)
    _add_expert_arguments(parser)
    _add_attention_arguments(parser)
    return parser.parse_args()


def _add_expert_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for the part experts")
    contenders, layers = expert_cases.USUAL_CONTENDERS, list(expert_cases.LAYERS)
    group.add_argument(
        "--expert-peers", nargs="+", choices=[*contenders, "marlin"], default=contenders
    )
    group.add_argument("--layers", nargs="+", choices=layers, default=layers)
    group.add_argument(
        "--within",
        type=float,
        default=math.inf,
        metavar="PERCENT",
        help="a peer skips the cells in which experts/survey.csv has it further behind the best",
    )
    group.add_argument(
        "--compiling-seconds",
        type=float,
        default=1800,
        metavar="SECONDS",
        help="a case whose kernels are not compiled by then fails; likely winners compile first. "
        "For `attention` too",
    )


def _add_attention_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for the part attention")
    contenders, workloads = attention_cases.CONTENDERS, list(attention_cases.WORKLOADS)
    group.add_argument("--attention-peers", nargs="+", choices=contenders, default=contenders)
    group.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)


def _race_attention(arguments: argparse.Namespace, path: Path, card: str) -> int:
    heats = attention_cases.heats(arguments.attention_peers, arguments.workloads)
    outcomes = attention_races.measure(heats, arguments.compiling_seconds)
    return records.merge(path, outcomes, card, records.AttentionCase)


def _race_experts(arguments: argparse.Namespace, path: Path, card: str) -> int:
    heats = expert_cases.heats(
        arguments.expert_peers, arguments.formats, arguments.layers, arguments.within
    )
    outcomes = expert_races.measure(heats, arguments.compiling_seconds)
    return records.merge(path, outcomes, card, records.ExpertsCase)


def _chosen_heats(race: str, arguments: argparse.Namespace) -> list[Heat]:
    heats = (
        [c for c in heat if c.format in arguments.formats and c.peer in arguments.peers]
        for heat in RACES[race](arguments.shapes, arguments.m)
    )
    return [heat for heat in heats if heat]


def _run_part(part: str, arguments: argparse.Namespace, stem: Path, card: str) -> int:
    """Returns the number of failures."""
    path = Path(f"{stem}.csv" if part == "peers" else f"{stem}-{part}.csv")
    if part == "compile":
        return precompile.fill_caches(_chosen_heats("peers", arguments))
    if part in RACES:
        return records.merge(path, supervisor.measure(_chosen_heats(part, arguments)), card)
    if part == "model":
        return model.measure(arguments.peers, path.with_suffix(".json"), card)
    if part == "compiled":
        import compiled  # only this part needs transformers

        return compiled.measure(path.with_suffix(".json"), card)
    if part == "engines":
        return engine_runs.measure(arguments.engines, path.with_suffix(".json"), card)
    if part == "experts":
        return _race_experts(arguments, path, card)
    if part == "attention":
        return _race_attention(arguments, path, card)
    timing.start()
    if part in STUDIES:
        return records.merge(path, STUDIES[part](), card)
    if part == "small-kernels":
        return records.merge(path, small_kernels.measure(), card, records.StepCase)
    if part in EXPERT_STUDIES:
        return records.merge(path, EXPERT_STUDIES[part](), card, records.ExpertsCase)
    figures = {name: round(value, 4) for name, value in LATENCIES[part]().items()}
    path.with_suffix(".json").write_text(json.dumps({"card": card} | figures, indent=2) + "\n")
    return 0


def main() -> None:
    arguments = _arguments()
    card = torch.cuda.get_device_name()
    stem = arguments.output / re.sub(r"[^a-z0-9]+", "-", card.lower())
    arguments.output.mkdir(parents=True, exist_ok=True)
    endings, failed = [], False
    for part in arguments.parts:
        start = time.perf_counter()
        try:
            failures = _run_part(part, arguments, stem, card)
            trouble = f", FAILED in {failures} cases" if failures else ""
        except Exception as error:
            traceback.print_exc()
            trouble = f", FAILED with {error!r:.300}"
        failed |= bool(trouble)
        endings.append(f"{part}: {time.perf_counter() - start:.0f} s{trouble}")
        print(endings[-1], flush=True)
    if arguments.parts != ["compile"]:
        report.report(stem)
        print("", *endings, sep="\n")
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
