"""Checks three published models as model files, and times them beside eager and ONNX Runtime.

    python benchmarks/cpu/exported.py --threads 1 -o results.csv

It needs torch, transformers, onnx, onnxruntime and precast-build. All run in float32.
"""

from __future__ import annotations

import argparse
import copy
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MODELS = {
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
}
ROUNDS = {1: 7, 32: 2}  # for each batch
TOKENS = 128
SETTLING_SECONDS = 0.05  # in which the last contender's threads stop spinning


def inputs_of(name: str, batch: int) -> tuple[Any, ...]:
    import torch

    torch.manual_seed(batch)
    if MODELS[name] != "AutoModel":
        return (torch.randn(batch, 3, 224, 224),)
    lengths = torch.randint(TOKENS // 2, TOKENS, (batch, 1))
    return torch.randint(1000, 30000, (batch, TOKENS)), (torch.arange(TOKENS) < lengths).long()


def load(name: str) -> Any:
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(transformers, MODELS[name]).from_pretrained(name)

        def forward(self, *inputs: Any) -> Any:
            return self.model(*inputs)[0]

    return FirstOutput().eval().requires_grad_(False)


def with_precast(model: Any, inputs: tuple[Any, ...], folder: Path) -> Callable[..., Any]:
    import torch

    import precast

    batch = torch.export.Dim("batch", max=max(ROUNDS))
    shapes = (tuple({0: batch} for _ in inputs),)
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=shapes), folder / "m.pt2")
    command = ["compile", folder / "m.pt2", "-o", folder / "m.precast", "--architecture", "cpu"]
    subprocess.run([sys.executable, "-m", "precast_build", *command], check=True)
    return precast.load_model(folder / "m.precast", "cpu")


def with_onnxruntime(
    model: Any, inputs: tuple[Any, ...], folder: Path, threads: int
) -> Callable[..., Any]:
    import onnxruntime
    import torch

    names, path = [f"input{number}" for number in range(len(inputs))], str(folder / "m.onnx")
    axes = {name: {0: "batch"} for name in names}
    torch.onnx.export(model, inputs, path, input_names=names, dynamic_axes=axes, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda *given: session.run(None, dict(zip(names, given, strict=True)))[0]


def measure(name: str, threads: int) -> Iterator[dict[str, Any]]:
    """The error is against float64, on the first input of the batch."""
    import torch

    model, example = load(name), inputs_of(name, 2)
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    contenders = {"eager": lambda *given: model(*map(torch.from_numpy, given))}
    if "resnet" in name:
        contenders["eager, channels last"] = lambda *given: last(*map(torch.from_numpy, given))
    with tempfile.TemporaryDirectory() as folder:
        contenders["Precast"] = with_precast(model, example, Path(folder))
        contenders["ONNX Runtime"] = with_onnxruntime(model, example, Path(folder), threads)
    # One thread's own time leaves out whatever else the machine does.
    clock = time.process_time if threads == 1 else time.perf_counter
    for batch, rounds in ROUNDS.items():
        inputs = inputs_of(name, batch)
        first = (x[:1].double() if x.is_floating_point() else x[:1] for x in inputs)
        exact = copy.deepcopy(model).double()(*first)
        times: dict[str, list[float]] = {key: [] for key in contenders}
        errors = {}
        for _ in range(rounds):
            for key, run in contenders.items():
                time.sleep(SETTLING_SECONDS)
                start = clock()
                result = run(*(x.numpy() for x in inputs))
                times[key].append(clock() - start)
                errors[key] = (torch.as_tensor(result)[:1] - exact).norm() / exact.norm()
        for key in contenders:
            yield {"model": name, "threads": threads, "batch": batch, "contender": key} | {
                "milliseconds": round(statistics.median_low(times[key]) * 1e3, 1),
                "error": f"{errors[key]:.1e}",
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("-o", "--output", type=Path)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)  # before torch and Precast read it
    rows = []
    for name in arguments.models:
        for row in measure(name, arguments.threads):
            print(*row.values(), sep=", ", flush=True)
            rows.append(row)
    if arguments.output:
        with arguments.output.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
