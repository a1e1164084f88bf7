"""Times the variants that passed a trial, in a CUDA graph of many calls.

The calls share their operands, which stay in L2 as a layer's activations do. Two kinds do not:

- An input without a dynamic axis is taken for a weight. In a model each layer has its own, so the
  calls rotate over copies.
- An updated operand whose values have limits could leave them after many updates, as an index that
  counts up does. So each call has its own copy, and the graph starts by restoring them all. The
  time of that is measured too, and taken off.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from precast import _driver, _native
from precast._bench.custom.memory import aligned
from precast._bench.custom.trial import POISONS, Bound, Trial
from precast._bench.examiner import Timer
from precast._bench.matmul.trial import L2_MULTIPLE
from precast._spec.expression import names_in
from precast._spec.signature import INPUT, UPDATED, Operand

GRAPH_MICROSECONDS = 1000  # so that the start of a graph, a few microseconds, hardly counts
MOST_CALLS = 256
_MOST_RESTORED_BYTES = 2**26
_LEAST_MICROSECONDS = 0.01


class _Copies:
    def __init__(self, device: _driver.Device, array: NDArray[Any], count: int) -> None:
        stream = _driver.stream_of(device)
        self.stride, self._count = aligned(array.nbytes), count
        self._buffer = _driver.Buffer(device, count * self.stride)
        stream.upload(self._buffer.address, array)
        stream.repeat(self._buffer.address, self.stride, self._buffer.size)

    def address(self, call: int) -> int:
        return self._buffer.address + call % self._count * self.stride


class Stopwatch:
    """For a trial in the usual arrangement. All its timers use the same memory."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._stream = trial, _driver.stream_of(trial.device)
        device, inputs, operands = trial.device, trial.inputs, trial.call.operands
        updated = [operand.name for operand in operands if operand.role == UPDATED]
        restored = [name for name in updated if name in trial.limited]
        restored_bytes = sum(aligned(inputs[name].nbytes) for name in restored)
        self._most_calls = min(max(_MOST_RESTORED_BYTES // max(restored_bytes, 1), 1), MOST_CALLS)
        self._originals = {n: _Copies(device, inputs[n], self._most_calls) for n in restored}
        self._copies = {n: _Copies(device, inputs[n], self._most_calls) for n in restored}

        weights = [operand.name for operand in operands if self._is_weight(operand)]
        weight_bytes = sum(aligned(inputs[name].nbytes) for name in weights)
        count = min(math.ceil(L2_MULTIPLE * device.l2_bytes / max(weight_bytes, 1)), MOST_CALLS)
        self._copies |= {name: _Copies(device, inputs[name], count) for name in weights}
        self._scratch = _driver.Buffer(device, aligned(1))

    def _is_weight(self, operand: Operand) -> bool:
        dynamic = {size.name for size in self._trial.call.signature.sizes if size.varies}
        has_dynamic_axis = any(dynamic.intersection(names_in(axis)) for axis in operand.shape)
        return operand.role == INPUT and bool(dynamic) and not has_dynamic_axis

    def timer(self, bound: Bound) -> Timer:
        if bound.scratch_bytes > self._scratch.size:
            self._scratch = _driver.Buffer(self._trial.device, bound.scratch_bytes)
        calls = math.ceil(GRAPH_MICROSECONDS / self._timer(bound, 1)())
        return self._timer(bound, min(calls, self._most_calls))

    def _timer(self, bound: Bound, calls: int) -> Timer:
        every_call = [self._values(call) for call in range(calls)]

        def restore() -> None:
            for name, original in self._originals.items():
                target = self._copies[name].address(0)
                self._stream.copy(target, original.address(0), calls * original.stride)

        def launch() -> None:
            restore()
            scratch, stream = self._scratch.address, self._stream.handle
            for values in every_call:
                bound.binding.run(values, scratch, bound.scratch_bytes, stream)

        restoring = self._stream.capture(restore) if self._originals else None
        return _Timer(self, self._stream.capture(launch), restoring, calls, (bound, self._scratch))

    def _values(self, call: int) -> list[Any]:
        addresses = {name: memory.address for name, memory in self._trial.memory.items()}
        addresses |= {name: copies.address(call) for name, copies in self._copies.items()}
        operands = self._trial.call.signature.operands
        return [*(addresses[operand.name] for operand in operands), *self._trial.call.scalars]

    def reset(self) -> None:
        """A wrong variant may have spoilt the inputs, and every variant changes what it updates."""
        for name, array in self._trial.inputs.items():
            if name not in self._copies:
                self._trial.memory[name].write(array, POISONS[0])


@dataclass(frozen=True)
class _Timer:
    stopwatch: Stopwatch
    graph: _native.Graph
    restoring: _native.Graph | None
    calls: int
    kept: object  # the kernels and the memory that the graph uses

    def __call__(self) -> float:
        self.stopwatch.reset()
        microseconds = self.graph.microseconds()  # of a second replay, which the first has warmed
        if self.restoring:
            microseconds -= self.restoring.microseconds()
        return max(microseconds / self.calls, _LEAST_MICROSECONDS)
