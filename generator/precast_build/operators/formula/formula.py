"""A formula says how to compute each element of a contiguous array `y`.

Its *axes* `i0`, `i1` and so on are y's. Its *windows* `k0`, `k1` and so on are further axes, which
a reduction removes. A reduction over the last axis is *of a row*. Each step is a list of words,
and defines the next of `v0`, `v1` and so on. The last one is the result.

    number TYPE VALUE
    index OFFSET NAME FACTOR ...   the offset plus multiples of axes, windows and other indices
    load INPUT INDEX               an element of a flat input, which the index must lie within
    to TYPE VALUE                  the value in another type
    round DTYPE VALUE              the value as an array of that dtype would hold it
    sum AXIS VALUE                 and likewise `max`
    where CONDITION THEN OTHERWISE
    OPERATION VALUE ...            one of `OPERATIONS`

Extents, offsets and factors are postfix expressions over the formula's sizes.

A *check* is a formula of bools with the scalar `stops`. If that is set, a true element stops a GPU
with a device-side assertion.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from precast_build.spec.epilogues import FUNCTIONS
from precast_build.spec.expression import Expression, combine, fold
from precast_build.spec.signature import OUTPUT, Operand, Scalar, Signature, Size

KIND, STOPS = "formula", "stops"
# The types of values. An integer has 64 bits, and an index has at least 32.
FLOAT, INTEGER, INDEX, BOOL = TYPES = ("float", "integer", "index", "bool")
DTYPES = {
    **dict.fromkeys(("float16", "bfloat16", "float32"), FLOAT),
    **dict.fromkeys(("int8", "uint8", "int16", "int32", "int64"), INTEGER),
    "bool": BOOL,
}
REDUCTIONS = {"sum": "add", "max": "maximum"}  # with the operation that joins two terms
COMPARISONS = {"equal": "==", "less": "<", "at_most": "<="}
# The functions that C's library and CUDA both have under these names, with their arguments.
LIBRARY = {
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "erf", "erfc"), 1),
    **dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh", "exp2", "expm1"), 1),
    **dict.fromkeys(("log", "log2", "log10", "log1p"), 1),
    **dict.fromkeys(("pow", "atan2", "fmod"), 2),
}
_NUMBERS, _WHOLE = (FLOAT, INTEGER, INDEX), (INTEGER, INDEX)
# How many arguments each takes, and the types of which they all must have one.
OPERATIONS: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(("add", "sub", "mul", "maximum", "minimum", *COMPARISONS), (2, _NUMBERS)),
    **dict.fromkeys(("abs", "sqrt", "exp", "tanh", "floor", "ceil", "trunc"), (1, (FLOAT,))),
    **dict.fromkeys(("nearest", "rsqrt", *FUNCTIONS), (1, (FLOAT,))),
    **dict.fromkeys(("and", "or", "xor"), (2, (BOOL, INTEGER))),
    **{name: (count, (FLOAT,)) for name, count in LIBRARY.items()},
    "div": (2, (FLOAT,)),
    "quotient": (2, _WHOLE),  # It rounds towards zero, and a divisor of 0 counts as 1.
}


class Input(NamedTuple):
    dtype: str
    elements: str


class Step(NamedTuple):
    operation: str
    type: str
    arguments: tuple[int, ...] = ()  # the numbers of earlier steps
    word: str = ""  # a number, an offset, an input's number, a dtype, or the axis of a reduction
    terms: tuple[tuple[str, str], ...] = ()  # of an index: names with their factors
    axes: frozenset[str] = frozenset()  # and windows, on which the value depends


@dataclass(frozen=True)
class Formula:
    name: str
    dtype: str
    sizes: tuple[str, ...]
    inputs: tuple[Input, ...]
    axes: tuple[str, ...]  # their extents, as for the windows
    windows: tuple[str, ...]
    steps: tuple[Step, ...]
    is_check: bool = False

    @property
    def text(self) -> str:
        """All of it, in the same words in every process, which a set's order is not."""
        steps = [step._replace(axes=frozenset()) for step in self.steps]
        return repr(replace(self, steps=tuple(steps)))

    @property
    def column(self) -> str:
        """The name of the last axis."""
        return f"i{len(self.axes) - 1}"

    @property
    def width(self) -> str:
        return self.axes[-1]

    @property
    def rows(self) -> Expression:
        return functools.reduce(Expression.__mul__, self.axes[:-1], Expression("1"))

    def is_row_reduction(self, step: Step) -> bool:
        return step.operation in REDUCTIONS and step.word == self.column

    @property
    def reduces_rows(self) -> bool:
        return any(map(self.is_row_reduction, self.steps))

    @property
    def drops_columns(self) -> bool:
        """Whether y lacks the last axis, as it does if only reductions of a row use that."""
        return self.reduces_rows and self.column not in self.steps[-1].axes

    def window(self, name: str) -> str:
        return self.windows[int(name[1:])]

    def is_consecutive(self, index: int, multiple: int = 1) -> bool:
        """Whether an index is the column plus a multiple of this number that the row shares."""
        step = self.steps[index]
        if step.operation != "index" or (self.column, "1") not in step.terms:
            return False
        others = [term for term in step.terms if term[0] != self.column]
        if any(name[0] == "v" and self.varies(int(name[1:])) for name, _ in others):
            return False
        return all(divides(multiple, size) for size in (step.word, *(f for _, f in others)))

    def varies(self, number: int) -> bool:
        """Whether a step's value may change along a row."""
        return self.column in self.steps[number].axes

    def signature(self) -> Signature:
        count = self.rows if self.drops_columns else self.rows * self.width
        operands = [
            Operand(f"input{number}", item.dtype, (item.elements,))
            for number, item in enumerate(self.inputs)
        ]
        y = Operand("y", self.dtype, (str(count),), role=OUTPUT)
        sizes = tuple(Size(name) for name in self.sizes)
        scalars = (Scalar(STOPS, "int32", "0"),) if self.is_check else ()
        return Signature(f"_{self.name}", KIND, (), sizes, scalars, (*operands, y))


def divides(divisor: int, postfix: str) -> bool:
    """Whether the expression is sure to be a multiple of the divisor."""

    def join(symbol: str, left: int, right: int) -> int:
        if symbol == "/":
            return 1
        return left * right if symbol == "*" else math.gcd(left, right)

    factor = fold(postfix, lambda word: 1 if word.isidentifier() else abs(int(word)), join)
    return bool(factor % divisor == 0)


def value_of(postfix: str) -> int | None:
    """The expression's value, if it has no names."""
    found = fold(
        postfix, lambda word: Expression(word) if word.isidentifier() else int(word), combine
    )
    return found if isinstance(found, int) else None
