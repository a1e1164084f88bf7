"""The problems of a `torch.export` program, at samples of its dynamic sizes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from precast._spec.catalog_text import Problem
from precast._spec.errors import InputError
from precast.torch._graph.analysis import Analysis
from precast.torch._graph.archive import Program
from precast.torch._graph.partition import Outcome, Partition
from precast.torch._graph.report import Coverage, describe, share_of
from precast.torch._graph.rewriting import Rewritten, rewrite
from precast.torch._graph.tally import Leftovers
from precast.torch._graph.tasks import Single, Unfit
from precast.torch._graph.values import SYMBOLIC, Sizes, as_traced, evaluate, example, expression

_STEP = 4  # a tuned choice serves sizes from half to twice its own
_MOST_STEPS = 3
# Regions that Dynamo would trace in line, and how many arguments come before their graphs.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


@dataclass(frozen=True)
class Survey:
    problems: list[Problem]
    text: str  # what was taken, and what was left and why


@dataclass(frozen=True)
class Axis:
    name: str  # an input's, a dot, and a position
    size: Any  # an expression in one symbol
    traced: int

    @property
    def symbol(self) -> Any:
        return next(iter(self.size.free_symbols))

    def solve(self, size: int) -> int | None:
        """The symbol's value at which the axis has this size."""
        found = sympy.solve(self.size - size, self.symbol)
        return int(found[0]) if found else None


def survey(program: Program | ExportedProgram, chosen: Mapping[str, Sequence[int]]) -> Survey:
    """`chosen` has the sizes to use for some dynamic axes, named like `input_ids.0`.

    It changes the program's graph.
    """
    specs = program.graph_signature.input_specs
    kinds = dict(zip(program.graph_module.graph.find_nodes(op="placeholder"), specs, strict=True))
    weights = [
        n for n, spec in kinds.items() if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)
    ]
    axes = list(dynamic_axes([n for n in kinds if kinds[n].kind == InputKind.USER_INPUT]))
    samples = samples_of(axes, program.range_constraints, chosen)
    inline_regions(program.graph_module)
    rewritten = rewrite(Analysis(program.graph_module.graph, weights, inference=True))
    leftovers = Leftovers(rewritten.left, tuple(samples))
    outcomes: list[Outcome] = []
    for sizes in itertools.product(*samples.values()):
        outcomes += _outcomes(rewritten, dict(zip(samples, sizes, strict=True)))
        outcomes += leftovers.outcomes(sizes)
    rows = Coverage((outcome, 1) for outcome in outcomes).rows
    taken = [row for row in rows if row.identity]
    share = share_of(taken, rows)
    lines = [
        f"{axis.name} = "
        + ", ".join(str(evaluate(axis.size, {axis.symbol: n})) for n in samples[axis.symbol])
        for axis in axes
    ]
    lines += describe("Taken", taken) + describe("Left", [row for row in rows if not row.identity])
    lines.append(f"The catalog covers {share:.1%} of the convolution and linear FLOPs.")
    return Survey([outcome.problem for outcome in outcomes if outcome.problem], "\n".join(lines))


def dynamic_axes(inputs: list[Node]) -> Iterator[Axis]:
    for node in inputs:
        value = example(node)
        for position, size in enumerate(
            value.shape if isinstance(value, torch.Tensor) else [value]
        ):
            if len(getattr(found := expression(size), "free_symbols", ())) == 1:
                yield Axis(f"{node.name}.{position}", found, as_traced(size))


def samples_of(
    axes: list[Axis], ranges: Mapping[Any, Any], chosen: Mapping[str, Sequence[int]]
) -> dict[Any, list[int]]:
    """The values of each symbol."""
    by_name = {axis.name: axis for axis in axes}
    samples: dict[Any, set[int]] = {}
    for name, sizes in chosen.items():
        if name not in by_name:
            fix = f"use {', '.join(by_name)}" if axes else "export it with dynamic_shapes"
            raise InputError(f"the program has no dynamic axis {name}: {fix}")
        axis = by_name[name]
        low, high = bounds_of(axis, ranges)
        for size in sizes:
            if (value := axis.solve(size)) is None or not low <= value <= (high or value):
                raise InputError(
                    f"the program does not take {size} as {name}: choose a size in its range, "
                    "or export it with a wider one"
                )
            samples.setdefault(axis.symbol, set()).add(value)
    for axis in axes:
        if axis.symbol not in samples:
            (low, high), traced = bounds_of(axis, ranges), axis.solve(axis.traced)
            high = high or _STEP**2 * (traced or low)
            steps = [high // _STEP**count for count in range(_MOST_STEPS)]
            samples[axis.symbol] = {n for n in (low, traced, *steps) if n and low <= n <= high}
    return {symbol: sorted(values) for symbol, values in samples.items()}


def bounds_of(axis: Axis, ranges: Mapping[Any, Any]) -> tuple[int, int | None]:
    """Tracing assumes 2 or more, so a range from 2 stands for one from 1."""
    bounds = ranges.get(axis.symbol)
    if bounds is None:
        return 1, None
    low = int(bounds.lower) if bounds.lower.is_Integer and bounds.lower > 2 else 1
    return low, int(bounds.upper) if bounds.upper.is_Integer else None


def inline_regions(module: GraphModule) -> None:
    graph = module.graph
    for node in list(graph.nodes):
        if (count := _REGIONS.get(getattr(node.target, "__name__", ""))) is None:
            continue
        attribute, *operands = node.args[count:]
        inner = getattr(module, attribute.target)
        inline_regions(inner)
        # Dynamo has a call at each end of a region, which no partition crosses.
        with graph.inserting_before(node):
            graph.call_function(_change_of_mode)
            results = copy_into(module, inner, operands)
            graph.call_function(_change_of_mode)
        for user in list(node.users):
            assert user.target is operator.getitem
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)


def copy_into(module: GraphModule, inner: GraphModule, operands: Sequence[Any]) -> Any:
    """Gives the inner graph's results. Its attributes get new names, since theirs may be taken."""
    copies = dict(zip(inner.graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in inner.graph.find_nodes(op="get_attr"):
        names = (f"inlined_{number}" for number in itertools.count())
        name = next(name for name in names if not hasattr(module, name))
        setattr(module, name, operator.attrgetter(node.target)(inner))
        copies[node] = module.graph.create_node("get_attr", name)
        copies[node].meta = dict(node.meta)
    return module.graph.graph_copy(inner.graph, copies)


def _change_of_mode() -> None:
    """Stands for the call that turns gradients or autocast on or off."""


def _outcomes(rewritten: Rewritten, sizes: Sizes) -> Iterator[Outcome]:
    """Follows the layouts that the backend's values would have if a pack covered everything."""
    loose: dict[Node, Any] = {}

    def read(node: Node) -> Any:
        return loose[node] if node in loose else _blank(example(node), sizes)

    for node in rewritten.graph.nodes:
        if isinstance(partition := node.target, Partition):
            match = partition.match
            values = dict(zip(match.inputs, map(read, node.args[1:]), strict=True))
            try:
                task = match.task(values)
                loose[node] = task.allocator(torch.device("meta"))()
                yield Outcome(partition.operators, task.problem, match.flops(values))
            except Unfit as reason:
                if isinstance(match, Single):
                    loose[node] = match.blank_result(values)
                else:
                    loose[node] = read(match.nodes[-1])
                yield Outcome(partition.operators, None, match.flops(values), reason=str(reason))
        elif node in rewritten.loose:
            arguments, keywords = torch.fx.node.map_aggregate(
                torch.fx.node.map_arg((node.args, node.kwargs), read), _on_meta
            )
            loose[node] = node.target(*arguments, **keywords)


def _on_meta(argument: Any) -> Any:
    return torch.device("meta") if isinstance(argument, torch.device) else argument


def _blank(value: Any, sizes: Sizes) -> Any:
    if isinstance(value, torch.Tensor):
        shape, strides = (
            [evaluate(n, sizes) for n in item] for item in (value.shape, value.stride())
        )
        return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
    return evaluate(value, sizes) if isinstance(value, SYMBOLIC) else value
