"""`mode="reduce-overhead"`: a graph's second call with some sizes is captured, and then replayed.

Inputs are copied into a capture's own memory and results out of it, so a caller may keep both.
Weights are read where they lie, and a weight that has moved gets another capture.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from precast.torch import _routines
from precast.torch._graph.analysis import Analysis
from precast.torch._graph.layouts import span_of
from precast.torch._graph.options import convolution_allows_tf32, matmul_allows_tf32
from precast.torch._graph.values import example, is_tensor

# It gives the graph's results, and what became of its partitions.
Call = Callable[[Sequence[Any]], tuple[Sequence[Any], Any]]

MOST_CAPTURES = 64  # of one graph
_CHANGES_OF_MODE = ("_set_grad_enabled()", "_enter_autocast()", "_exit_autocast()")
_DEVICE_TYPE = "cuda"


def replaying(call: Call, analysis: Analysis, weights: Collection[Node]) -> Call:
    """A graph that does nothing on a GPU has no launches to save."""
    tensors = [example(node) for node in analysis.nodes if is_tensor(node)]
    devices = {tensor.device for tensor in tensors}
    if not any(device.type == _DEVICE_TYPE for device in devices):
        return call
    if reason := "uses several devices" if len(devices) > 1 else _obstacle(analysis):
        _warn(reason)
        return call
    inputs = [node for node in analysis.nodes if node.op == "placeholder"]
    return _Replayer(call, devices.pop(), inputs, weights)


def _warn(reason: str) -> None:
    warnings.warn(
        f'despite mode="reduce-overhead", a part of the model has no CUDA graph: it {reason}',
        RuntimeWarning,
        stacklevel=2,
    )


def _obstacle(analysis: Analysis) -> str | None:
    for node, found in analysis.operators.items():
        value = example(node)
        if analysis.has_effect(node) and found.name not in _CHANGES_OF_MODE:
            return f"has {found.name}, which is unknown or updates a tensor that is read elsewhere"
        if node.meta.get("unbacked_bindings"):
            return f"waits for the values of a tensor in {found.name}"
        if is_tensor(node) and not analysis.is_described(node):
            return "works on a tensor that is not plain"
        if is_tensor(node) and value.requires_grad and any(u.op == "output" for u in node.users):
            return "needs a gradient: call it under torch.no_grad()"
    return None


def _modes() -> tuple[bool, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(),
        matmul_allows_tf32(),
        convolution_allows_tf32(),
    )


def _storages(values: Sequence[Any]) -> set[int]:
    return {item.untyped_storage().data_ptr() for item in values if isinstance(item, Tensor)} - {0}


def _copies(results: Sequence[Any]) -> list[Any]:
    """They have the same strides, and share memory where the results do."""
    storages: dict[int, Any] = {}
    copies = list(results)
    for place, result in enumerate(results):
        if isinstance(result, Tensor):
            storage = result.untyped_storage()
            if storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = storage.clone()
            layout = result.storage_offset(), result.shape, result.stride()
            copies[place] = result.new_empty(0).set_(storages[storage.data_ptr()], *layout)
    return copies


def _stream_to_replay_on(device: torch.device) -> int | None:
    """None while the caller is capturing a graph of its own."""
    return None if torch.cuda.is_current_stream_capturing() else _routines.current_stream(device)


def _record(work: Callable[[], Any], device: torch.device, earlier: Any) -> tuple[Any, Any]:
    """The work's CUDA graph, which shares any `earlier` graph's memory, and its result."""
    graph, was_caching = torch.cuda.CUDAGraph(), torch.is_autocast_cache_enabled()
    pool = None if earlier is None else earlier.pool()
    torch.set_autocast_cache_enabled(False)  # A cached cast would be freed under the graph.
    try:
        with torch.cuda.device(device):
            stream = torch.cuda.Stream()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                return graph, work()
    finally:
        torch.set_autocast_cache_enabled(was_caching)


@dataclass(frozen=True)
class _Capture:
    graph: Any
    spans: dict[int, Tensor]  # of its inputs, by their places among the arguments
    results: Sequence[Any]
    outcomes: Any


class _Replayer:
    def __init__(
        self, call: Call, device: torch.device, inputs: Sequence[Node], weights: Collection[Node]
    ) -> None:
        self._call, self._device = call, device
        self._weights = [place for place, node in enumerate(inputs) if node in weights]
        self._numbers = [place for place, node in enumerate(inputs) if not is_tensor(node)]
        self._copied = sorted(set(range(len(inputs))) - {*self._weights, *self._numbers})
        self._captures: dict[Any, _Capture | None] = {}  # None after a first call
        self._latest: dict[int, Any] = {}  # graph of each stream, on which no two run at once
        self._is_refused = False
        self._lock = threading.Lock()

    def __call__(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        stream = _stream_to_replay_on(self._device)
        if stream is None or self._is_refused:
            return self._call(arguments)
        weights = map(arguments.__getitem__, self._weights)
        key = (
            stream,
            _modes(),
            tuple([arguments[place] for place in self._numbers]),
            tuple([(weight.data_ptr(), weight.stride(), weight.dtype) for weight in weights]),
        )
        with self._lock:
            if key not in self._captures:
                return self._first_call(key, arguments)
            capture = self._captures[key] or self._capture(key, stream, arguments)
            if capture is None:
                return self._call(arguments)
            for place, span in capture.spans.items():
                span.copy_(span_of(arguments[place]))
            capture.graph.replay()
            return _copies(capture.results), capture.outcomes

    def _first_call(self, key: Any, arguments: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        """It loads the kernels, and shows what tracing does not."""
        modes = _modes()
        results, outcomes = self._call(arguments)
        if _modes() != modes:
            self._refuse("leaves gradients or autocast otherwise than it found them")
        elif _storages(results) & _storages(arguments):
            self._refuse("returns a view of an input")
        elif len(self._captures) < MOST_CAPTURES:
            self._captures[key] = None
        else:
            _warn(f"has been called with over {MOST_CAPTURES} sets of sizes and weights")
        return results, outcomes

    def _refuse(self, reason: str) -> None:
        self._is_refused = True
        _warn(reason)

    def _capture(self, key: Any, stream: int, arguments: Sequence[Any]) -> _Capture | None:
        spans = {place: span_of(arguments[place]).clone() for place in self._copied}
        own = list(arguments)
        for place, span in spans.items():
            own[place] = span.as_strided(own[place].shape, own[place].stride())
        try:
            graph, found = _record(lambda: self._call(own), self._device, self._latest.get(stream))
        except RuntimeError as error:  # as from an operator that waits for the GPU
            self._refuse(f"cannot be captured ({str(error).splitlines()[0]})")
            return None
        self._latest[stream] = graph
        self._captures[key] = _Capture(graph, spans, *found)
        return self._captures[key]
