"""An open model file: what it takes and gives, and the sizes of one call."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from precast import _native
from precast._packs.cpu import allowed_instruction_sets
from precast._spec.cpu import CAPABILITIES
from precast._spec.dtypes import OPERAND_BYTES, OPERAND_TYPE_CODES
from precast._spec.errors import InputError
from precast._spec.expression import evaluate

Shape = tuple[int, ...]
Forms = tuple[tuple[str, Shape], ...]  # each input's dtype and shape

_MOST_SIZINGS = 1024


class Port(NamedTuple):
    """An input, an output, or an array between two stages."""

    name: str
    dtype: str
    shape: Sequence[str]


class Stage(NamedTuple):
    device: int  # a GPU's ordinal, or `_native.CPU`
    reads: Sequence[int]  # ports
    writes: Sequence[int]


@dataclass(frozen=True)
class Sizing:
    """What follows from the shapes of a call's inputs."""

    dimensions: list[int]
    shapes: list[Shape]  # of each port, as are the next
    sizes: list[int]  # in bytes
    workspaces: list[int]  # the bytes for each stage


class Loaded:
    def __init__(self, path: str, ordinal: int | None) -> None:
        # A model has no reference, so that choice gives the best kernels too.
        capability = max(CAPABILITIES[name] for name in allowed_instruction_sets() or CAPABILITIES)
        device = _native.CPU if ordinal is None else ordinal
        self.native = _native.Model(os.fsencode(path), device, capability)
        facts = self.native.describe()
        self.ordinal = ordinal
        self.returns: str = facts["returns"]
        self.weight_bytes: int = facts["weight_bytes"]
        self.bounds = {name: (least, most) for name, least, most in facts["dimensions"]}
        self.ports = [Port(*row) for row in facts["ports"]]
        self.stages = [Stage(*row) for row in facts["stages"]]
        self.inputs = range(facts["input_count"])
        self.outputs = range(len(self.inputs), len(self.inputs) + facts["output_count"])
        # The cache must not refer to this object, or its weights would wait for the collector.
        self._sizing = functools.lru_cache(_MOST_SIZINGS)(
            functools.partial(_sizing, self.native, self.ports, list(self.bounds))
        )

    def sizing(self, inputs: Sequence[Any]) -> Sizing:
        """It checks the arrays' types and shapes."""
        return self._sizing(tuple([(dtype_name(x.dtype), tuple(x.shape)) for x in inputs]))

    def run(
        self, stage: int, sizing: Sizing, ports: list[int], workspace: int, stream: int
    ) -> None:
        size = sizing.workspaces[stage]
        self.native.run(stage, sizing.dimensions, ports, workspace, size, stream)


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _sizing(native: _native.Model, ports: list[Port], names: list[str], forms: Forms) -> Sizing:
    for port, (dtype, _) in zip(ports, forms, strict=False):
        if dtype not in OPERAND_TYPE_CODES:
            raise InputError(
                f"{port.name} is {dtype}, but the model has {port.dtype} there: convert it"
            )
    dimensions, workspaces = native.size([(OPERAND_TYPE_CODES[t], shape) for t, shape in forms])
    values = dict(zip(names, dimensions, strict=True))
    shapes = [tuple(evaluate(axis, values) for axis in port.shape) for port in ports]
    sizes = [
        math.prod(shape) * OPERAND_BYTES[port.dtype]
        for port, shape in zip(ports, shapes, strict=True)
    ]
    return Sizing(dimensions, shapes, sizes, workspaces)
