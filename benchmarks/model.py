"""A whole Llama-3 8B in which only the linear layers change: speed, memory and cold start.

Each contender runs alone, in a new process with empty caches. All load the same random weights
from files that the operating system has cached. The decoder layers have equal values, so that one
layer's file serves them all, but each has GPU memory of its own.
"""

from __future__ import annotations

import compileall
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from formats import FORMATS, LLAMA_3_8B
from model_linears import LINEARS, Stored, cublas
from model_llama import BATCHES, DEVICE, LAYERS, VOCABULARY, WIDTH, Block, Generation, Llama
from rounding import BF16, pack_bits, quantize_weight

# These two start within a second of each other, so they take turns, and the median counts.
CLOSE_STARTERS, STARTS = ("marlin", "precast"), 3
LONGEST_SECONDS = 120
_START_FIGURES = ("first_token_seconds", "torch_seconds", "linear_seconds")
CACHES = (
    *("HOME", "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "HUMMING_CACHE_DIR", "HUMMING_TMP_DIR"),
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
)

Figures = dict[str, Any]


def _random_layer(n: int, k: int) -> Stored:
    codes, scales, _ = quantize_weight(FORMATS["w4a16"], 0.02 * torch.randn(n, k, device=DEVICE))
    values = (codes.unflatten(1, (scales.shape[1], -1)).float() - 8) * scales[..., None]
    return {
        "packed": pack_bits(codes, 4).cpu(),
        "scales": scales.to(BF16).cpu(),
        "dense": values.flatten(1).to(BF16).cpu(),
    }


@torch.no_grad()
def _write_files(folder: Path) -> None:
    """Finding the expected logits also brings torch's libraries into the system's file cache."""
    torch.manual_seed(0)
    layers = [_random_layer(n, k) for n, k in LLAMA_3_8B]
    embedding = torch.randn(VOCABULARY, WIDTH, device=DEVICE, dtype=BF16)
    model = Llama([Block(*map(cublas, layers))] * LAYERS, embedding)
    logits, cache = model.prefill()
    expected = {batch: Generation(model, cache, batch).step().cpu() for batch in BATCHES}
    torch.save(expected | {"prefill": logits.cpu()}, folder / "expected.pt")
    torch.save(layers, folder / "block.pt")
    torch.save(embedding.cpu(), folder / "embedding.pt")


def compile_bytecode(*packages: str) -> None:
    """As an ordinary `pip install` does."""
    for name in packages:
        if package := importlib.util.find_spec(name):
            compileall.compile_dir(package.submodule_search_locations[0], quiet=2, workers=0)


def _run_worker(contender: str, folder: Path, task: str) -> Figures:
    free_before = torch.cuda.mem_get_info()[0]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        command = [sys.executable, Path(__file__).with_name("model_worker.py"), contender, folder]
        # Files, since a compiler that outlives the worker would hold a pipe open.
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            try:
                subprocess.run(
                    [*command, repr(time.time()), task],
                    env=os.environ | dict.fromkeys(CACHES, home),
                    stdout=output,
                    stderr=errors,
                    timeout=LONGEST_SECONDS,
                    check=True,
                )
            except subprocess.SubprocessError as error:
                errors.seek(0)
                print(message := errors.read()[-3000:], flush=True)
                return {"failure": (message.strip().splitlines() or [str(error)])[-1]}
            output.seek(0)
            figures: Figures = json.loads([line for line in output if line.startswith("{")][-1])
    if "free_bytes" in figures:
        figures["process_gib"] = (free_before - figures.pop("free_bytes")) / 2**30
    print(contender, figures, flush=True)
    return figures


def _summary(runs: list[Figures]) -> Figures:
    if failures := [run for run in runs if "failure" in run]:
        return failures[0]
    medians = {key: statistics.median(run[key] for run in runs) for key in _START_FIGURES}
    return runs[0] | medians | {"each_start_seconds": [run["first_token_seconds"] for run in runs]}


def measure(chosen: Collection[str], path: Path, card: str) -> int:
    """Replaces those contenders' figures in `path`, and returns how many of them failed."""
    names = [name for name in LINEARS if name in chosen]
    close = [name for name in names if name in CLOSE_STARTERS]
    turns = [(name, "decode") for name in close]
    turns += [(name, "first-token") for name in close * (STARTS - 1)]
    turns += [(name, "decode") for name in names if name not in close]
    results = json.loads(path.read_text())["contenders"] if path.exists() else {}
    runs: dict[str, list[Figures]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        _write_files(Path(folder))
        compile_bytecode("precast", "humming")
        torch.cuda.empty_cache()
        os.sync()  # so that writing the files back disturbs nobody
        for name, task in turns:
            if not any("failure" in run for run in runs[name]):
                runs[name].append(_run_worker(name, Path(folder), task))
            results[name] = _summary(runs[name])
            ordered = {name: results[name] for name in LINEARS if name in results}
            rounded = json.loads(
                json.dumps(ordered), parse_float=lambda text: round(float(text), 3)
            )
            path.write_text(json.dumps({"card": card, "contenders": rounded}, indent=2) + "\n")
    return sum("failure" in results[name] for name in names)
