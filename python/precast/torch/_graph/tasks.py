"""A match is a piece of a graph. A task is what it comes to for one set of sizes and strides."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from precast._operators.routines.precision import Precision
from precast._spec.catalog_text import Problem
from precast.torch._graph.copies import Copies, Planner
from precast.torch._graph.layouts import Order, dense_strides
from precast.torch._graph.options import Options
from precast.torch._graph.values import Values, example

_MOST_ELEMENTS = 2**31 - 1

Run = Callable[[Values, Copies], Tensor]


class Unfit(Exception):
    """Says why some nodes stay in PyTorch."""


@dataclass(frozen=True)
class Context:
    """What a task is bound under."""

    options: Options
    precision: Precision
    planner: Planner  # of its graph
    stretch: int  # of that graph, as `Analysis` counts them


@dataclass(frozen=True)
class Kernel:
    run: Run
    variant: str
    source: str
    origin: str
    pack: str | None  # on the CPU, the one that would serve a GPU, if there is one
    remark: str = ""


@dataclass(frozen=True)
class Task(ABC):
    problem: Problem
    shape: tuple[int, ...]  # the result's, as are the order and the type
    order: Order
    dtype: torch.dtype

    @abstractmethod
    def bind(self, values: Values, context: Context) -> Kernel:
        """Raises Unfit if no pack covers it."""

    def allocator(self, device: torch.device) -> Callable[[], Tensor]:
        strides = dense_strides(self.shape, self.order)
        return functools.partial(
            torch.empty_strided, self.shape, strides, dtype=self.dtype, device=device
        )


@dataclass(frozen=True)
class Match(ABC):
    nodes: tuple[Node, ...]  # in the graph's order; only the last is read from outside

    # Whether its numbers may keep changing, since none becomes a part of a kernel.
    takes_any_numbers: ClassVar[bool] = False

    @functools.cached_property
    def inputs(self) -> tuple[Node, ...]:
        read = (item for node in self.nodes for item in node.all_input_nodes)
        return tuple(dict.fromkeys(item for item in read if item not in self.nodes))

    @property
    def dtype(self) -> torch.dtype:
        """The result's. Under autocast, that of an input may be another."""
        return example(self.nodes[-1]).dtype

    @property
    def takes_any_layout(self) -> bool:
        """Whether its inputs may have other strides than in eager."""
        return True

    def in_pytorch(self, values: Values, copies: Copies) -> Tensor:
        return self._original(*[values[node] for node in self.inputs])

    @functools.cached_property
    def _original(self) -> Callable[..., Tensor]:
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(copies[self.nodes[-1]])
        return GraphModule(nn.Module(), graph).forward  # type: ignore[no-any-return]

    @abstractmethod
    def task(self, values: Values) -> Task:
        """Reads only the sizes, strides and types of tensors. Raises Unfit."""

    def flops(self, values: Values) -> int:
        return 0

    @property
    def tf32_flag(self) -> Callable[[], bool] | None:
        """Reads whether torch would now use TF32 for it. None if it never would."""
        return None


@dataclass(frozen=True)
class Single(Match):
    """One operator, whose numbers are sizes."""

    takes_any_numbers = True

    def blank_result(self, values: Values) -> Tensor:
        """On the meta device, with the sizes and strides that PyTorch would give it."""
        blanks = (
            torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            if isinstance(value, Tensor)
            else value
            for value in map(values.__getitem__, self.inputs)
        )
        return self._original(*blanks)


def check_counts(*shapes: Sequence[int]) -> None:
    counts = [math.prod(shape) for shape in shapes]
    if min(counts) == 0:
        raise Unfit("a tensor is empty")
    if max(counts) > _MOST_ELEMENTS:
        raise Unfit("a tensor has 2**31 elements or more")
