"""Collects the calls of a model, and stores the tensors that they read."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from precast._spec.catalog_text import Problem
from precast.torch._graph.lowering import terms
from precast.torch._graph.lowering.formulas import Formula, formula_of
from precast.torch._graph.lowering.sizes import (
    Dimensions,
    Shape,
    Size,
    at,
    is_multiple,
    product,
)
from precast.torch._graph.lowering.tensors import Strided, Tensor, constant, in_memory
from precast.torch._graph.lowering.terms import Memory, Term

ALIGNMENT = 16  # bytes


@dataclass
class Call:
    operator: str
    needs: dict[str, Any] | Problem  # its table in the catalog, or a routine's case at any sizes
    sizes: Mapping[str, Size]
    inputs: Mapping[str, Strided]  # A contiguous one has no strides.
    outputs: Mapping[str, Memory]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    scalars: Mapping[str, Any] = field(default_factory=dict)
    nodes: tuple[str, ...] = ()
    target: str = ""
    failure: str = ""  # of a check


def whole(memory: Memory) -> Strided:
    return Strided(memory, 0, ())


class Calls:
    """A call whose result nothing reads is dropped in the end, so a rule may make one in vain."""

    def __init__(self, dimensions: Dimensions, target: str, has_checks: bool = False) -> None:
        self.dimensions, self.target = dimensions, target
        self.nodes: tuple[str, ...] = ()  # those that are being lowered
        self.made: list[Call] = []
        # Checks apply where all these hold. Each is a term without axes, such as a branch's flag.
        self.conditions: list[Term] = [terms.as_term(has_checks)]
        self._results: dict[Any, Memory] = {}

    def add(self, call: Call) -> None:
        call.nodes, call.target = self.nodes, self.target
        self.made.append(call)

    def write(self, tensor: Tensor, row: Term | None = None, is_shared: bool = True) -> Tensor:
        """The same values in dense memory. The term may reduce the axis `row`.

        If the memory `is_shared`, it may be that of an earlier call which did the same.
        """
        return self._call(formula_of(tensor, row), tensor, is_shared)

    def check(self, fails: Tensor, failure: str) -> None:
        """Has the model raise with this message, if any element is true."""
        term = functools.reduce(Term.__and__, self.conditions, fails.term)
        if terms.known_value(term) != 0:
            fails = Tensor(torch.bool, tuple(a for a in fails.axes if a in term.axes), term)
            self._call(formula_of(fails, is_check=True), fails, True, failure)

    def _call(self, formula: Formula, tensor: Tensor, is_shared: bool, failure: str = "") -> Tensor:
        table, inputs, symbols = formula
        if (key := (table["name"], inputs)) not in self._results or not is_shared:
            y = self._results[key] = Memory(tensor.dtype, product(tensor.shape))
            operands = {f"input{number}": whole(item) for number, item in enumerate(inputs)}
            sizes = {str(symbol): symbol for symbol in symbols}
            self.add(Call(f"_{table['name']}", table, sizes, operands, {"y": y}, failure=failure))
        return in_memory(self._results[key], tensor.shape)

    def stored(self, tensor: Tensor, row: Term | None = None) -> Tensor:
        """The same values in memory, in the order of its inputs, and with none repeated."""
        if tensor.strided:
            return tensor
        row = row if row and row.word != 1 else None
        order = sorted(self.order_of(tensor), key=lambda axis: axis is row)
        kept = tuple(axis for axis in order if axis in tensor.term.axes)
        if row and not any(part.word is row for part in terms.parts_of(tensor.term)):
            row = None
        written = self.write(Tensor(tensor.dtype, kept, tensor.term), row)
        return Tensor(tensor.dtype, tensor.axes, written.at(*map(terms.position, kept)))

    def reusable(self, tensor: Tensor) -> Tensor:
        """In a form whose elements may be read many times."""
        return tensor if tensor.is_cheap else self.stored(tensor)

    def dense(self, tensor: Tensor) -> Strided:
        """As a contiguous operand."""
        if not (tensor.is_dense and self.is_aligned(tensor)):
            data = tensor.data
            if data is not None and data.is_floating_point():
                tensor = constant(data.clone(memory_format=torch.contiguous_format))
            else:
                tensor = self.write(tensor)
        assert tensor.strided
        return tensor.strided._replace(strides=())

    def is_aligned(self, tensor: Tensor, strides: Sequence[Size] = ()) -> bool:
        assert tensor.strided
        count = ALIGNMENT // tensor.dtype.itemsize
        return all(is_multiple(size, count) for size in (tensor.strided.offset, *strides))

    def converted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Like `cast`, but a constant stays one."""
        if dtype == tensor.dtype or tensor.data is None:
            return tensor.cast(dtype)
        return constant(tensor.data.to(dtype))

    def reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        if found := tensor.reshaped(shape):
            return found
        if tensor.data is not None:
            return constant(tensor.data.reshape(shape))
        found = self.stored(tensor).reshaped(shape) or self.write(tensor).reshaped(shape)
        assert found
        return found

    def broadcast(self, tensor: Tensor, shape: Shape) -> Tensor:
        is_repeated = product(shape) != product(tensor.shape)
        return (self.reusable(tensor) if is_repeated else tensor).expanded(shape)

    def order_of(self, tensor: Tensor) -> list[Term]:
        """That of its largest input in memory. Axes that this lacks keep their places."""
        usual = self.dimensions.usual

        def weight(load: Term) -> tuple[int, bool]:
            own = (axis.word for axis in load.axes if axis in tensor.axes)
            return at(product(own), usual), load.word.data is None

        @functools.cache
        def stride(term: Term, axis: Term) -> int:
            if term.operation == "index":
                factors = terms.linear_parts(term)[1].items()
                return sum(abs(at(f, usual)) * stride(atom, axis) for atom, f in factors)
            return max((stride(item, axis) for item in term.arguments), default=int(term is axis))

        loads = [part for part in terms.parts_of(tensor.term) if part.operation == "load"]
        if not loads:
            return list(tensor.axes)
        largest = max(loads, key=weight)
        own = [axis for axis in tensor.axes if axis in largest.axes]
        moved = dict(zip(own, sorted(own, key=lambda axis: -stride(largest, axis)), strict=True))
        return [moved.get(axis, axis) for axis in tensor.axes]
