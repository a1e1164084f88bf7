"""A rule lowers an ATen operator. It takes a `Site`, and then the arguments in their order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from precast.torch._graph.lowering.calls import Calls
from precast.torch._graph.lowering.sizes import Shape
from precast.torch._graph.lowering.tensors import Tensor, computed

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}  # by an operator's name, alone or with its overload's


class Declined(Exception):
    """A rule leaves this use of its operator to torch's definition of it, or to TVM."""


class Result(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    is_read: bool = True


@dataclass(frozen=True)
class Site:
    """One use of an operator."""

    calls: Calls
    name: str
    results: tuple[Result, ...]
    node: Any = None  # of the graph, for the rare rule that needs what was traced

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype

    def computed(self, element: Callable[..., Any]) -> Tensor:
        return computed(self.shape, self.dtype, element)

    def elementwise(self, function: Callable[..., Any], *operands: Any) -> Tensor:
        """`function` gets a term for each operand that is a tensor, and the others as they are."""
        wide = [
            self.calls.broadcast(x, self.shape) if isinstance(x, Tensor) else x for x in operands
        ]

        def element(*indices: Any) -> Any:
            return function(*(x.at(*indices) if isinstance(x, Tensor) else x for x in wide))

        return self.computed(element)

    def only_first(self, tensor: Tensor) -> list[Tensor | None]:
        """For an operator whose further results serve only to train."""
        if any(result.is_read for result in self.results[1:]):
            raise Declined
        return [tensor, *[None] * len(self.results[1:])]


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
