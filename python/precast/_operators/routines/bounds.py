"""How far a correct routine's float32 result may lie from the reference, before it is rounded."""

from __future__ import annotations

import math

import torch

from precast._operators.matmul.bounds import AVERAGE_ROUNDING, DEVIATIONS, SLOPES, sum_error
from precast._operators.routines import reference
from precast._operators.routines.operands import Case
from precast._packs.operators import PackedOperator

Tensors = dict[str, torch.Tensor]

# Relative errors. Each covers the kernel and the reference together.
_ARITHMETIC, _FUNCTION, _FAST_FUNCTION = 2.0**-21, 2.0**-19, 2.0**-10
_TF32 = DEVIATIONS * AVERAGE_ROUNDING * math.sqrt(2) * 2.0**-11  # both factors keep 11 bits
_3XTF32_SUMS = 6  # three instructions for every 8 columns, where 16-bit types have one for 16
_FLUSHED = 2.0**-125  # subnormal numbers may become 0

_EXACT = ("none", "relu", "copy", "neg", "abs", "maximum", "minimum")
_ROUNDED_ONCE = ("add", "sub", "mul", "div", "sqrt", "rsqrt")


def result_and_slack(
    routine: PackedOperator, case: Case, operands: Tensors
) -> tuple[torch.Tensor, torch.Tensor]:
    """The reference's result, and how far from it each element may be."""
    wide = reference.widened(routine.identity, case, dict(operands))
    function_error = _FAST_FUNCTION if routine.precision["fast_math"] else _FUNCTION
    if routine.identity["kind"] == "chain":
        result, slack = _chain(routine.identity["steps"], list(wide.values()), function_error)
    else:
        result, slack = _product(routine, case, wide, function_error)
    slack = (slack + _FLUSHED).nan_to_num(math.inf, math.inf)
    return result, slack.where(result.isfinite(), 0)


def _product(
    routine: PackedOperator, case: Case, wide: Tensors, function_error: float
) -> tuple[torch.Tensor, torch.Tensor]:
    identity, x, weight = routine.identity, wide["x"], wide["weight"]
    bias, operand = wide.get("bias"), wide.get("operand")
    sums = reference.product(identity, case, x, weight)
    spread = reference.product(identity, case, x.square(), weight.square()).abs().sqrt()
    error = sum_error(terms_of(case))
    if identity["dtype"] == "float32":
        error = {"ieee": error, "3xtf32": _3XTF32_SUMS * error, "tf32": 2 * error + _TF32}[
            routine.precision["float32"]
        ]
    size = sums.abs()  # no less than the function's argument
    slack = error * (spread + size)
    for term in (bias, operand if case["operand"] == "residual" else None):
        size = size if term is None else size + term.abs()
    slack += _ARITHMETIC * size
    if case["epilogue"] not in _EXACT:
        slack = SLOPES[case["epilogue"]] * slack + function_error * (1 + size)
    if case["operand"] == "gate":
        slack *= wide["operand"].abs()
    return reference.finish(case, sums, bias, operand), slack


def terms_of(case: Case) -> int:
    """How many products each output sums."""
    return int(case["k"] if "k" in case else case["channels"] * math.prod(case["kernel"]))


def _chain(
    steps: list[str], values: list[torch.Tensor], function_error: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Carries a bound on each value's error through the steps."""
    errors = [value.new_zeros(()).expand_as(value) for value in values]
    for step in steps:
        result = reference.run_step(step, values)
        error = _step_error(step, values, errors, result, function_error)
        values.append(result)
        errors.append(error.where(~result.isinf(), 0))
    return values[-1], errors[-1]


def _step_error(
    step: str,
    values: list[torch.Tensor],
    errors: list[torch.Tensor],
    result: torch.Tensor,
    function_error: float,
) -> torch.Tensor:
    name, *words = step.split()
    indices = [int(word[1:]) for word in words if word.startswith("v")]
    if name in ("slice", "cat", "amax"):
        return reference.run_step(step, errors)
    value, error, size = values[indices[0]], errors[indices[0]], result.abs()
    summing = _ARITHMETIC + math.sqrt(value.shape[-1]) * 2.0**-23
    if name in ("sum", "mean"):
        return reference.run_step(f"{name} v0", [error + summing * value.abs()])
    if name == "softmax":
        shift = 2 * error.amax(-1, keepdim=True)
        return size * (shift + summing) + 2 * function_error * _exponential_size(size)
    if name == "layer_norm":
        scale = (value.var(-1, correction=0, keepdim=True) + float(words[1])).rsqrt()
        shift = (error + summing * value.abs()).amax(-1, keepdim=True) * scale
        # The variance may be taken in one pass, as the mean square less the squared mean.
        cancellation = summing * value.square().mean(-1, keepdim=True) * scale.square()
        return (2 + size) * shift + size * cancellation

    inherited = sum(_change(step, values, index, errors[index], result) for index in set(indices))
    if name == "div" and words[1].startswith("v"):  # the divisor may have either sign
        inherited = torch.where(
            values[indices[-1]].abs() < errors[indices[-1]], math.inf, inherited
        )
    if name in _EXACT or name in _ROUNDED_ONCE:
        return inherited + _ARITHMETIC * size
    if name in ("exp", "pow"):
        return inherited + function_error * _exponential_size(size)
    return inherited + function_error * (1 + (size if name == "log" else value.abs()))


def _change(
    step: str, values: list[torch.Tensor], index: int, error: torch.Tensor, result: torch.Tensor
) -> torch.Tensor:
    """How far an elementwise step's result moves when one value moves by its error."""

    def moved(value: torch.Tensor) -> torch.Tensor:
        changed = [*values[:index], value, *values[index + 1 :]]
        return (reference.run_step(step, changed) - result).abs()

    return torch.fmax(moved(values[index] + error), moved(values[index] - error))


def _exponential_size(size: torch.Tensor) -> torch.Tensor:
    """The relative error of a power grows with its exponent."""
    return size + torch.xlogy(size, size).abs()
