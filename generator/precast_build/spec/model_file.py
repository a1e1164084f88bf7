"""The rows of a `.precast` model file, which csrc/runtime/model/index.cc reads.

The file is a header, the index, a pack, and the constants in their order, with nothing between
them. The index is one `Index`, as `rows.py` encodes it. Expressions are over the dimensions' names.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

SUFFIX = ".precast"
MAGIC = b"PRECASTM"
FORMAT_VERSION = 1
HEADER = struct.Struct("<8sIIQ")  # the magic word, the version, and the index's checksum and size
MOST_DIMENSIONS, MOST_PORT_AXES = 32, 32
LARGEST_DIMENSION = 2**31 - 1
ALIGNMENT = 256  # of every buffer in the arena, in bytes

# Where a buffer lies. A derived one is written by the setup, and only read after that.
PORT, CONSTANT, DERIVED, ARENA = range(4)


class Section(NamedTuple):
    """Some bytes after the index."""

    size: int
    checksum: int  # their CRC-32


class Dimension(NamedTuple):
    """A size that each call chooses. One axis of one input is `factor * it + addend`."""

    name: str
    least: int
    most: int
    usual: int
    input: int
    axis: int
    factor: int
    addend: int


class Port(NamedTuple):
    """A contiguous array that the caller holds: an input, an output, or one between two stages."""

    name: str
    dtype: str
    shape: tuple[str, ...]


class Buffer(NamedTuple):
    name: str
    dtype: str
    elements: str
    place: int
    source: int = 0  # the row of its port or its constant
    # In the arena it starts where the last of these earlier buffers ends. So one plan serves all
    # sizes, and a small call needs only a small arena.
    above: tuple[int, ...] = ()


class Setting(NamedTuple):
    name: str
    value: str


class Argument(NamedTuple):
    """An operand, in the shape that the operator's signature gives it."""

    name: str
    buffer: int
    offset: str  # in elements, as are the strides
    strides: tuple[str, ...]  # none if it is contiguous


class Call(NamedTuple):
    node: str  # of the exported graph, for messages
    operator: str
    attributes: tuple[Setting, ...]
    sizes: tuple[Setting, ...]  # expressions
    scalars: tuple[Setting, ...]  # expressions for all of them. A float is the bits of a double
    arguments: tuple[Argument, ...]
    # If there are any, a variant that takes a prepared weight may serve. These constants then
    # replace the arguments of their names, and the first is laid out when the model is loaded.
    prepared: tuple[Argument, ...] = ()
    # A *check* has a message here. Its last operand gets bools, and if any is true, the model
    # raises. No host can read them in a graph's replay. So in a capture its one scalar is set to
    # 1, and the kernel then stops the GPU itself.
    failure: str = ""


class Program(NamedTuple):
    """A stage on one target."""

    target: str
    buffers: tuple[Buffer, ...]
    setup: tuple[Call, ...]  # These run once, when the model is loaded.
    calls: tuple[Call, ...]


class Stage(NamedTuple):
    reads: tuple[int, ...]  # ports
    writes: tuple[int, ...]
    programs: tuple[Program, ...]


class Index(NamedTuple):
    returns: str  # as in a `Graph`
    dimensions: tuple[Dimension, ...]
    ports: tuple[Port, ...]  # the inputs, then the outputs, and then any between stages
    input_count: int
    output_count: int
    pack: Section
    constants: tuple[Section, ...]
    stages: tuple[Stage, ...]
