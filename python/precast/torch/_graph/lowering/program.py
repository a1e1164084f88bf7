"""Lowers a whole program: for each target, or in stages that each have their own."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from precast._spec.errors import InputError
from precast.torch._graph import exported
from precast.torch._graph.archive import Program
from precast.torch._graph.lowering import guards, terms
from precast.torch._graph.lowering.branches import enter_branch, inline_branches, leave_branch
from precast.torch._graph.lowering.calls import Call, Calls
from precast.torch._graph.lowering.sizes import (
    Dimensions,
    Range,
    Unsupported,
    product,
    read_size,
)
from precast.torch._graph.lowering.tensors import Tensor, in_memory
from precast.torch._graph.lowering.terms import Memory
from precast.torch._graph.lowering.walk import Walk
from precast.torch._graph.values import SYMBOLIC, example, is_tensor

_MOST_SUGGESTED = 8


@dataclass
class Lowered:
    dimensions: Dimensions
    samples: dict[Any, list[int]]  # the values of each symbol that kernels are chosen for
    inputs: dict[str, Tensor]
    outputs: list[list[Tensor]] = field(default_factory=list)  # for each list of calls
    calls: list[Call] = field(default_factory=list)
    # The nodes that cannot be compiled, by their operator and the reason.
    refused: dict[tuple[str, str], dict[str, None]] = field(
        default_factory=lambda: defaultdict(dict)
    )


def lower(
    program: Program,
    weights: Mapping[str, torch.Tensor],
    chosen: Mapping[str, Sequence[int]],
    routes: Sequence[Sequence[str]],
    cuts: Sequence[str] = (),
) -> Lowered:
    """Each route has a target for each stage, and gets a list of calls. It changes the graph.

    `chosen` has the sizes to tune for on some dynamic axes, named like `input_ids.0`.
    """
    module = program.graph_module
    specs = program.graph_signature.input_specs
    kinds = dict(zip(module.graph.find_nodes(op="placeholder"), specs, strict=True))
    given = [node for node, spec in kinds.items() if spec.kind == InputKind.USER_INPUT]
    symbols, dimensions, samples = _dimensions(program, given, chosen)
    ports = {node: _input(node, symbols) for node in given if is_tensor(node)}
    lowered = Lowered(dimensions, samples, {node.name: x for node, x in ports.items()})
    constants = {n: weights[spec.target] for n, spec in kinds.items() if spec.target in weights}
    _refuse_state(program)
    exported.inline_regions(module)
    inline_branches(module)
    for route in routes:
        calls = Calls(dimensions, route[0], has_checks=True)
        walk = Walk(calls, module, constants | ports, symbols)
        ends = _run_stages(walk, calls, route, cuts)
        for node, reason in walk.refused.items():
            lowered.refused[str(node.target), reason][node.name] = None
        outputs = _outputs(calls, walk.results(), lowered.inputs)
        live = _needed(calls.made, outputs)
        if not walk.refused:
            _mark_cuts(calls.made, live, ends, cuts)
        lowered.outputs.append(outputs)
        lowered.calls += calls.made if walk.refused else live
    if not lowered.refused:
        shapes = {name: x.shape for name, x in lowered.inputs.items()}
        guards.enforce(program.guards, shapes, dimensions)
    return lowered


def _dimensions(
    program: Program, inputs: list[Node], chosen: Mapping[str, Sequence[int]]
) -> tuple[dict[Any, Any], Dimensions, dict[Any, list[int]]]:
    for node in inputs:
        if isinstance(example(node), SYMBOLIC):
            raise InputError(f"its input {node.name} is a dynamic number: pass that as a tensor")
    axes = list(exported.dynamic_axes(inputs))
    samples = exported.samples_of(axes, program.range_constraints, chosen)
    symbols = {s: sympy.Symbol(s.name, integer=True, positive=True) for s in samples}
    ranges = {}
    for axis in sorted(axes, key=lambda axis: axis.name in chosen):
        least, most = exported.bounds_of(axis, program.range_constraints)
        usual = max(samples[axis.symbol]) if axis.name in chosen else axis.solve(axis.traced)
        ranges[symbols[axis.symbol]] = Range(least, most, usual or least)
    return symbols, Dimensions(ranges), {symbols[s]: values for s, values in samples.items()}


def _input(node: Node, symbols: Mapping[Any, Any]) -> Tensor:
    value = example(node)
    if value.dtype not in terms.TYPES:
        raise InputError(f"its input {node.name} is {value.dtype}: export it with float32 there")
    try:
        shape = tuple(read_size(size, symbols) for size in value.shape)
    except Unsupported:
        raise InputError(f"an axis of {node.name} is no Dim: give it one of its own") from None
    if 0 in shape:
        raise InputError(f"its input {node.name} is empty: export it with a size of at least 1")
    return in_memory(Memory(value.dtype, product(shape)), shape)


def _refuse_state(program: Program) -> None:
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise InputError(
                f"it updates {spec.target}, but a compiled model has no state: call model.eval() "
                "before exporting, and return what changes as a new tensor"
            )


def _run_stages(walk: Walk, calls: Calls, route: Sequence[str], cuts: Sequence[str]) -> list[int]:
    """Gives the number of calls that had been made at each cut."""
    nodes = walk.analysis.nodes
    places = {
        node.name: place
        for place, node in enumerate(nodes)
        if node.op == "call_function" and node.target not in (enter_branch, leave_branch)
    }
    for cut in cuts:
        if cut not in places:
            near = [name for name in places if name.startswith(cut.rstrip("_0123456789"))]
            names = ", ".join((near or list(places))[:_MOST_SUGGESTED])
            raise InputError(f"it has no node {cut} to split at: choose one such as {names}")
    bounds = [0, *(places[cut] + 1 for cut in cuts), len(nodes)]
    if bounds != sorted(set(bounds)):
        raise InputError(f"it cannot be split at {', '.join(cuts)}: list them in the graph's order")
    ends = []
    for calls.target, (start, stop) in zip(route, itertools.pairwise(bounds), strict=True):
        walk.lower(nodes[start:stop])
        walk.settle(nodes[stop - 1])
        ends.append(len(calls.made))
    return ends[:-1]


def _outputs(calls: Calls, results: Sequence[Any], inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """Each is the whole of some memory that no other input or output has."""
    taken = {x.strided.memory for x in inputs.values() if x.strided}
    outputs = []
    for result in results:
        if result is None:
            continue
        if not isinstance(result, Tensor) or 0 in result.shape:
            raise InputError("it returns a number or an empty tensor: return only tensors")
        memory = result.strided.memory if result.strided and result.is_dense else None
        is_own = memory and memory.data is None and memory not in taken
        if not (memory and is_own and memory.count == product(result.shape)):
            result = calls.write(result, is_shared=False)
        assert result.strided
        taken.add(result.strided.memory)
        outputs.append(result)
    return outputs


def _needed(calls: Sequence[Call], outputs: Sequence[Tensor]) -> list[Call]:
    wanted, needed = {y.strided.memory for y in outputs if y.strided}, []
    for call in reversed(calls):
        if call.failure or wanted.intersection(call.outputs.values()):
            needed.append(call)
            wanted.update(item.memory for item in call.inputs.values())
    return needed[::-1]


def _mark_cuts(
    made: Sequence[Call], live: Sequence[Call], ends: Sequence[int], cuts: Sequence[str]
) -> None:
    """A stage's last call is the last to name the node at which it ends."""
    is_live = set(map(id, live))
    for stage, (start, stop) in enumerate(
        itertools.pairwise([0, *ends, len(made)]) if cuts else ()
    ):
        own = [call for call in made[start:stop] if id(call) in is_live]
        if not own:
            cut = cuts[min(stage, len(cuts) - 1)]
            raise InputError(f"a stage beside {cut} would have nothing to do: split it elsewhere")
        for call in own:
            call.nodes = tuple(name for name in call.nodes if name not in cuts[:stage])
        own[-1].nodes += tuple(cut for cut in cuts[stage : stage + 1] if cut not in own[-1].nodes)
