"""How to tell whether a user's operator is right. A pack holds it as JSON, in `Operator.checks`.

A check at one case goes as follows.

1. Each scalar takes its value from `scalars`. Each operand that is not an output, optional or not,
   is drawn as its `Draw` says, or else from the standard normal distribution. The arrays that
   `make_inputs` returns, in a dict by name, are cast to their operands' types and replace those.
2. The right results come from `reference`, or without one from the variant named `plain`. The
   reference gets floating-point operands as float64 copies, and others in their own types. It
   returns the outputs and the new values of the updated operands: a dict by name, or a tuple in the
   signature's order, or the one array alone.
3. Every element of every written operand must be within its `Tolerance`.
4. If the operator `is_repeatable`, a second run must give the same bits.

A call that leaves out an optional operand leaves it out of the reference's call too. If the
reference has no default for it, such a call's results are only compared between the two runs.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

VERSION = 1
RANDOM_NAME = "random"  # the parameter under which `make_inputs` gets a numpy.random.Generator
# Four times the rounding error of a 16-bit type, and twice that of an 8-bit one. The wider types
# allow for long sums. Integers must be exact.
USUAL_TOLERANCES = {
    "float8_e5m2": 2**-2,
    "float8_e4m3fn": 2**-3,
    "bfloat16": 2**-6,
    "float16": 2**-9,
    "float32": 1e-4,
    "float64": 1e-10,
}


class Function(NamedTuple):
    """A user's Python function. Its file imports only NumPy, ml_dtypes and the standard library."""

    file: str  # as messages show it
    source: str
    name: str
    # What it is passed, by keyword: operands, scalars, sizes and attributes of the signature.
    parameters: tuple[str, ...]


class Draw(NamedTuple):
    """Uniform values from `low` up to, but without, `high`."""

    operand: str
    # For an integer or bool operand these are postfix over the sizes, and for others floats.
    low: str | float
    high: str | float
    is_distinct: bool = False  # whether no integer may come twice, as in the places of a scatter


class Tolerance(NamedTuple):
    """Holds if `|got - right| <= relative * (|right| + typical) + absolute`.

    `typical` is the root mean square of the operand's finite right values, since a sum that cancels
    keeps the error of its terms. Where the right value is NaN or infinite, the result must be too.
    """

    operand: str
    relative: float
    absolute: float = 0.0


class Checks(NamedTuple):
    reference: Function | None
    plain: str | None  # Exactly one of this and `reference` is given.
    make_inputs: Function | None
    draws: tuple[Draw, ...]
    scalars: dict[str, int | float]  # for every scalar
    tolerances: tuple[Tolerance, ...]  # for every output and updated operand
    is_repeatable: bool = True

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "reference": self.reference and self.reference._asdict(),
            "plain": self.plain,
            "make_inputs": self.make_inputs and self.make_inputs._asdict(),
            "draws": [draw._asdict() for draw in self.draws],
            "scalars": self.scalars,
            "tolerances": [tolerance._asdict() for tolerance in self.tolerances],
            "is_repeatable": self.is_repeatable,
        }


def read_checks(text: str) -> Checks | None:
    """The checks in an operator's row, or None for a built-in operator, which has none.

    Raises ValueError for text that this release cannot read.
    """
    fields = json.loads(text)
    if not fields:
        return None
    try:
        if fields["version"] != VERSION:
            raise ValueError(f"its checks have version {fields['version']}: upgrade precast")
        return Checks(
            reference=_function(fields["reference"]),
            plain=fields["plain"],
            make_inputs=_function(fields["make_inputs"]),
            draws=tuple(Draw(**item) for item in fields["draws"]),
            scalars=dict(fields["scalars"]),
            tolerances=tuple(Tolerance(**item) for item in fields["tolerances"]),
            is_repeatable=fields["is_repeatable"],
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"its checks are malformed ({error}): build the pack again") from None


def _function(fields: dict[str, Any] | None) -> Function | None:
    if fields is None:
        return None
    return Function(fields["file"], fields["source"], fields["name"], tuple(fields["parameters"]))
