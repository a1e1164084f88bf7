"""Model files against AOTInductor and eager PyTorch, each in a CUDA graph, in float16.

    python benchmarks/exported.py pack FOLDER          # needs precast-build, but no GPU
    python benchmarks/exported.py race FOLDER -o results.json

`pack` writes FOLDER/catalog.toml and FOLDER/models.pack, which hold no weights. `race` makes the
weights from their seed, so it needs the same versions of torch and transformers, and generator/
on its path, but no TVM. It first prepares all the models side by side, and then times them in turn.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

import exported_models as models
import precast
from precast._survey import lower_file
from precast_build.commands.compiling.assembly import assemble
from precast_build.spec.model_graph import CATALOG_FILE, CUDA

ARCHITECTURE, PACK = "sm_90a", "models.pack"
ROUNDS = 7
# Prints the seconds from a process that has started CUDA to its first result.
FIRST_RESULT = """
import ctypes, sys, time
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
start = time.perf_counter()
import numpy, precast
precast.load_model(sys.argv[1], "cuda:0")(*numpy.load(sys.argv[2]).values())
print(time.perf_counter() - start)
"""


def lower(name: str, batch: int, folder: Path) -> Path:
    """Both compilers get a program of fixed sizes."""
    (own := folder / f"{name}-{batch}").mkdir()
    program = torch.export.export(models.build(name), models.inputs(name, batch))
    torch.export.save(program, path := own / "model.pt2")
    if refused := lower_file(path, {}, [ARCHITECTURE], own)["refused"]:
        raise RuntimeError(f"{name} cannot be compiled: {refused}")
    path.unlink()
    return own


def make_pack(arguments: argparse.Namespace) -> None:
    tables: dict[str, None] = {}
    for name, batch in _cases(arguments):
        with tempfile.TemporaryDirectory() as folder:
            text = (lower(name, batch, Path(folder)) / CATALOG_FILE).read_text()
        head, *own = re.split(r"\n+(?=\[\[operator\]\])", text.strip())
        tables |= dict.fromkeys(own)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    (catalog := arguments.folder / CATALOG_FILE).write_text("\n\n".join([head, *tables]) + "\n")
    command = ["-m", "precast_build", "build", catalog, "-o", arguments.folder / PACK]
    subprocess.run([sys.executable, *command], check=True)


def prepare_precast(name: str, batch: int, folder: Path, pack: Path) -> Path:
    own = lower(name, batch, folder)
    assemble(own, pack.read_bytes(), (), [[CUDA]], path := own / "model.precast")
    return path


def prepare_inductor(name: str, batch: int, folder: Path, _: Path) -> str:
    inputs = tuple(x.cuda() for x in models.inputs(name, batch))
    program = torch.export.export(models.build(name).cuda(), inputs)
    path = str(folder / f"{name}-{batch}.pt2")
    with torch.no_grad():
        return torch._inductor.aoti_compile_and_package(program, package_path=path)


def _captured(run: Callable[..., Any], inputs: Any) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    for _ in range(2):
        run(*inputs)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        result = run(*inputs)
    result.fill_(torch.nan)
    graph.replay()
    return graph, result


def _first_result(name: str, batch: int, path: Path) -> float:
    import numpy as np

    np.savez(saved := path.with_suffix(".npz"), *(x.numpy() for x in models.inputs(name, batch)))
    return float(subprocess.check_output([sys.executable, "-c", FIRST_RESULT, path, saved]))


def measure(name: str, batch: int, ours: Path, theirs: str | None) -> dict[str, Any]:
    import timing

    inputs = [x.cuda() for x in models.inputs(name, batch)]
    exact_inputs = [x.cuda() for x in models.inputs(name, batch, torch.float32)]
    exact = models.build(name).cuda().float()(*exact_inputs)
    contenders = {"eager": models.build(name).cuda(), "precast": precast.load_model(ours, "cuda:0")}
    if theirs:
        contenders["inductor"] = torch._inductor.aoti_load_package(theirs, run_single_threaded=True)
    graphs = {key: _captured(run, inputs) for key, run in contenders.items()}
    errors = {key: float((y - exact).norm() / exact.norm()) for key, (_, y) in graphs.items()}
    if not errors["precast"] <= 2 * errors["eager"]:
        raise RuntimeError(f"{name} at batch {batch} is wrong: its errors are {errors}")
    rounds = [{key: timing.replay_time(g) for key, (g, _) in graphs.items()} for _ in range(ROUNDS)]
    return {
        "model": name,
        "batch": batch,
        "microseconds": {key: statistics.median(row[key] for row in rounds) for key in graphs},
        "errors": errors,
        "first_result_seconds": _first_result(name, batch, ours),
    }


@torch.no_grad()
def race(arguments: argparse.Namespace) -> None:
    import timing
    from model import compile_bytecode

    cases, rows = _cases(arguments), []
    steps = [prepare_precast] + [prepare_inductor] * (not arguments.without_inductor)
    compile_bytecode("precast", "torch", "triton", "sympy", "transformers")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # since the jobs share the cores
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            places = Path(folder), arguments.folder / PACK
            jobs = {case: [pool.submit(step, *case, *places) for step in steps] for case in cases}
            for job in as_completed(job for own in jobs.values() for job in own):
                print("Prepared", job.result(), flush=True)
        timing.start()
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        for case, own in jobs.items():
            ours, theirs, *_ = *(job.result() for job in own), None
            rows.append(measure(*case, ours, theirs))
            print(rows[-1], flush=True)
            arguments.output.write_text(json.dumps(rows, indent=1) + "\n")
    if not arguments.without_inductor:
        ratios = [row["microseconds"]["inductor"] / row["microseconds"]["precast"] for row in rows]
        mean = math.prod(ratios) ** (1 / len(ratios))
        print(f"AOTInductor's time over Precast's: {mean:.2f}, and at least {min(ratios):.2f}")


def _cases(arguments: argparse.Namespace) -> list[tuple[str, int]]:
    return [(name, batch) for name in arguments.models for batch in arguments.batches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("step", choices=("pack", "race"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=models.BATCHES)
    parser.add_argument(
        "--without-inductor", action="store_true", help="which compiles for minutes"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("exported.json"))
    arguments = parser.parse_args()
    (make_pack if arguments.step == "pack" else race)(arguments)


if __name__ == "__main__":
    main()
