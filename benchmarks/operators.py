"""The example `rms_norm` against Inductor's on the GPU, and against `F.linear` on the host.

It needs the pack of examples/kernels/catalog.toml, tuned for this GPU and installed.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import precast
import precast.torch
import timing
from latency import eager_microseconds
from operands import WrongResultError

WIDTH, ROWS, EPS = 4096, (1, 64, 4096), 1e-6
TOLERANCES = {"float16": 2**-9, "bfloat16": 2**-6}  # those of docs/kernels.md
MOST_COPIES = 256  # of x. So a single row stays in L2, as it does between a model's layers
ROUNDS, HOST_SAMPLES = 9, 41
LAUNCH_MICROSECONDS, BYTES_PER_MICROSECOND = 2, 2.5e6  # only to choose the graphs' lengths

Norm = Callable[[Tensor, Tensor], Tensor]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """The arithmetic of examples/kernels/rms_norm.py."""
    wide = x.float()
    scale = torch.rsqrt((wide * wide).sum(-1, keepdim=True) / WIDTH + EPS)
    return (wide * scale * weight.float()).to(x.dtype)


def _random(dtype: str, *shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))


def _check(name: str, norm: Norm, x: Tensor, weight: Tensor) -> None:
    wide = x.double()
    exact = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS) * weight.double()
    tolerance = TOLERANCES[str(x.dtype).removeprefix("torch.")]
    slack = tolerance * (exact.abs() + exact.square().mean().sqrt())
    y = norm(x, weight)
    if wrong := int((~((y.double() - exact).abs() <= slack)).sum()):
        raise WrongResultError(f"{name} has {wrong} wrong elements at {len(x)} rows")
    y.fill_(torch.nan)  # the next result may reuse this memory


def _gpu_times(rows: int, dtype: str) -> dict[str, Any]:
    ours = precast.operator("rms_norm")
    norms: dict[str, Norm] = {
        "precast": functools.partial(ours, eps=EPS),
        "inductor": torch.compile(rms_norm, fullgraph=True, dynamic=False),
    }
    weight, first = _random(dtype, WIDTH), _random(dtype, rows, WIDTH)
    copies = min(timing.copies_for_cold_l2(first.nbytes), MOST_COPIES)
    inputs = [_random(dtype, rows, WIDTH) for _ in range(copies)]
    for name, norm in norms.items():
        _check(name, norm, first, weight)
    # A second entry of the same kernel shows how large a difference is only noise.
    norms["precast_again"] = norms["precast"]
    calls = {
        name: [functools.partial(norm, x, weight) for x in inputs] for name, norm in norms.items()
    }
    rough = LAUNCH_MICROSECONDS + 2 * first.nbytes / BYTES_PER_MICROSECOND
    times = timing.race(calls, rough, ROUNDS)
    return {
        "rows": rows,
        "copies_of_x": copies,
        "microseconds": times,
        "inductor_over_precast": times["inductor"] / times["precast"],
        "choice": dataclasses.asdict(ours.explain(first, weight, eps=EPS)),
    }


def _host_times(dtype: str) -> dict[str, float]:
    x, weight, dense = (_random(dtype, *shape) for shape in ((1, WIDTH), (WIDTH,), (WIDTH, WIDTH)))
    norms: dict[str, Norm] = {
        "precast.operator": precast.operator("rms_norm"),
        "precast.torch.operator": precast.torch.operator("rms_norm"),
    }
    for name, norm in norms.items():
        _check(name, norm, x, weight)
    calls = {name: functools.partial(norm, x, weight) for name, norm in norms.items()}
    calls["F.linear"] = functools.partial(torch.nn.functional.linear, x, dense)
    samples = [
        {name: eager_microseconds(call) for name, call in calls.items()}
        for _ in range(HOST_SAMPLES)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}


@torch.no_grad()
def measure(dtype: str) -> dict[str, Any]:
    timing.start()
    return {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "precast": precast.__version__,
        "dtype": dtype,
        "width": WIDTH,
        # First, since Inductor's compilers would compete for the host.
        "host_microseconds": _host_times(dtype),
        "gpu": [_gpu_times(rows, dtype) for rows in ROWS],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--dtype", choices=TOLERANCES, default="bfloat16")
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(measure(options.dtype), indent=2)
    print(text)
    options.output.write_text(text + "\n")


if __name__ == "__main__":
    main()
