"""One contender's process: from its start to the first token, and then decoding.

python model_worker.py CONTENDER FOLDER START_TIME first-token|decode, which prints JSON last.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

from model_linears import LINEARS
from model_llama import BATCHES, DEVICE, LAYERS, Block, Generation, Llama

STEPS, ROUNDS = 128, 3
# Rounding alone moves these logits by a few percent, and one wrong layer by about 100%.
TOLERANCE = 0.15


def _mapped(path: Path) -> Any:
    return torch.load(path, mmap=True)


def _load_blocks(contender: str, folder: Path) -> list[Block]:
    """Every layer maps the file anew, and so faults its pages in as a whole checkpoint would."""
    make = LINEARS[contender]
    return [Block(*map(make, _mapped(folder / "block.pt"))) for _ in range(LAYERS)]


def _checked_error(logits: torch.Tensor, expected: torch.Tensor) -> float:
    expected = expected.to(DEVICE).float()
    error = ((logits.float() - expected).norm() / expected.norm()).item()
    if not error < TOLERANCE:
        raise SystemExit(f"the relative error of the logits is {error:.2f}")
    return error


def _decode(generation: Generation, expected: torch.Tensor) -> tuple[float, float]:
    """The seconds of a step in a CUDA graph, and the error of the first."""
    generation.step()  # which loads, or compiles, the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = generation.step()
    generation.rewind()
    graph.replay()
    error, seconds = _checked_error(logits, expected), []
    for _ in range(ROUNDS):
        generation.rewind()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            graph.replay()
        torch.cuda.synchronize()
        seconds.append((time.perf_counter() - start) / STEPS)
    return statistics.median(seconds), error


@torch.no_grad()
def run(contender: str, folder: Path, start: float, decodes: bool) -> dict[str, Any]:
    torch.zeros(1, device=DEVICE).item()
    torch_ready = time.time()
    blocks = _load_blocks(contender, folder)
    torch.cuda.synchronize()
    blocks_ready = time.time()
    model = Llama(blocks, _mapped(folder / "embedding.pt"))
    weight_bytes = torch.cuda.memory_allocated()
    logits, cache = model.prefill()
    logits.argmax().item()
    figures: dict[str, Any] = {
        "first_token_seconds": time.time() - start,
        "torch_seconds": torch_ready - start,
        "linear_seconds": blocks_ready - torch_ready,
    }
    expected = _mapped(folder / "expected.pt")
    errors, speeds = [_checked_error(logits, expected["prefill"])], {}
    if not decodes:
        return figures
    for batch in BATCHES:
        generation = Generation(model, cache, batch)
        seconds, error = _decode(generation, expected[batch])
        speeds[batch] = batch / seconds
        errors.append(error)
    torch.cuda.empty_cache()
    return figures | {
        "tokens_per_second": speeds,
        "logit_error": max(errors),
        "weights_gib": weight_bytes / 2**30,
        "free_bytes": torch.cuda.mem_get_info()[0],
    }


if __name__ == "__main__":
    name, where, started, task = sys.argv[1:]
    print("\n" + json.dumps(run(name, Path(where), float(started), task == "decode")), flush=True)
