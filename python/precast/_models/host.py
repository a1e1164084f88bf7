"""Runs a model on arrays that are on the host, whichever devices its stages have."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast import _driver, _native
from precast._arrays.host import to_numpy
from precast._arrays.libraries import library_of
from precast._models import memory
from precast._models.loaded import Loaded, Sizing
from precast._operators.cpu_steps import team_of
from precast._operators.matmul.cpu import is_on_host, like
from precast._spec.errors import InputError

ARRAY_ALIGNMENT = 16  # in bytes, which a model's inputs and outputs need


@dataclass(frozen=True)
class Batch:
    """A call on its way through the stages. All its ports lie in one block of host memory."""

    sizing: Sizing
    block: memory.Block
    arrays: list[NDArray[Any]]  # by port
    first: Any  # The outputs are arrays of this input's library.


class HostRunner:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._workspaces = memory.Pool(memory.host_block)
        self._batches = memory.Pool(memory.host_block)
        if loaded.ordinal is not None:
            self._gpu = _driver.device(loaded.ordinal)
            self._batches = memory.Pool(functools.partial(memory.pinned_block, self._gpu))
            self._gpu_blocks = memory.Pool(functools.partial(memory.gpu_block, self._gpu))

    def call(self, inputs: Sequence[Any]) -> list[Any]:
        if self._loaded.ordinal is None:
            return self._call_in_place(inputs)
        batch = self.begin(inputs)
        for stage in range(len(self._loaded.stages)):
            self.run(stage, batch)
        return self.finish(batch)

    def begin(self, inputs: Sequence[Any]) -> Batch:
        """It copies the inputs, which the caller may then reuse."""
        views = self.views(inputs)
        sizing = self._loaded.sizing(views)
        *starts, end = memory.starts_of(sizing.sizes)
        block = self._batches.take(end)
        arrays: list[NDArray[Any]] = [
            np.ndarray(shape, port.dtype, block.owner, start)
            for port, shape, start in zip(self._loaded.ports, sizing.shapes, starts, strict=True)
        ]
        for array, view in zip(arrays, views, strict=False):
            np.copyto(array, view)
        return Batch(sizing, block, arrays, next(iter(inputs), None))

    def run(self, stage: int, batch: Batch) -> None:
        """It returns when the stage's results are in the batch's memory."""
        if self._loaded.stages[stage].device == _native.CPU:
            self._run_on_cpu(stage, batch.sizing, batch.arrays, team=0)
        else:
            self._run_on_gpu(stage, batch)

    def finish(self, batch: Batch) -> list[Any]:
        outputs = [like(batch.first, batch.arrays[port].copy()) for port in self._loaded.outputs]
        self._batches.give_back(batch.block)
        return outputs

    def views(self, inputs: Sequence[Any]) -> list[NDArray[Any]]:
        views = []
        for port, array in zip(self._loaded.ports, inputs, strict=False):
            if not is_on_host(array, library_of(array)):
                raise InputError(
                    f"{port.name} is not on the CPU, {self._why_host()}: move it there"
                )
            views.append(to_numpy(array, port.name))
        return views

    def _why_host(self) -> str:
        if len(self._loaded.stages) > 1:
            return "where a model with stages takes its inputs"
        return (
            f"as {'the model' if self._loaded.ordinal is None else self._loaded.ports[0].name} is"
        )

    def _call_in_place(self, inputs: Sequence[Any]) -> list[Any]:
        loaded, views = self._loaded, self.views(inputs)
        sizing = loaded.sizing(views)
        arrays = [
            view if view.flags.c_contiguous and _is_aligned(view) else view.copy() for view in views
        ]
        for port, shape in list(zip(loaded.ports, sizing.shapes, strict=True))[len(views) :]:
            arrays.append(np.empty(shape, port.dtype))
        first = next(iter(inputs), None)
        for stage in range(len(loaded.stages)):
            self._run_on_cpu(stage, sizing, arrays, team_of(library_of(first)))
        return [like(first, arrays[port]) for port in loaded.outputs]

    def _run_on_cpu(
        self, stage: int, sizing: Sizing, arrays: list[NDArray[Any]], team: int
    ) -> None:
        ports = [array.ctypes.data for array in arrays]
        with self._workspaces.lending(sizing.workspaces[stage]) as workspace:
            self._loaded.run(stage, sizing, ports, workspace.address, team)

    def _run_on_gpu(self, stage: int, batch: Batch) -> None:
        _, reads, writes = self._loaded.stages[stage]
        sizing, stream, held = batch.sizing, _driver.stream_of(self._gpu), [*reads, *writes]
        *starts, end = memory.starts_of(sizing.sizes[port] for port in held)
        with self._gpu_blocks.lending(end + sizing.workspaces[stage]) as block:
            ports = [0] * len(batch.arrays)
            for port, start in zip(held, starts, strict=True):
                ports[port] = block.address + start
            try:
                for port in reads:
                    stream.upload(ports[port], batch.arrays[port])
                self._loaded.run(stage, sizing, ports, block.address + end, stream.handle)
                for port in writes:
                    stream.start_download(ports[port], batch.arrays[port])
            finally:  # Even after an error, no memory may be reused while the GPU is at it.
                stream.synchronize()


def _is_aligned(array: NDArray[Any]) -> bool:
    return array.ctypes.data % ARRAY_ALIGNMENT == 0
