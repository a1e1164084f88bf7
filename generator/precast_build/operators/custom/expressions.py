"""Turns the infix expressions of a catalog into postfix. They are parsed, and never run."""

from __future__ import annotations

import ast
import difflib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from precast_build.core.errors import BuildError
from precast_build.spec import expression
from precast_build.spec.catalog_text import as_toml

Scope = Mapping[str, str]  # what an expression may name, such as `x.stride(0)`, with its postfix

FUNCTIONS = ("min", "max", "ceil_div")
LONGEST = 500  # characters
_DEEPEST = 24  # The dispatcher's stack holds 32 values, and a variant's terms are added up on it.
_LARGEST = 2**63 - 1
_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "/", ast.Mod: "%"}


class Condition(NamedTuple):
    words: str  # as its author wrote it
    unfit: str  # postfix that is 0 where it holds, and positive elsewhere


def parse(value: object, key: str) -> ast.expr:
    if type(value) not in (int, str):
        raise BuildError(
            f'{key}: expected a whole number or an expression such as "2 * n", not {as_toml(value)}'
        )
    text = " ".join(str(value).split())
    if len(text) > LONGEST:
        raise BuildError(f"{key}: an expression may have {LONGEST} characters; shorten it")
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        raise BuildError(
            f"{key}: {as_toml(value)} is not an expression; write it as you would in Python"
        ) from None


def read_number(value: object, key: str, scope: Scope) -> str:
    """The postfix of an integer expression."""
    return number_of(parse(value, key), key, scope)


def number_of(node: ast.expr, key: str, scope: Scope) -> str:
    return _checked(_Translator(key, scope).number(node), key)


def read_condition(value: object, key: str, scope: Scope) -> Condition:
    node = parse(value, key)
    return Condition(ast.unparse(node), _checked(_Translator(key, scope).condition(node), key))


def filled(postfix: str, values: Mapping[str, int], key: str) -> str:
    """The expression with these values for its names, and all that is then known worked out."""

    def leaf(word: str) -> Any:
        return int(word) if is_constant(word) else values.get(word, word)

    def join(symbol: str, left: Any, right: Any) -> Any:
        if symbol in ("/", "%") and isinstance(right, int) and right <= 0:
            raise BuildError(f"{key}: it divides by {right}; a divisor must be positive")
        result = expression.combine(symbol, left, right)
        if isinstance(result, int) and abs(result) > _LARGEST:
            raise BuildError(f"{key}: it reaches {result}, which does not fit in 64 bits")
        return result

    return str(expression.fold(postfix, leaf, join))


def is_constant(postfix: str) -> bool:
    return postfix.removeprefix("-").isdecimal()


def joined(symbol: str, terms: Iterable[str], empty: str) -> str:
    """The terms with one operator between them, or `empty` if there are none."""
    first, *others = list(terms) or [empty]
    return " ".join([first, *(f"{term} {symbol}" for term in others)])


def at_most(left: str, right: str) -> str:
    """Postfix that is 0 exactly where `left <= right`."""
    return f"{left} {right} - 0 max"


def _checked(postfix: str, key: str) -> str:
    depth = expression.fold(postfix, lambda word: 1, lambda _, left, right: max(left, right + 1))
    if depth > _DEEPEST:
        raise BuildError(f"{key}: its brackets nest too deeply; simplify it")
    return filled(postfix, {}, key)


def _negated(unfit: str) -> str:
    return f"1 {unfit} 1 min -"


class _Translator:
    def __init__(self, key: str, scope: Scope) -> None:
        self._key, self._scope = key, scope

    def number(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(value)) if value <= _LARGEST:
                return str(int(value))
            case ast.UnaryOp(ast.USub(), operand):
                return f"0 {self.number(operand)} -"
            case ast.BinOp(left, operator, right) if type(operator) in _SYMBOLS:
                return f"{self.number(left)} {self.number(right)} {_SYMBOLS[type(operator)]}"
            case ast.BinOp(_, ast.Div(), _):
                raise self._mistake("`/` could give a fraction; write a // b, or ceil_div(a, b)")
            case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as arguments, []):
                return joined(name, map(self.number, arguments), empty="0")
            case ast.Call(ast.Name("ceil_div"), [dividend, divisor], []):
                top, bottom = self.number(dividend), self.number(divisor)
                if is_constant(bottom) or bottom.isidentifier():
                    return f"{top} {bottom} 1 - + {bottom} /"
                # As -(-a // b), which has each side once, so that nested divisors stay short.
                return f"0 0 {top} - {bottom} / -"
            case ast.Name() | ast.Attribute() | ast.Call(ast.Attribute()):
                return self._named(ast.unparse(node))
        raise self._mistake(
            f"`{ast.unparse(node)}` is not supported; use whole numbers of 64 bits, names, "
            "+, -, *, //, %, min(a, b), max(a, b) and ceil_div(a, b)"
        )

    def condition(self, node: ast.expr) -> str:
        match node:
            case ast.BoolOp(operator, values):
                symbol = "max" if isinstance(operator, ast.And) else "min"
                return joined(symbol, map(self.condition, values), empty="0")
            case ast.UnaryOp(ast.Not(), operand):
                return _negated(self.condition(operand))
            case ast.Compare(first, operators, others):
                sides = [self.number(side) for side in (first, *others)]
                return joined("max", map(self._comparison, operators, sides, sides[1:]), empty="0")
        raise self._mistake(
            f"`{ast.unparse(node)}` is not a comparison; write one such as `n % 8 == 0`"
        )

    def _comparison(self, operator: ast.cmpop, left: str, right: str) -> str:
        distance = f"{left} {right} - {right} {left} - max"
        match operator:
            case ast.Eq():
                return distance
            case ast.NotEq():
                return _negated(distance)
            case ast.LtE():
                return at_most(left, right)
            case ast.Lt():
                return at_most(f"{left} 1 +", right)
            case ast.GtE():
                return at_most(right, left)
            case ast.Gt():
                return at_most(f"{right} 1 +", left)
        raise self._mistake("compare with ==, !=, <, <=, > or >=")

    def _named(self, name: str) -> str:
        if name in self._scope:
            return self._scope[name]
        close = difflib.get_close_matches(name, self._scope, n=1)
        advice = f"did you mean `{close[0]}`?" if close else "a size must stand in every case."
        valid = ", ".join(filter(str.isidentifier, self._scope)) or "none"
        raise self._mistake(f"`{name}` has no whole-number value here; {advice} Valid: {valid}")

    def _mistake(self, text: str) -> BuildError:
        return BuildError(f"{self._key}: {text}")
