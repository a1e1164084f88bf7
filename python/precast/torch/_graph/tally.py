"""Counts what ran, for each result of `torch.compile`.

Dynamo shares a graph among everything that was compiled from the same code, so a graph cannot say
whose it is. The call that is running it can: each has a context object of its own.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import nn
from torch._dynamo import eval_frame

from precast.torch._graph.matcher import Left
from precast.torch._graph.partition import Outcome
from precast.torch._graph.values import evaluate


@dataclass(frozen=True, eq=False)
class Leftovers:
    """The operators of one graph that no partition holds."""

    left: list[Left]
    symbols: tuple[Any, ...]

    def outcomes(self, sizes: tuple[int, ...]) -> Iterator[Outcome]:
        known = dict(zip(self.symbols, sizes, strict=True))
        for item in self.left:
            yield Outcome(item.operator, None, evaluate(item.flops, known), reason=item.reason)


@dataclass
class Tally:
    _partitions: Counter[Outcome] = field(default_factory=Counter)
    _graphs: Counter[tuple[Leftovers, tuple[int, ...]]] = field(default_factory=Counter)

    def add(self, outcomes: list[Outcome], leftovers: Leftovers, sizes: tuple[int, ...]) -> None:
        self._partitions.update(outcomes)
        self._graphs[leftovers, sizes] += 1

    def counts(self) -> Iterator[tuple[Outcome, int]]:
        yield from list(self._partitions.items())
        for (leftovers, sizes), calls in list(self._graphs.items()):
            yield from ((outcome, calls) for outcome in leftovers.outcomes(sizes))


_TALLIES: weakref.WeakKeyDictionary[Any, Tally] = weakref.WeakKeyDictionary()


def tally_of_caller() -> Tally:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is vars(eval_frame) and _is_context(owner := frame.f_locals.get("self")):
            return _TALLIES.get(owner) or _TALLIES.setdefault(owner, Tally())
        frame = frame.f_back
    return Tally()  # the backend was called directly, so `coverage` has nothing to be asked about


def tallies_of(compiled: Any) -> list[Tally]:
    """Those of a compiled function or module, and of the compiled parts of any module."""
    functions = [compiled]
    if isinstance(compiled, nn.Module):
        names = ("forward", "_compiled_call_impl")
        functions = [getattr(part, name, None) for part in compiled.modules() for name in names]
    contexts = dict.fromkeys(filter(_is_context, map(_owner, functions)))
    return [_TALLIES[context] for context in contexts if context in _TALLIES]


def _owner(function: Any) -> Any:
    if isinstance(module := getattr(function, "__self__", None), eval_frame.OptimizedModule):
        return module.dynamo_ctx
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    return function.__closure__[names.index("self")].cell_contents if "self" in names else None


def _is_context(value: Any) -> bool:
    return isinstance(value, eval_frame.OptimizeContext)
