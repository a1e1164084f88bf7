"""The rules for operators that work on each element by itself, and for those that fill a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from precast.torch._graph.lowering import checks, terms
from precast.torch._graph.lowering.rules import Site, rule
from precast.torch._graph.lowering.tensors import Tensor
from precast.torch._graph.lowering.terms import BOOL, FLOAT, INDEX, INTEGER, Term, apply, to, where

_SAME_NAME = """
    sqrt rsqrt exp tanh sigmoid silu hardswish sin cos tan asin acos atan erf erfc sinh cosh asinh
    acosh atanh exp2 expm1 log log2 log10 log1p
"""
_LARGEST_WHOLE_POWER = 4  # that is worked out by multiplying
_EXPONENT_BITS = 6


def _equal(left: Any, right: Any) -> Term:
    return apply("equal", left, right)


def _clamped(x: Term, least: Any, most: Any) -> Term:
    x = x if least is None else apply("maximum", x, least)
    return x if most is None else apply("minimum", x, most)


def _truncated_remainder(x: Term, y: Term) -> Term:
    return apply("fmod", x, y) if x.type == FLOAT else x - apply("quotient", x, y) * y


def _rounds_up(x: Term, y: Term) -> Term:
    """Whether a quotient that is rounded towards zero lies above the true one."""
    rest = _truncated_remainder(x, y)
    return ~_equal(rest, 0) & apply("xor", rest < 0, y < 0)


def _floor_quotient(x: Term, y: Term) -> Term:
    if x.type != FLOAT:
        return apply("quotient", x, y) - _rounds_up(x, y)
    whole = apply("nearest", (x - _truncated_remainder(x, y)) / y) - _rounds_up(x, y)
    return where(_equal(y, 0), x / y, whole)


def _whole(name: str) -> Callable[[Term], Term]:
    return lambda x: apply(name, x) if x.type == FLOAT else x


# These get their operands in the type of their result.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "mul": lambda x, y: x * y,
    "neg": lambda x: x * -1,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "abs": lambda x: apply("abs", x) if x.type == FLOAT else apply("maximum", x, x * -1),
    "sign": lambda x: to(INTEGER, x > 0) - (x < 0),
    "relu": lambda x: apply("relu", x) if x.type == FLOAT else apply("maximum", x, 0),
    "relu6": lambda x: _clamped(x, 0, 6),
    "hardsigmoid": lambda x: _clamped(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "clamp_min": lambda x, least: _clamped(x, least, None),
    "clamp_max": lambda x, most: _clamped(x, None, most),
    "atan2": lambda x, y: apply("atan2", x, y),
    "fmod": _truncated_remainder,
    "remainder": lambda x, y: _truncated_remainder(x, y) + where(_rounds_up(x, y), y, 0),
    "floor_divide": _floor_quotient,
    "round.default": _whole("nearest"),
    "bitwise_not": lambda x: ~x,
    **{name: _whole(name) for name in ("floor", "ceil", "trunc")},
    **dict.fromkeys(("clamp", "clip", "hardtanh"), _clamped),
    **dict.fromkeys(("maximum", "max.other"), lambda x, y: apply("maximum", x, y)),
    **dict.fromkeys(("minimum", "min.other"), lambda x, y: apply("minimum", x, y)),
    **dict.fromkeys(("bitwise_and", "__and__", "__iand__"), lambda x, y: x & y),
    **dict.fromkeys(("bitwise_or", "__or__", "__ior__"), lambda x, y: x | y),
    **dict.fromkeys(("bitwise_xor", "__xor__", "__ixor__"), lambda x, y: apply("xor", x, y)),
}
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
_TESTS: dict[str, Callable[..., Term]] = {
    "eq": _equal,
    "ne": lambda x, y: ~_equal(x, y),
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "isnan": lambda x: ~_equal(x, x),
    "isinf": lambda x: _equal(apply("abs", to(FLOAT, x)), math.inf),
    "logical_not": lambda x: ~to(BOOL, x),
    "logical_and": lambda x, y: to(BOOL, x) & to(BOOL, y),
    "logical_or": lambda x, y: to(BOOL, x) | to(BOOL, y),
    "logical_xor": lambda x, y: apply("xor", to(BOOL, x), to(BOOL, y)),
}


def _arithmetic(site: Site, function: Callable[..., Any], *operands: Any) -> Tensor:
    """Floats are rounded only where the program casts them, but narrow integers wrap at once."""
    type = terms.TYPES[site.dtype]

    def element(*values: Any) -> Term:
        result = function(*(None if value is None else to(type, value) for value in values))
        return to(FLOAT, result) if type == FLOAT else terms.rounded(site.dtype, result)

    if site.name in _DIVISIONS and type != FLOAT:
        operands = tuple(_wrapped(item, site.dtype) for item in operands)
        checks.require_divisor(site.calls, operands[1])
    return site.elementwise(element, *operands)


def _wrapped(value: Any, dtype: torch.dtype) -> Any:
    """torch divides integers in the result's type, so that 300 is 44 for uint8."""
    if isinstance(value, Tensor):
        is_narrowed = value.dtype.itemsize >= dtype.itemsize
        return value.cast(dtype) if is_narrowed else value
    if isinstance(value, int):
        return torch.tensor(value).to(dtype).item()
    return terms.rounded(dtype, value)


def _register(name: str, function: Callable[..., Any]) -> None:
    rule(name)(lambda site, *operands: _arithmetic(site, function, *operands))


for _name, _function in _ARITHMETIC.items():
    _register(_name, _function)


@rule(_SAME_NAME)
def _function_of_floats(site: Site, x: Tensor) -> Tensor:
    return _arithmetic(site, lambda term: apply(site.name, term), x)


@rule("gelu")
def _gelu(site: Site, x: Tensor, approximation: str) -> Tensor:
    name = "gelu_tanh" if approximation == "tanh" else "gelu"
    return _arithmetic(site, lambda term: apply(name, term), x)


@rule("round.decimals")
def _round(site: Site, x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return _arithmetic(site, lambda term: apply("nearest", term / scale) * scale, x)
    return _arithmetic(site, lambda term: apply("nearest", term * scale) / scale, x)


@rule("add sub rsub")
def _sum(site: Site, x: Any, y: Any, alpha: Any) -> Tensor:
    x, y = (y, x) if site.name == "rsub" else (x, y)
    operation = "add" if site.name == "add" else "sub"
    types = {
        (item.term if isinstance(item, Tensor) else terms.as_term(item)).type for item in (x, y)
    }
    if types == {INDEX} and alpha == 1:  # Positions stay indices, of which more is known.
        return site.elementwise(lambda *pair: apply(operation, *pair), x, y)
    return _arithmetic(site, lambda a, b: apply(operation, a, b if alpha == 1 else b * alpha), x, y)


@rule("div true_divide")
def _quotient(site: Site, x: Any, y: Any, mode: str | None = None) -> Tensor:
    def truncated(a: Term, b: Term) -> Term:
        return apply("trunc", a / b) if a.type == FLOAT else apply("quotient", a, b)

    functions = {None: Term.__truediv__, "trunc": truncated, "floor": _floor_quotient}
    return _arithmetic(site, functions[mode], x, y)


def _whole_power(base: Term, exponent: Term) -> Term:
    """By squaring. An exponent of 64 or more overflows, unless the base is 0, 1 or -1."""
    total, square, is_negative = terms.number(INTEGER, 1), base, exponent < 0
    for bit in range(_EXPONENT_BITS):
        total = where(to(BOOL, exponent & (1 << bit)), total * square, total)
        square *= square
    is_unit = _equal(base * base, 1)
    return where(
        is_negative & ~is_unit, 0, where(exponent >= 1 << _EXPONENT_BITS, total * square, total)
    )


@rule("pow")
def _power(site: Site, x: Any, exponent: Any) -> Tensor:
    known = exponent if isinstance(exponent, int | float) else None
    if known is not None and abs(known) in range(1, _LARGEST_WHOLE_POWER + 1):

        def power(term: Term) -> Term:
            total = math.prod([term] * (abs(int(known)) - 1), start=term)
            return total if known > 0 else 1.0 / total

        return _arithmetic(site, power, x)
    if not site.dtype.is_floating_point:
        return _arithmetic(site, _whole_power, x, exponent)
    if known == 0.5:
        return _arithmetic(site, lambda term: apply("sqrt", term), x)
    return _arithmetic(site, lambda *pair: apply("pow", *pair), x, exponent)


@rule(" ".join(_TESTS))
def _test(site: Site, *operands: Any) -> Tensor:
    """The outcome may turn on the last bit, so 16-bit operands are rounded as torch has them."""
    dtypes = {item.dtype for item in operands if isinstance(item, Tensor)}
    if len(dtypes) > 1 or not (dtype := dtypes.pop()).is_floating_point:
        return site.elementwise(_TESTS[site.name], *operands)
    return site.elementwise(
        lambda *values: _TESTS[site.name](*(terms.rounded(dtype, v) for v in values)), *operands
    )


@rule("where.self where.Scalar where.ScalarSelf where.ScalarOther")
def _where(site: Site, condition: Tensor, then: Any, otherwise: Any) -> Tensor:
    type = terms.TYPES[site.dtype]
    return site.elementwise(
        lambda flag, one, other: where(flag, to(type, one), to(type, other)),
        condition,
        then,
        otherwise,
    )


@rule("masked_fill")
def _masked_fill(site: Site, x: Tensor, mask: Tensor, value: Any) -> Any:
    return _where(site, mask, value, x)


@rule("to _to_copy type_as convert_element_type")
def _cast(site: Site, x: Tensor, *_: Any) -> Tensor:
    if site.dtype.is_floating_point:  # even to its own type, as in the backend
        return x.mapped(lambda term: terms.rounded(site.dtype, term), site.dtype)
    return x.cast(site.dtype)


@rule("copy fill")
def _copy(site: Site, _: Tensor, source: Any, *__: Any) -> Tensor:
    return site.elementwise(lambda value: terms.rounded(site.dtype, value), source)


@rule("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided empty_permuted")
def _zeros(site: Site, *_: Any) -> Any:
    return _copy(site, None, 0)


@rule("ones ones_like new_ones")
def _ones(site: Site, *_: Any) -> Any:
    return _copy(site, None, 1)


@rule("scalar_tensor full full_like new_full")
def _full(site: Site, *arguments: Any) -> Any:
    return _copy(site, None, arguments[{"scalar_tensor": 0, "new_full": 2}.get(site.name, 1)])


@rule("arange.default")
def _count(site: Site, *_: Any) -> Any:
    return _range(site, 0, None, 1)


@rule("arange.start")
def _count_from(site: Site, start: Any, *_: Any) -> Any:
    return _range(site, start, None, 1)


@rule("arange.start_step")
def _range(site: Site, start: Any, _: Any, step: Any, *__: Any) -> Tensor:
    def element(index: Term) -> Term:
        offset = index if step == 1 else to(INTEGER, index) * step
        return terms.rounded(site.dtype, offset + start)

    return site.computed(element)
