"""Writes a lowered program as the three files that spec/model_graph.py describes."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch

from precast._operators.routines.operands import operands_of
from precast._spec import model_graph as graph
from precast._spec.catalog_text import Problem, catalog_text, tables_of
from precast._spec.signature import LARGEST_INT32, attribute_text
from precast.torch._graph.lowering import imports
from precast.torch._graph.lowering.calls import Call
from precast.torch._graph.lowering.program import Lowered
from precast.torch._graph.lowering.sizes import at, postfix, symbols_in
from precast.torch._graph.lowering.tensors import Strided, Tensor
from precast.torch._graph.lowering.terms import Memory
from precast.torch._graph.values import type_name


def write_folder(
    lowered: Lowered, names: Sequence[str], returns: str, architectures: Sequence[str], folder: Path
) -> None:
    """`names` are the outputs'."""
    with (folder / graph.CONSTANTS_FILE).open("wb") as file:
        text = graph.graph_text(_Describer(file).graph_of(lowered, names, returns))
    (folder / graph.GRAPH_FILE).write_text(text, encoding="utf-8")
    problems = [problem for call in lowered.calls for problem in _problems(call, lowered)]
    own = {json.dumps(c.needs): c.needs for c in lowered.calls if isinstance(c.needs, dict)}
    tables = [table for table in own.values() if table["kind"] != imports.KIND]
    text = catalog_text(architectures, [*tables_of(problems), *tables])
    (folder / graph.CATALOG_FILE).write_text(text, encoding="utf-8")


def _problems(call: Call, lowered: Lowered) -> Iterator[Problem]:
    """A routine's case at each sample of its sizes that it can run."""
    if not isinstance(call.needs, Problem):
        return
    symbols = sorted(symbols_in(*call.sizes.values()), key=str)
    ranges = lowered.dimensions.ranges
    samples = ([max(value, ranges[s].least) for value in lowered.samples[s]] for s in symbols)
    for row in itertools.product(*samples):
        values = dict(zip(symbols, row, strict=True))
        case = {key: _at(size, values) for key, size in call.needs.case.items()}
        shapes = [item.shape for item in operands_of(call.needs.identity, case).values()]
        if all(min(shape) > 0 and math.prod(shape) <= LARGEST_INT32 for shape in shapes):
            yield Problem(call.needs.identity, case)


def _at(entry: Any, values: dict[Any, int]) -> Any:
    if isinstance(entry, list):
        return [at(size, values) for size in entry]
    return entry if isinstance(entry, str) else at(entry, values)


class _Describer:
    def __init__(self, constants: BinaryIO) -> None:
        self._constants = constants
        self._names: dict[Memory, str] = {}
        self._buffers: dict[str, graph.Buffer] = {}

    def graph_of(self, lowered: Lowered, names: Sequence[str], returns: str) -> graph.Graph:
        inputs = [self._port(name, [x]) for name, x in lowered.inputs.items()]
        alike = zip(*lowered.outputs, strict=True)
        outputs = [self._port(name, same) for name, same in zip(names, alike, strict=True)]
        calls = tuple(map(self._call, lowered.calls))
        dimensions = tuple(
            graph.Dimension(str(symbol), item.least, item.most, item.usual)
            for symbol, item in lowered.dimensions.ranges.items()
        )
        return graph.Graph(dimensions, tuple(inputs), tuple(outputs), self._buffers, calls, returns)

    def _port(self, name: str, tensors: Sequence[Tensor]) -> graph.Port:
        """Each list of calls has a tensor of its own for an output, but all write one buffer."""
        memories = [tensor.strided.memory for tensor in tensors if tensor.strided]
        self._names |= dict.fromkeys(memories, self._name(memories[0]))
        return graph.Port(name, self._names[memories[0]], tuple(map(postfix, tensors[0].shape)))

    def _name(self, memory: Memory) -> str:
        if memory not in self._names:
            start = None
            if memory.data is not None:
                start = self._constants.tell()
                self._constants.write(memory.data.detach().view(torch.uint8).numpy().data)
            name = self._names[memory] = f"b{len(self._buffers)}"
            self._buffers[name] = graph.Buffer(
                type_name(memory.dtype), postfix(memory.count), start
            )
        return self._names[memory]

    def _view(self, operand: Strided) -> graph.View:
        strides = tuple(map(postfix, operand.strides))
        return graph.View(self._name(operand.memory), postfix(operand.offset), strides)

    def _call(self, call: Call) -> graph.Call:
        operands = {name: self._view(item) for name, item in call.inputs.items()}
        operands |= {name: graph.View(self._name(item)) for name, item in call.outputs.items()}
        return graph.Call(
            nodes=call.nodes,
            operator=call.operator,
            attributes={name: attribute_text(value) for name, value in call.attributes.items()},
            sizes={name: postfix(size) for name, size in call.sizes.items()},
            operands=operands,
            scalars={n: v if isinstance(v, float) else postfix(v) for n, v in call.scalars.items()},
            targets=(call.target,),
            failure=call.failure,
        )
