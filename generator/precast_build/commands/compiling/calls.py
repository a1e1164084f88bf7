"""Finds each call's operator in the pack, whose signature says what the call reads and writes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from precast_build.core.errors import BuildError
from precast_build.spec.cpu import CAPABILITIES
from precast_build.spec.model_graph import CPU, CUDA, Call, Graph
from precast_build.spec.operator_table import Operator
from precast_build.spec.signature import INPUT, OUTPUT, Operand, Signature


@dataclass(frozen=True, eq=False)
class TargetCall:
    """A call on one target."""

    position: int  # among the graph's calls
    call: Call
    rows: tuple[Operator, ...]  # one for each of the target's architectures

    @property
    def node(self) -> str:
        return self.call.nodes[-1]

    @property
    def signature(self) -> Signature:
        return self.rows[0].signature

    @functools.cached_property
    def reads(self) -> list[str]:
        return [buffer for operand, buffer in self._operands() if operand.role != OUTPUT]

    @functools.cached_property
    def writes(self) -> list[str]:
        return [buffer for operand, buffer in self._operands() if operand.role != INPUT]

    def expressions(self, graph: Graph) -> Iterator[str]:
        yield from self.call.sizes.values()
        yield from (value for value in self.call.scalars.values() if isinstance(value, str))
        for view in self.call.operands.values():
            yield from (graph.buffers[view.buffer].count, view.offset, *view.strides)

    def _operands(self) -> Iterator[tuple[Operand, str]]:
        for operand in self.signature.operands:
            if view := self.call.operands.get(operand.name):
                yield operand, view.buffer


def calls_on(
    target: str, graph: Graph, operators: Sequence[Operator], end: int
) -> list[TargetCall]:
    """The target's among the graph's first `end` calls."""
    rows: dict[str, list[Operator]] = {}
    for row in operators:
        if (CPU if row.architecture in CAPABILITIES else CUDA) == target:
            rows.setdefault(row.signature.name, []).append(row)
    found = []
    for position, call in enumerate(graph.calls[:end]):
        if target not in call.targets:
            continue
        suited = [row for row in rows.get(call.operator, ()) if _has_attributes(row, call)]
        if (count := len({row.signature for row in suited})) != 1:
            raise BuildError(
                f"node {call.nodes[-1]} calls {call.operator} with {dict(call.attributes)}, "
                f"of which its catalog has {count} for {target}"
            )
        found.append(TargetCall(position, call, tuple(suited)))
        _check_names(found[-1])
    return found


def _has_attributes(row: Operator, call: Call) -> bool:
    """As the dispatcher's `find_operator` decides it."""
    own = {(item.name, item.value) for item in row.signature.attributes}
    opt_in = {(item.name, item.value) for item in row.signature.attributes if item.is_opt_in}
    return opt_in <= set(call.attributes.items()) <= own


def _check_names(item: TargetCall) -> None:
    call, signature = item.call, item.signature
    needed = {
        "size": {size.name: size.default is None for size in signature.sizes},
        "scalar": {scalar.name: scalar.default is None for scalar in signature.scalars},
        "operand": {o.name: not (o.is_optional or o.chosen_by) for o in signature.operands},
    }
    for noun, given in (("size", call.sizes), ("scalar", call.scalars), ("operand", call.operands)):
        for name in sorted({*given, *needed[noun]}):
            if name not in needed[noun]:
                raise BuildError(f"node {item.node}: {call.operator} has no {noun} {name}")
            if needed[noun][name] and name not in given:
                raise BuildError(f"node {item.node}: {call.operator} needs the {noun} {name}")
