"""Cuts the calls into stages, and sets apart those that can run when the model is loaded."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from precast_build.commands.compiling.calls import TargetCall, calls_on
from precast_build.core.errors import BuildError
from precast_build.spec.expression import names_in
from precast_build.spec.model_graph import Graph
from precast_build.spec.operator_table import Operator
from precast_build.spec.signature import UPDATED

_MOST_NAMED = 20  # nodes in a message


@dataclass(frozen=True)
class Work:
    """What one stage does on one target."""

    target: str
    setup: list[TargetCall]
    calls: list[TargetCall]
    given: list[str]  # the buffers that it reads from the caller or from an earlier stage

    @property
    def written(self) -> set[str]:
        return {buffer for call in self.calls for buffer in call.writes}


def cut_into_stages(
    graph: Graph,
    operators: Sequence[Operator],
    cuts: Sequence[str],
    targets: Sequence[Sequence[str]],
) -> list[list[Work]]:
    """`targets` has those of each stage, and each stage but the last ends with one of `cuts`."""
    ends = [*(_end_of(node, graph) for node in cuts), len(graph.calls)]
    held = {port.buffer for port in (*graph.inputs, *graph.outputs)}  # by the caller
    stages: list[list[Work]] = []
    # What a later stage is given must be written in every call, and so the last comes first.
    for start, end, own in reversed(list(zip([0, *ends], ends, targets, strict=False))):
        works = [_work(t, calls_on(t, graph, operators, end), start, graph, held) for t in own]
        if not all(work.calls for work in works):
            raise BuildError(
                f"stage {len(ends) - len(stages)} would compute nothing: give --split nodes "
                "before the model's last, in the order in which they run"
                if cuts
                else "the model computes nothing"
            )
        held |= {buffer for work in works for buffer in work.given}
        stages.insert(0, works)
    _check_flow(graph, stages)
    return stages


def _end_of(node: str, graph: Graph) -> int:
    for position, call in reversed(list(enumerate(graph.calls))):
        if node in call.nodes:
            return position + 1
    names = list(dict.fromkeys(call.nodes[-1] for call in graph.calls))
    sample = ", ".join(names[:: len(names) // _MOST_NAMED + 1])
    raise BuildError(f"--split: the model computes no node {node}: name one such as {sample}")


def _work(
    target: str, calls: list[TargetCall], start: int, graph: Graph, held: Collection[str]
) -> Work:
    """`calls` are all up to the stage's end, since its setup may need some of earlier stages."""
    changing = _changing_buffers(calls, graph, held)
    own = [c for c in calls if c.position >= start and not changing.isdisjoint(c.writes)]
    needed = {buffer for call in own for buffer in call.reads} - changing
    setup = []
    for call in reversed(calls):
        if not needed.isdisjoint(call.writes):
            setup.append(call)
            needed.update(call.reads)
    given: dict[str, None] = {}
    written: set[str] = set()
    for call in own:
        given |= {name: None for name in call.reads if name in changing and name not in written}
        written.update(call.writes)
    return Work(target, setup[::-1], own, list(given))


def _changing_buffers(calls: list[TargetCall], graph: Graph, held: Collection[str]) -> set[str]:
    """Those that are neither constants, nor computed from constants alone at fixed sizes."""
    written = {buffer for call in calls for buffer in call.writes}
    unwritten = {name for name, item in graph.buffers.items() if item.start is None} - written
    changing = {*held, *unwritten}
    for call in calls:
        updates = any(operand.role == UPDATED for operand in call.signature.operands)
        if updates or call.call.failure or any(map(names_in, call.expressions(graph))):
            changing.update(call.writes)
    count = -1
    while count != len(changing):  # A second pass finds the other writers of a buffer's parts.
        count = len(changing)
        for call in calls:
            if not changing.isdisjoint(call.reads + call.writes):
                changing.update(call.writes)
    return changing


def _check_flow(graph: Graph, stages: list[list[Work]]) -> None:
    filled = {port.buffer for port in graph.inputs}
    constants = {name for name, buffer in graph.buffers.items() if buffer.start is not None}
    for works in stages:
        for work in works:
            if missing := [name for name in work.given if name not in filled]:
                raise BuildError(f"on {work.target}, {missing[0]} is read before it is written")
            if fixed := work.written & {*constants, *(port.buffer for port in graph.inputs)}:
                raise BuildError(f"a call writes {min(fixed)}, which is an input or a constant")
            if shared := work.written & filled:
                raise BuildError(
                    f"--split: two stages would write parts of {min(shared)}: "
                    "cut before or after all of those"
                )
        filled |= set.intersection(*(work.written for work in works))
    if missing := [port.name for port in graph.outputs if port.buffer not in filled]:
        raise BuildError(f"no call writes the output {missing[0]} on every device")
