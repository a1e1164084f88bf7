"""Writes a model file. docs/internals.md describes the format, and csrc/runtime/model reads it."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from pathlib import Path

from precast_build.commands.compiling.constants import Constants
from precast_build.commands.compiling.program import ProgramWriter
from precast_build.commands.compiling.stages import Work
from precast_build.core.errors import BuildError
from precast_build.spec import model_file as rows
from precast_build.spec.expression import evaluate, names_in
from precast_build.spec.files import replacing
from precast_build.spec.model_graph import Dimension, Graph
from precast_build.spec.rows import encode


def index_of(
    graph: Graph, stages: Sequence[Sequence[Work]], pack: bytes, constants: Constants
) -> rows.Index:
    """It adds the constants that the calls read."""
    if len(graph.dimensions) > rows.MOST_DIMENSIONS:
        raise BuildError(
            f"the model has {len(graph.dimensions)} dynamic sizes, and the limit is "
            f"{rows.MOST_DIMENSIONS}: export it with fewer"
        )
    ports = _ports(graph, stages)
    numbers = {buffer: number for number, buffer in enumerate(ports)}
    written = []
    for works in stages:
        reads = sorted({numbers[name] for work in works for name in work.given})
        writes = sorted({numbers[name] for work in works for name in work.written & set(ports)})
        programs = [ProgramWriter(work, graph, numbers, constants).program() for work in works]
        written.append(rows.Stage(tuple(reads), tuple(writes), tuple(programs)))
    return rows.Index(
        returns=graph.returns,
        dimensions=tuple(_dimension(dimension, graph) for dimension in graph.dimensions),
        ports=tuple(ports.values()),
        input_count=len(graph.inputs),
        output_count=len(graph.outputs),
        pack=rows.Section(len(pack), zlib.crc32(pack)),
        constants=tuple(constants.sections),
        stages=tuple(written),
    )


def with_header(index: rows.Index) -> bytes:
    encoded = encode(index, rows.Index)
    header = rows.HEADER.pack(rows.MAGIC, rows.FORMAT_VERSION, zlib.crc32(encoded), len(encoded))
    return header + encoded


def write_model(path: Path, index: rows.Index, pack: bytes, constants: Constants) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(with_header(index))
        file.write(pack)
        constants.write(file)


def _ports(graph: Graph, stages: Sequence[Sequence[Work]]) -> dict[str, rows.Port]:
    """By buffer. One between two stages is flat."""
    ports = {}
    for port in (*graph.inputs, *graph.outputs):
        if port.buffer in ports:
            raise BuildError(f"{port.name} shares its buffer with another input or output")
        if len(port.shape) > rows.MOST_PORT_AXES:
            raise BuildError(f"{port.name} has over {rows.MOST_PORT_AXES} axes: reshape it")
        ports[port.buffer] = rows.Port(port.name, graph.buffers[port.buffer].dtype, port.shape)
    for name in (name for works in stages for work in works for name in work.given):
        buffer = graph.buffers[name]
        ports.setdefault(name, rows.Port(name, buffer.dtype, (buffer.count,)))
    return ports


def _dimension(dimension: Dimension, graph: Graph) -> rows.Dimension:
    name, least = dimension.name, max(dimension.least, 1)
    most = min(dimension.most or rows.LARGEST_DIMENSION, rows.LARGEST_DIMENSION)
    for number, port in enumerate(graph.inputs):
        for axis, size in enumerate(port.shape):
            if set(names_in(size)) != {name}:
                continue
            factor = evaluate(size, {name: least + 1}) - evaluate(size, {name: least})
            addend = evaluate(size, {name: least}) - factor * least
            if factor > 0 and evaluate(size, {name: most}) == factor * most + addend:
                usual = min(max(dimension.usual, least), most)
                return rows.Dimension(name, least, most, usual, number, axis, factor, addend)
    raise BuildError(f"no input's shape shows the dynamic size {name}: export it as an axis")
