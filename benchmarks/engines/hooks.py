"""vLLM imports this in the process that runs the model. It treats every engine alike."""

from __future__ import annotations

import itertools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch.fx.passes import split_module as splitting
from torch.profiler import ProfilerActivity, profile
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from engines.jobs import FOLDER_VARIABLE, Folder

_LAUNCH_CYCLES = 10**6  # for which the GPU idles, so that it never waits for the host in a graph
_LISTED_REPLAY = 100  # which comes after those of any prompt's pieces
# A step's parts run one after another, and the names with a colon lie within the one before.
_HOST_PARTS = {
    "whole step": (EngineCoreProc, "_process_engine_step"),
    "scheduling": (Scheduler, "schedule"),
    "model": (GPUModelRunner, "execute_model"),
    "model: inputs": (GPUModelRunner, "prepare_inputs"),
    "model: pages": (GPUModelRunner, "prepare_attn"),
    "model: metadata": (DefaultModelState, "prepare_attn"),
    "model: graph": (ModelCudaGraphManager, "run_fullgraph"),
    "tokens": (GPUModelRunner, "sample_tokens"),
    "tokens: head and sampling": (GPUModelRunner, "sample"),
    "tokens: download": (AsyncOutput, "__init__"),
    "waiting for the GPU": (AsyncOutput, "get_output"),
    "bookkeeping": (Scheduler, "update_from_output"),
}


class Extension:
    """vLLM mixes this into its worker. Naming it as `worker_extension_cls` imports the module."""

    def begin_timing_graphs(self) -> None:
        """From now on the GPU times each graph, which holds all the layers of a decoding step."""
        self._plain_replay = replay = torch.cuda.CUDAGraph.replay
        self._graph_events: list[list[Any]] = []

        def timed(graph: Any) -> None:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            torch.cuda._sleep(_LAUNCH_CYCLES)
            events[0].record()
            replay(graph)
            events[1].record()
            self._graph_events.append(events)

        torch.cuda.CUDAGraph.replay = timed

    def end_timing_graphs(self) -> list[float]:
        """Gives the milliseconds of each."""
        torch.cuda.CUDAGraph.replay = self._plain_replay
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in self._graph_events]

    def begin_timing_host(self) -> None:
        """With one GPU, the scheduler is in this process too."""
        self._plain_parts = {name: getattr(*place) for name, place in _HOST_PARTS.items()}
        self._host_seconds: dict[str, list[float]] = {name: [] for name in _HOST_PARTS}
        for name, place in _HOST_PARTS.items():
            setattr(*place, _timed(self._plain_parts[name], self._host_seconds[name]))

    def end_timing_host(self) -> dict[str, int]:
        """Gives each part's median, in microseconds."""
        for name, place in _HOST_PARTS.items():
            setattr(*place, self._plain_parts[name])
        parts = self._host_seconds.items()
        return {name: round(statistics.median(times) * 1e6) for name, times in parts if times}

    def begin_listing_kernels(self) -> None:
        """The profiler will watch one step: from a later graph's replay until the next one's."""
        self._plain_replay = replay = torch.cuda.CUDAGraph.replay
        self._profile = profile(activities=[ProfilerActivity.CUDA])
        switches = {_LISTED_REPLAY: self._profile.start, _LISTED_REPLAY + 1: self._profile.stop}
        replays = itertools.count()

        def watched(graph: Any) -> None:
            if switch := switches.get(next(replays)):
                torch.cuda.synchronize()
                switch()
            replay(graph)

        torch.cuda.CUDAGraph.replay = watched

    def end_listing_kernels(self) -> list[tuple[str, float, float]]:
        """Gives each kernel's name, start and end, in microseconds."""
        torch.cuda.CUDAGraph.replay = self._plain_replay
        events = (event for event in self._profile.events() if event.device_type.name == "CUDA")
        return [(event.name, event.time_range.start, event.time_range.end) for event in events]


def _timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments, **options)
        seconds.append(time.perf_counter() - began)
        return result

    return call


def _expert_kernels(model: Any) -> list[str]:
    """vLLM's name for what runs the model's experts."""
    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    chosen = (method for method in methods if isinstance(method, FusedMoEMethodBase))
    return sorted({(getattr(m, "experts_cls", None) or type(m)).__name__ for m in chosen})


def _time_loading() -> None:
    """From making the model's layers until their weights are ready on the GPU."""
    load_model, folder = BaseModelLoader.load_model, Folder(Path(os.environ[FOLDER_VARIABLE]))

    def timed(*arguments: Any, **options: Any) -> Any:
        with folder.alone("loading"):
            began = time.perf_counter()
            model = load_model(*arguments, **options)
            torch.cuda.synchronize()
            folder.record(
                loading_seconds=time.perf_counter() - began,
                weights_gib=torch.cuda.memory_reserved() / 2**30,
            )
        if kernels := _expert_kernels(model):
            folder.record(experts=kernels)
        return model

    BaseModelLoader.load_model = timed


def _mend_old_torch() -> None:
    """Lets vLLM 0.35, which pins torch 2.14, compile its models on 2.11. No kernel changes."""
    split, constrain = splitting.split_module, lowering.constrain_to_fx_strides

    def split_without_tuples(*arguments: Any, tuple_return: bool = False, **options: Any) -> Any:
        """vLLM still copes with a piece that returns a bare tensor."""
        return split(*arguments, **options)

    def hide(value: Any) -> Any:
        return SimpleNamespace(value=value) if isinstance(value, ir.NonTensorObj) else value

    def show(value: Any) -> Any:
        return value.value if isinstance(value, SimpleNamespace) else value

    def constrain_only_tensors(node: Any, *arguments: Any, **options: Any) -> Any:
        """Inductor would ask a layer's name, which is an opaque object, for its strides."""
        options = {name: hide(value) for name, value in options.items()}
        arguments, options = constrain(node, *map(hide, arguments), **options)
        return tuple(map(show, arguments)), {name: show(value) for name, value in options.items()}

    splitting.split_module = split_without_tuples
    lowering.constrain_to_fx_strides = constrain_only_tensors
    torch.accelerator.empty_host_cache = lambda: None  # called only at shutdown


_time_loading()
if torch.__version__ < "2.12":
    _mend_old_torch()
