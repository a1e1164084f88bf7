"""`precast.load_model`, and the callable that it gives."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NoReturn

from precast._arrays.libraries import library_of
from precast._models.gpu import call_on_gpu
from precast._models.host import HostRunner
from precast._models.loaded import Loaded, Port
from precast._models.pipeline import pipelined
from precast._operators.matmul.cpu import is_on_host
from precast._operators.matmul.preparation import parse_device
from precast._spec.errors import InputError
from precast._spec.expression import evaluate, names_in, readable


@dataclass(frozen=True)
class ModelArray:
    """An input or an output. A size that changes between calls is text, such as "batch"."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


def load_model(path: str | os.PathLike[str], device: Any = "cuda") -> CompiledModel:
    """Opens a file that `precast-build compile` wrote, and puts its weights on the device.

    `device` is "cuda", "cuda:N" or "cpu". For a model with stages, it is their GPU.
    """
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"the path is {path!r}: pass that of a .precast file")
    return CompiledModel(Loaded(os.fsdecode(path), parse_device(device)))


class CompiledModel:
    """Call it with its inputs, in their order or by name. Threads and streams can share it."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded, self._host = loaded, HostRunner(loaded)
        self.device = "cpu" if loaded.ordinal is None else f"cuda:{loaded.ordinal}"
        self.inputs = tuple(_described(loaded.ports[port]) for port in loaded.inputs)
        self.outputs = tuple(_described(loaded.ports[port]) for port in loaded.outputs)
        self.dimensions: dict[str, tuple[int, int]] = dict(loaded.bounds)  # the least and the most
        self.weight_bytes = loaded.weight_bytes

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, arrays)) for arrays in (self.inputs, self.outputs))
        return f"<precast model ({inputs}) -> ({outputs}) on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a loaded model cannot be copied or pickled: pass its file's path instead")

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._call(self._arrange(arguments, keywords))

    def arena_bytes(self, /, *arguments: Any, **keywords: Any) -> int:
        """The memory that a call needs beyond its inputs, its outputs and the weights."""
        inputs = self._arrange(arguments, keywords)
        if self._gpu_library(inputs) is None:
            inputs = self._host.views(inputs)
        return sum(self._loaded.sizing(inputs).workspaces)

    def map(self, batches: Iterable[Any]) -> Generator[Any, None, None]:
        """Gives the result of each batch in turn, while the stages already work on the next ones.

        A batch is one array, a tuple of the inputs, or a mapping from their names.
        """
        arranged = map(self._arrange_batch, batches)
        if (first := next(arranged, None)) is None:
            return
        every = itertools.chain([first], arranged)
        if self._gpu_library(first):  # Such calls return while the GPU is still at work.
            yield from map(self._call, every)
            return
        stages = [functools.partial(self._host.run, n) for n in range(len(self._loaded.stages))]
        with closing(pipelined(map(self._host.begin, every), stages)) as done:
            for batch in done:
                yield self._result(self._host.finish(batch))

    def _call(self, inputs: list[Any]) -> Any:
        if library := self._gpu_library(inputs):
            return self._result(call_on_gpu(self._loaded, library, inputs))
        return self._result(self._host.call(inputs))

    def _gpu_library(self, inputs: list[Any]) -> str | None:
        """That of the first input, if it is not on the host and the whole model is on a GPU."""
        if self._loaded.ordinal is None or len(self._loaded.stages) > 1 or not inputs:
            return None
        library = library_of(inputs[0])
        return None if is_on_host(inputs[0], library) else library

    def _arrange_batch(self, batch: Any) -> list[Any]:
        if isinstance(batch, Mapping):
            return self._arrange((), batch)
        return self._arrange(tuple(batch) if isinstance(batch, tuple | list) else (batch,), {})

    def _arrange(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> list[Any]:
        names = [array.name for array in self.inputs]
        advice = f"pass {', '.join(names) or 'nothing'}"
        if len(arguments) > len(names):
            raise InputError(f"the model got {len(arguments)} inputs: {advice}")
        for name in keywords:
            if name not in names:
                raise InputError(f"the model has no input {name}: {advice}")
            if names.index(name) < len(arguments):
                raise InputError(f"{name} is given twice: give it once")
        inputs = [*arguments, *map(keywords.get, names[len(arguments) :])]
        for name, value in zip(names, inputs, strict=True):
            if value is None:
                raise InputError(f"{name} is missing: {advice}")
        return inputs

    def _result(self, outputs: list[Any]) -> Any:
        if self._loaded.returns == "dict":
            return {array.name: value for array, value in zip(self.outputs, outputs, strict=True)}
        return outputs[0] if self._loaded.returns == "array" else tuple(outputs)


def _described(port: Port) -> ModelArray:
    shape = (readable(axis) if names_in(axis) else evaluate(axis, {}) for axis in port.shape)
    return ModelArray(port.name, port.dtype, tuple(shape))
