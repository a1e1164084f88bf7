"""Writes a tensor's term as a catalog's table of the kind `formula`."""

from __future__ import annotations

import hashlib
import json
from typing import Any, NamedTuple

from precast.torch._graph.lowering import terms
from precast.torch._graph.lowering.sizes import Size, postfix, product, symbols_in
from precast.torch._graph.lowering.tensors import Tensor
from precast.torch._graph.lowering.terms import Memory, Term
from precast.torch._graph.values import type_name

_NAME_DIGITS = 12


class Formula(NamedTuple):
    table: dict[str, Any]
    inputs: tuple[Memory, ...]
    symbols: tuple[Any, ...]


def named(table: dict[str, Any]) -> dict[str, Any]:
    """After its content, so that layers which do the same share a kernel."""
    digest = hashlib.sha256(json.dumps(table).encode()).hexdigest()[:_NAME_DIGITS]
    return {"kind": table["kind"], "name": f"{table['kind'][0]}{digest}"} | table


def formula_of(tensor: Tensor, row: Term | None = None, is_check: bool = False) -> Formula:
    """It writes the tensor densely. Its term may reduce `row`, which is its last axis or none."""
    outer = [axis for axis in tensor.axes if axis.word != 1 and axis is not row]
    term, axes = _merged(terms.to(terms.TYPES[tensor.dtype], tensor.term), outer)
    axes = [*axes, row] if row else axes or [terms.new_axis(1)]
    writer = _Writer(axes)
    for part in terms.parts_of(term):
        writer.add(part)
    table: dict[str, Any] = {
        "kind": "formula",
        "dtype": type_name(tensor.dtype),
        "inputs": [[type_name(item.dtype), writer.size(item.count)] for item in writer.inputs],
        "axes": [writer.size(axis.word) for axis in axes],
        "windows": [writer.size(axis.word) for axis in writer.windows],
        "steps": writer.steps,
    }
    if is_check:
        table["check"] = True
    symbols = tuple(sorted(writer.symbols, key=str))
    return Formula(named(table | {"sizes": list(map(str, symbols))}), tuple(writer.inputs), symbols)


def _merged(term: Term, axes: list[Term]) -> tuple[Term, list[Term]]:
    """Fewer axes cost fewer divisions, and make longer rows."""
    merged: list[Term] = []
    for axis in axes:
        if merged and terms.can_merge(term, merged[-1], axis):
            outer = merged.pop()
            both = terms.new_axis(product((outer.word, axis.word)))
            term = terms.substitute(term, {outer: terms.index(0, {}), axis: terms.position(both)})
            axis = both
        merged.append(axis)
    return term, merged


class _Writer:
    def __init__(self, axes: list[Term]) -> None:
        self._names = {axis: f"i{number}" for number, axis in enumerate(axes)}
        self.inputs: list[Memory] = []
        self.windows: list[Term] = []
        self.steps: list[list[str]] = []
        self.symbols: set[Any] = set()

    def size(self, size: Size) -> str:
        self.symbols |= symbols_in(size)
        return postfix(size)

    def add(self, term: Term) -> None:
        if term.operation != "axis":
            words = [term.operation, *self._words(term)]
            self._names[term] = f"v{len(self.steps)}"
            self.steps.append(words)

    def _name(self, term: Term) -> str:
        if term not in self._names:
            self._names[term] = f"k{len(self.windows)}"
            self.windows.append(term)
        return self._names[term]

    def _words(self, term: Term) -> list[str]:
        operation, arguments = term.operation, list(map(self._name, term.arguments))
        if operation == "index":
            offset, *factors = map(self.size, term.word)
            pairs = sorted(zip(arguments, factors, strict=True))
            return [offset, *(word for pair in pairs for word in pair)]
        if operation == "load":
            if term.word not in self.inputs:
                self.inputs.append(term.word)
            return [str(self.inputs.index(term.word)), *arguments]
        if operation == "number":
            return [term.type, term.word]
        if operation == "to":
            return [term.type, *arguments]
        if operation == "round":
            return [type_name(term.word), *arguments]
        if operation in terms.REDUCTIONS:
            return [self._name(term.word), *arguments]
        return arguments
