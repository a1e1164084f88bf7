"""An exported model as plain data: buffers, and a flat list of operator calls over them.

`precast-build compile` gets it as a folder of three files. Every count, size, offset and stride is
a postfix expression over the names of the model's dimensions, such as `batch 768 *`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

GRAPH_FILE, CONSTANTS_FILE, CATALOG_FILE = "graph.json", "constants.bin", "catalog.toml"
GRAPH_VERSION = 1
CPU, CUDA = "cpu", "cuda"  # the targets
ARRAY, TUPLE, DICT = "array", "tuple", "dict"  # how a call returns its outputs


@dataclass(frozen=True)
class Dimension:
    """A size that each call chooses. Some axis of an input is `factor * it + addend`."""

    name: str
    least: int
    most: int | None
    usual: int  # Where one choice must serve every size, it is made for this one.


@dataclass(frozen=True)
class Buffer:
    """Some memory. One that is no input, output or constant lasts only while calls use it."""

    dtype: str  # as NumPy names it
    count: str  # of its elements
    start: int | None = None  # of a constant's bytes in CONSTANTS_FILE


@dataclass(frozen=True)
class Port:
    """An input or an output. It is the whole of a buffer of its own, in row-major order."""

    name: str
    buffer: str
    shape: tuple[str, ...]


@dataclass(frozen=True)
class View:
    """An operand. It has its buffer's type, and the shape that the operator's signature gives."""

    buffer: str
    offset: str = "0"  # in elements, as are the strides
    strides: tuple[str, ...] = ()  # none if it is contiguous


@dataclass(frozen=True)
class Call:
    """One call of an operator of the catalog. What has a default may be left out."""

    nodes: tuple[str, ...]  # those of the exported graph that it computes, with its result's last
    operator: str
    attributes: Mapping[str, str]  # enough to find it, as `attribute_text` writes them
    sizes: Mapping[str, str]  # A choice, such as an epilogue, is the position of its word.
    operands: Mapping[str, View]  # outputs too
    scalars: Mapping[str, str | float] = field(default_factory=dict)
    targets: tuple[str, ...] = (CPU, CUDA)  # Any other target skips it.
    failure: str = ""  # of a check, as in a model file


@dataclass(frozen=True)
class Graph:
    """A call of fixed sizes that depends only on constants runs once, when the model is loaded."""

    dimensions: tuple[Dimension, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    buffers: Mapping[str, Buffer]
    calls: tuple[Call, ...]
    returns: str = TUPLE


def graph_text(graph: Graph) -> str:
    return json.dumps({"version": GRAPH_VERSION, **asdict(graph)}, indent=1)


def read_graph(text: str | bytes) -> Graph:
    """Malformed text raises ValueError, LookupError, TypeError or AttributeError."""
    found = json.loads(text)
    if found["version"] != GRAPH_VERSION:
        raise ValueError(f"its version is {found['version']}, not {GRAPH_VERSION}")

    def ports(key: str) -> tuple[Port, ...]:
        return tuple(Port(p["name"], p["buffer"], tuple(p["shape"])) for p in found[key])

    calls = [
        Call(
            nodes=tuple(call["nodes"]),
            operator=call["operator"],
            attributes=call["attributes"],
            sizes=call["sizes"],
            operands={
                name: View(view["buffer"], view["offset"], tuple(view["strides"]))
                for name, view in call["operands"].items()
            },
            scalars=call["scalars"],
            targets=tuple(call["targets"]),
            failure=call["failure"],
        )
        for call in found["calls"]
    ]
    return Graph(
        dimensions=tuple(Dimension(**fields) for fields in found["dimensions"]),
        inputs=ports("inputs"),
        outputs=ports("outputs"),
        buffers={name: Buffer(**fields) for name, fields in found["buffers"].items()},
        calls=tuple(calls),
        returns=found["returns"],
    )
