"""A *guard* is a condition on the inputs' sizes that tracing relied on, such as a branch's.

A model file checks only each dimension's bounds. So a guard must hold at all sizes within them,
once the least are raised if that is enough. Guards are Python text, which is parsed and never run.
"""

from __future__ import annotations

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from precast._spec.errors import InputError
from precast._spec.signature import LARGEST_INT32
from precast.torch._graph.lowering.sizes import Dimensions, Range, Shape, Size, at, symbols_in

_AXIS = re.compile(r"L((?:\[[^\]]*\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
_ABOUT_LAYOUT = re.compile(r"\.(stride|storage_offset)\(")  # which a model chooses for itself
_SMALL_SIZES = 1024  # that are all tried
_LARGEST_TRIED = 2**24
_MIXED_TRIALS = 50_000

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": lambda *values: functools.reduce(np.minimum, values),
    "max": lambda *values: functools.reduce(np.maximum, values),
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "float": np.asarray,
}


def enforce(guards: Iterable[str], shapes: Mapping[str, Shape], dimensions: Dimensions) -> None:
    """Raises some least sizes, and refuses a guard that those cannot ensure."""
    for guard in guards:
        if not _AXIS.search(guard) or _ABOUT_LAYOUT.search(guard):
            continue
        try:
            holds = _ensure(*_parsed(guard, shapes), dimensions.ranges)
        except (SyntaxError, LookupError, TypeError, ValueError):
            holds = False
        if not holds:
            raise InputError(
                f"it was traced for sizes with `{guard[:200]}`, which its bounds do not ensure: "
                "export it with named Dims whose bounds or multiples say so, or without that branch"
            )


def _parsed(guard: str, shapes: Mapping[str, Shape]) -> tuple[ast.expr, dict[str, Size]]:
    """The condition, and the size for which each of its names stands."""
    sizes: dict[str, Size] = {}

    def named(axis: re.Match[str]) -> str:
        """torch names an input by joining the words of its path."""
        words = re.findall(r"\[[\"']?(.*?)[\"']?\]|\.(\w+)", axis[1])
        path = "_".join(key or attribute for key, attribute in words)
        name = f"axis{len(sizes)}"
        sizes[name] = shapes[re.sub(r"[^a-z0-9]", "_", path.lower())][int(axis[2])]
        return name

    return ast.parse(_AXIS.sub(named, guard), mode="eval").body, sizes


def _ensure(condition: ast.expr, sizes: Mapping[str, Size], ranges: dict[Any, Range]) -> bool:
    constants = (node for node in ast.walk(condition) if isinstance(node, ast.Constant))
    numbers = [int(_value(node, {})) for node in constants]
    if max(numbers, default=0) >= LARGEST_INT32:  # No array is so large.
        return True
    symbols = sorted(symbols_in(*sizes.values()), key=str)
    tried = {symbol: _trials(ranges[symbol], numbers) for symbol in symbols}
    if len(symbols) > 1:
        random = np.random.default_rng(0)
        for symbol, values in tried.items():  # Small sizes get most of the draws.
            draws = random.random(_MIXED_TRIALS) ** 4
            tried[symbol] = values[(draws * len(values)).astype(int)]
    with np.errstate(all="ignore"):
        axes = {name: _of_axis(size, tried) for name, size in sizes.items()}
        fails = np.logical_not(_value(condition, axes))
    for symbol in symbols:
        is_to_blame = fails & (tried[symbol] < ranges[symbol].usual)
        for other in set(symbols) - {symbol}:
            is_to_blame = is_to_blame & (tried[other] >= ranges[other].usual)
        if is_to_blame.any():
            ranges[symbol].least = int(tried[symbol][is_to_blame].max()) + 1
    for symbol in symbols:
        fails = fails & (tried[symbol] >= ranges[symbol].least)
    return not np.any(fails)


def _trials(bounds: Range, numbers: list[int]) -> Any:
    """Tracing takes no dimension to be 1, so its guards say nothing of that size."""
    least, most = max(bounds.least, 2), bounds.most or _LARGEST_TRIED
    near = [number + step for number in (*numbers, bounds.usual, most) for step in (-1, 0, 1)]
    values = np.unique([*range(least, least + _SMALL_SIZES), *near])
    return values[(values >= least) & (values <= most)].astype(np.float64)


def _of_axis(size: Size, values: Mapping[Any, Any]) -> Any:
    """An input's size is a whole multiple of one dimension, plus a number."""
    if not symbols_in(size):
        return np.float64(int(size))
    (symbol,) = symbols_in(size)
    offset = at(size, {symbol: 0})
    return (at(size, {symbol: 1}) - offset) * values[symbol] + offset


def _value(node: ast.expr, axes: Mapping[str, Any]) -> Any:
    def of(*parts: ast.expr) -> list[Any]:
        return [_value(part, axes) for part in parts]

    if isinstance(node, ast.Constant):
        return np.float64(node.value)  # type: ignore[arg-type]
    if isinstance(node, ast.Name):
        return axes[node.id]
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](*of(node.operand))
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](*of(node.left, node.right))
    if isinstance(node, ast.BoolOp):
        return functools.reduce(_OPERATORS[type(node.op)], of(*node.values))
    if isinstance(node, ast.Compare):
        values = of(node.left, *node.comparators)
        steps = zip(node.ops, values, values[1:], strict=False)
        return functools.reduce(np.logical_and, (_OPERATORS[type(o)](a, b) for o, a, b in steps))
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).rpartition(".")[2].removeprefix("sym_")
        return _FUNCTIONS[name](*of(*node.args))
    raise ValueError("it is more than arithmetic")
