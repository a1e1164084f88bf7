"""Runs one match of a compiled graph: on a kernel if a pack has one, and otherwise in PyTorch."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from precast._operators.routines.precision import Precision
from precast._spec.catalog_text import Problem
from precast.torch._graph.analysis import Analysis
from precast.torch._graph.copies import Copies, Planner
from precast.torch._graph.options import Options
from precast.torch._graph.tasks import Context, Kernel, Match, Unfit
from precast.torch._graph.values import Values, is_static, is_tensor

_MOST_NUMBERS = 16  # sets of them that one partition tries, since each makes another routine
_MOST_REFUSALS = 256  # sets of sizes that it remembers, of those that no kernel could ever serve


@dataclass(frozen=True, eq=False)
class Outcome:
    """What became of some operators, at one set of sizes."""

    operators: str
    problem: Problem | None
    flops: int
    kernel: Kernel | None = None
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Visit:
    """One call of a graph."""

    options: Options
    planner: Planner
    copies: Copies
    outcomes: list[Outcome]  # so far


class Partition:
    __name__ = "partition"  # in the graph's code

    def __init__(self, match: Match, analysis: Analysis) -> None:
        self.match = match
        names = (analysis.operators[node].name for node in match.nodes)
        self.operators = " ".join(name for name in names if name != "identity")
        self._stretch = analysis.stretch[match.nodes[-1]]
        self._tf32_flag = match.tf32_flag
        self._inputs = inputs = match.inputs
        self._numbers = [index for index, node in enumerate(inputs) if not is_tensor(node)]
        # Dynamo's guards hold the strides of a graph's inputs, and their sizes unless symbolic.
        self._varying = [
            index
            for index, node in enumerate(inputs)
            if is_tensor(node) and not (node.op == "placeholder" and is_static(node))
        ]
        self._outcomes: dict[Any, Outcome] = {}
        self._refusals: dict[tuple[str, int], Outcome] = {}  # by the reason and the FLOPs
        self._refused_keys: deque[Any] = deque()
        self._numbers_seen: set[tuple[Any, ...]] = set()

    def __call__(self, visit: Visit, *arguments: Any) -> Tensor:
        values = dict(zip(self._inputs, arguments, strict=True))
        allows_tf32 = self._tf32_flag is not None and self._tf32_flag()
        key = (
            tuple([(arguments[i].shape, arguments[i].stride()) for i in self._varying]),
            self._numbers_key(arguments) if self._numbers else (),
            allows_tf32,
        )
        if (outcome := self._outcomes.get(key)) is None:
            precision = Precision(tf32=allows_tf32, fast_math=visit.options.fast_math)
            context = Context(visit.options, precision, visit.planner, self._stretch)
            outcome = self._decide(values, context, is_steady=key[1] is not None)
            outcome = self._remember(key, outcome)
        visit.outcomes.append(outcome)
        if outcome.kernel is None:
            return self.match.in_pytorch(values, visit.copies)
        return outcome.kernel.run(values, visit.copies)

    def _remember(self, key: Any, outcome: Outcome) -> Outcome:
        """Attention over a cache meets new sizes in each call, so refusals must not pile up."""
        if outcome.problem is None:
            outcome = self._refusals.setdefault((outcome.reason, outcome.flops), outcome)
            self._refused_keys.append(key)
            if len(self._refused_keys) > _MOST_REFUSALS:
                self._outcomes.pop(self._refused_keys.popleft(), None)
        self._outcomes[key] = outcome
        return outcome

    def _numbers_key(self, arguments: tuple[Any, ...]) -> tuple[str, ...] | None:
        numbers = tuple([repr(arguments[index]) for index in self._numbers])  # 0.0 is not -0.0
        if self.match.takes_any_numbers:
            return numbers
        if len(self._numbers_seen) < _MOST_NUMBERS:
            self._numbers_seen.add(numbers)
        return numbers if numbers in self._numbers_seen else None

    def _decide(self, values: Values, context: Context, *, is_steady: bool) -> Outcome:
        problem, flops = None, self.match.flops(values)
        try:
            if not is_steady:
                raise Unfit("one of its numbers keeps changing: pass it as a tensor")
            _check_plain(values)
            task = self.match.task(values)
            problem = task.problem
            return Outcome(self.operators, problem, flops, task.bind(values, context))
        except Unfit as reason:
            return Outcome(self.operators, problem, flops, reason=str(reason))


def _check_plain(values: Values) -> None:
    """Tracing shows neither of these, though Dynamo compiles again when they change."""
    tensors = (value for value in values.values() if isinstance(value, Tensor))
    if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
        raise Unfit("it works on a subclass of Tensor")
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise Unfit("it runs under forward-mode differentiation or a torch.func transform")
