"""One way of running one model, in a process of its own. compiled.py calls these in turn."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field

import numpy as np
import torch

import compiled_models
import precast.torch
import timing
from model import CACHES

SAMPLE = 1 << 20  # of a result's elements, which may be 200 million


@dataclass
class _State:
    name: str = ""
    contender: str = ""
    model: torch.nn.Module | None = None
    graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = field(default_factory=dict)


_state = _State()


def _inputs(batch: int) -> torch.Tensor:
    return compiled_models.inputs(_state.name, batch, "cuda", _state.contender == "float32")


def load(name: str, contender: str, home: str) -> None:
    os.environ.update(dict.fromkeys(CACHES, home))
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = contender in ("eager", "inductor")
    _state.name, _state.contender = name, contender
    _state.model = compiled_models.build(name, "cuda", exact=contender == "float32")
    timing.start()


def first_call() -> float:
    """The seconds from `torch.compile` to the first result, at the smallest batch."""
    inputs, start = _inputs(compiled_models.BATCHES[0]), time.perf_counter()
    backend = "eager" if _state.contender == "dynamo" else _state.contender
    _state.model = torch.compile(_state.model, backend=backend, dynamic=False)
    _state.model(inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def capture(batch: int) -> np.ndarray:
    """Returns a sample of what the graph computes."""
    inputs, graph = _inputs(batch), torch.cuda.CUDAGraph()
    for _ in range(2):
        _state.model(inputs)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        result = _state.model(inputs)
    result.fill_(torch.nan)
    graph.replay()
    _state.graphs[batch] = graph, inputs
    return result.flatten()[:: result.numel() // SAMPLE | 1].float().cpu().numpy()


def covered_share() -> float:
    return precast.torch.coverage(_state.model).share


def microseconds(batch: int) -> float:
    return timing.replay_time(_state.graphs[batch][0])
