"""The trial of one of the backend's formulas, whose steps its pack carries.

generator/precast_build/operators/formula/formula.py explains the steps. They are worked out here in
float64, for a sample of the result's elements.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from precast._bench.decoder.trial import Array, Right, Trial, poison
from precast._operators.matmul.epilogues import apply_function
from precast._spec.epilogues import FUNCTIONS
from precast._spec.expression import evaluate, names_in
from precast._spec.signature import Operand, Signature

Formula = Mapping[str, Any]  # the `axes`, `windows` and `steps` of its table

_SAMPLES = 4096
_LEAST_SIZE = 3  # Integer operands are smaller, since they are indices.
_SPANNED = 2**16  # elements of an input whose strides are sizes too
_SUMMING_ERROR = 2.0**-16  # relative to the largest result
_TYPES = {"float": np.float64, "integer": np.int64, "index": np.int64, "bool": np.bool_}
_REDUCTIONS = {"sum": np.add, "max": np.maximum}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"maximum": np.maximum, "minimum": np.minimum, "where": np.where},
    **{"equal": np.equal, "less": np.less, "at_most": np.less_equal, "and": np.bitwise_and},
    "quotient": lambda dividend, divisor: (dividend - np.fmod(dividend, divisor)) // divisor,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    **{name: functools.partial(apply_function, name) for name in FUNCTIONS},
}


def can_work_out(formula: Formula) -> bool:
    known = {"number", "index", "load", "to", *_REDUCTIONS, *_OPERATIONS}
    return "steps" in formula and all(step[0] in known for step in formula["steps"])


def formula_trials(signature: Signature, formula: Formula) -> Iterator[Trial]:
    random, sizes = np.random.default_rng(0), _small_sizes(signature, formula)
    *inputs, y = signature.operands
    least = 0.25 if any(step[0] == "rsqrt" for step in formula["steps"]) else -1  # for a variance
    arrays = {item.name: _random(item, sizes, least, random) for item in inputs}
    (count,) = y.shape_at(sizes)
    places = np.append(random.choice(count, min(count, _SAMPLES), replace=False), count - 1)
    extents = [evaluate(axis, sizes) for axis in formula["axes"]]
    if math.prod(extents) != count:  # Only reductions use the last axis.
        extents.pop()
    axes = {f"i{n}": index for n, index in enumerate(np.unravel_index(places, extents))}
    sample = _Steps(formula, sizes, list(arrays.values())).value(
        f"v{len(formula['steps']) - 1}", axes
    )
    values, slack = np.zeros(count), np.full(count, np.inf)  # Any number will do for the others.
    values[places] = sample
    slack[places] = float(ml_dtypes.finfo(y.dtype).eps) * np.abs(sample)
    slack += _SUMMING_ERROR * np.abs(sample).max()
    arrays["out"] = poison((count,), y.dtype)
    text = " ".join(f"{name}={size}" for name, size in sizes.items())
    yield Trial(signature.name.lstrip("_"), text, arrays, {}, {"out": Right(values, slack)}, sizes)


def _small_sizes(signature: Signature, formula: Formula) -> dict[str, int]:
    """A size that only counts an input's elements is large enough for every load."""
    words = (word for step in formula["steps"] if step[0] == "index" for word in step[1:])
    used = {name for text in (*formula["axes"], *words) for name in names_in(text)}
    return {
        size.name: _LEAST_SIZE + place % 3 if size.name in used else _SPANNED
        for place, size in enumerate(signature.sizes)
    }


def _random(
    operand: Operand, sizes: Mapping[str, int], least: float, random: np.random.Generator
) -> Array:
    if "float" in operand.dtype:
        return random.uniform(least, 1, operand.shape_at(sizes)).astype(operand.dtype)
    return random.integers(_LEAST_SIZE, size=operand.shape_at(sizes)).astype(operand.dtype)


class _Steps:
    def __init__(self, formula: Formula, sizes: Mapping[str, int], inputs: list[Array]) -> None:
        self._steps, self._inputs = formula["steps"], inputs
        self._size = functools.partial(evaluate, variables=sizes)
        self._extents = {f"k{n}": extent for n, extent in enumerate(formula["windows"])}
        self._extents[f"i{len(formula['axes']) - 1}"] = formula["axes"][-1]

    def value(self, name: str, known: dict[str, Any]) -> Any:
        """`known` has the indices along the axes and windows, and takes the steps' values."""
        if name not in known:
            known[name] = self._work_out(known, *self._steps[int(name[1:])])
        return known[name]

    def _work_out(self, known: dict[str, Any], operation: str, first: str, *others: str) -> Any:
        if operation == "number":
            return _TYPES[first](float(others[0]) if first == "float" else int(others[0]))
        if operation == "index":
            pairs = zip(others[::2], map(self._size, others[1::2]), strict=True)
            return self._size(first) + sum(self.value(name, known) * step for name, step in pairs)
        if operation == "load":
            loaded = self._inputs[int(first)][self.value(others[0], known)]
            return loaded.astype(np.float64 if "float" in loaded.dtype.name else np.int64)
        if operation == "to":
            return np.asarray(self.value(others[0], known)).astype(_TYPES[first])
        if operation in _REDUCTIONS:
            indices = {name: index for name, index in known.items() if name[0] != "v"}
            turns = range(self._size(self._extents[first]))
            terms = (self.value(others[0], indices | {first: turn}) for turn in turns)
            return functools.reduce(_REDUCTIONS[operation], terms)
        return _OPERATIONS[operation](*(self.value(name, known) for name in (first, *others)))
