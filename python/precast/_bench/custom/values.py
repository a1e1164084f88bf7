"""The inputs of a check, and what the user's reference makes of them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import is_float
from precast._bench.custom.calls import Call
from precast._bench.custom.functions import UserFunction
from precast._spec.checks import RANDOM_NAME, Draw, Function
from precast._spec.dtypes import OPERAND_BYTES
from precast._spec.expression import evaluate
from precast._spec.signature import INPUT, OUTPUT, Operand

Arrays = dict[str, NDArray[Any]]

_WIDEST_CHOICE = 2**62  # NumPy chooses distinct integers from a range that fits int64.


def why_impossible(call: Call) -> str | None:
    """Why there are no operands to check such a call on, if that is so."""
    for size in call.signature.sizes:
        if call.sizes[size.name] < size.least:
            return f"{size.name} must be at least {size.least}"
    try:
        return next(filter(None, (_why_undrawable(call, item) for item in call.operands)), None)
    except ZeroDivisionError:
        return "a shape or a range divides by zero"


def _why_undrawable(call: Call, operand: Operand) -> str | None:
    layout, draw = call.layout(operand), _draw_of(call, operand)
    if min(layout.shape, default=1) < 1:
        return f"{operand.name} would have the shape {list(layout.shape)}"
    if layout.bytes > operand.most_elements * OPERAND_BYTES[operand.dtype]:
        return f"{operand.name} would span more than its limit of {operand.most_elements} elements"
    if draw is None or is_float(np.dtype(operand.dtype)):
        return None
    (low, high), limits = _integer_range(call, draw), np.iinfo(_integer_type(operand))
    needed = math.prod(layout.shape) if draw.is_distinct else 1
    if high - low < needed or low < limits.min or high > limits.max + 1:
        return f"{operand.name} cannot be drawn from its range, which would be [{low}, {high}]"
    return None


def make_inputs(call: Call) -> tuple[Arrays, set[str]]:
    """The operands that are passed and are not outputs, and the names of those with limits.

    The others hold normal floats, so the kernel must be safe on any values of theirs.
    """
    random = np.random.default_rng(0)
    given = [operand for operand in call.signature.operands if operand.role != OUTPUT]
    made = _made(call, call.checks.make_inputs, given, random) if call.checks.make_inputs else {}
    arrays = {
        item.name: made[item.name] if item.name in made else _drawn(call, item, random)
        for item in given
        if item in call.operands
    }
    return arrays, {*made, *(draw.operand for draw in call.checks.draws)}


def _made(
    call: Call, carried: Function, given: list[Operand], random: np.random.Generator
) -> Arrays:
    function = UserFunction(carried, call.occasion)
    returned = function(_constants(call) | {RANDOM_NAME: random})
    operands = {operand.name: operand for operand in given}
    if not isinstance(returned, Mapping) or not returned.keys() <= operands.keys():
        raise function.mistake(
            f"returned {_described(returned)}", f"return a dict with any of {', '.join(operands)}"
        )
    arrays = {}
    for name, value in returned.items():
        array = function.as_array(value, name, operands[name].shape_at(call.sizes))
        arrays[name] = array.astype(operands[name].dtype)
    return arrays


def _drawn(call: Call, operand: Operand, random: np.random.Generator) -> NDArray[Any]:
    shape, draw = operand.shape_at(call.sizes), _draw_of(call, operand)
    count = math.prod(shape)
    values: NDArray[Any]
    if draw is None:
        values = random.standard_normal(count, "float64" if operand.dtype == "float64" else "f")
    elif is_float(np.dtype(operand.dtype)):
        values = _uniform(float(draw.low), float(draw.high), count, operand.dtype, random)
    else:
        (low, high), dtype = _integer_range(call, draw), _integer_type(operand)
        if draw.is_distinct:
            steps = random.choice(min(high - low, _WIDEST_CHOICE), count, replace=False)
            values = steps.astype(dtype) + dtype.type(low)
        else:
            values = random.integers(low, high, count, dtype)
    return values.astype(operand.dtype).reshape(shape)


def _uniform(
    low: float, high: float, count: int, dtype: str, random: np.random.Generator
) -> NDArray[Any]:
    values = random.uniform(low, high, count).astype(dtype)
    wide = values.astype(np.float64)
    values[(wide < low) | (wide >= high)] = (low + high) / 2  # Rounding took these outside.
    return values


def _draw_of(call: Call, operand: Operand) -> Draw | None:
    return next((draw for draw in call.checks.draws if draw.operand == operand.name), None)


def _integer_range(call: Call, draw: Draw) -> tuple[int, int]:
    return evaluate(str(draw.low), call.sizes), evaluate(str(draw.high), call.sizes)


def _integer_type(operand: Operand) -> np.dtype[Any]:
    return np.dtype("uint8" if operand.dtype == "bool" else operand.dtype)


def reference_results(call: Call, carried: Function, inputs: Arrays) -> Arrays:
    """By operand. It is empty if the reference needs an operand that the call leaves out."""
    function, left_out = UserFunction(carried, call.occasion), call.arrangement.left_out
    if any(function.takes(name) and not function.has_default(name) for name in left_out):
        return {}
    copies = {
        name: array.astype(np.float64 if is_float(array.dtype) else array.dtype)
        for name, array in inputs.items()
        if function.takes(name)
    }
    returned = function(_constants(call) | copies)
    names = [operand.name for operand in call.signature.operands if operand.role != INPUT]
    if isinstance(returned, tuple) and len(returned) == len(names):
        returned = dict(zip(names, returned, strict=True))
    elif len(names) == 1 and not isinstance(returned, Mapping | tuple):
        returned = {names[0]: returned}
    if not isinstance(returned, Mapping) or {*returned, *left_out} != {*names, *left_out}:
        raise function.mistake(
            f"returned {_described(returned)}", f"return {', '.join(names)} in a tuple or a dict"
        )
    return {
        item.name: function.as_array(returned[item.name], item.name, item.shape_at(call.sizes))
        for item in call.operands
        if item.role != INPUT
    }


def _constants(call: Call) -> dict[str, Any]:
    return call.signature.attribute_values() | call.sizes | call.checks.scalars


def _described(value: object) -> str:
    if isinstance(value, Mapping):
        return f"a dict of {', '.join(map(str, value)) or 'nothing'}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    return "None" if value is None else f"one {type(value).__name__}"
