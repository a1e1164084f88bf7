"""An operator's signature: what it is called, and what a call passes to it.

Shapes are postfix expressions over the sizes. A variant's expressions may also use the scalars,
`processors`, `scratch`, an operand's name for its address, and a strided operand's `x.stride.0`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .expression import evaluate

INPUT, UPDATED, OUTPUT = "input", "updated", "output"  # the roles of operands
# As the type of a strided operand, it lets each call choose. Expressions see the code as `x.dtype`.
ANY_TYPE = "any"
SCALAR_TYPES = ("int32", "int64", "float32", "float64")
RESERVED_NAMES = ("processors", "scratch", "prepared_bytes", "out", "device", "pack")
LARGEST_INT32 = 2**31 - 1
# The dispatcher keeps a call's values on its stack. csrc/runtime/core/signature.h has these too.
MOST_OPERANDS, MOST_SCALARS, MOST_SIZES, MOST_AXES = 32, 32, 24, 8


class Attribute(NamedTuple):
    """Something that changes the result, such as the dtype."""

    name: str
    value: str  # as `attribute_text` writes it
    is_opt_in: bool = False  # whether only a caller that names this value gets the operator


class Size(NamedTuple):
    """A whole number on which shapes and the choice of a variant depend.

    One that varies has its default in a call that leaves out the only operand that shows it.
    """

    name: str
    varies: bool = False  # whether it may change between the calls of one binding
    least: int = 1
    default: int | None = None
    words: tuple[str, ...] = ()  # the names of the values 0, 1 and so on, if it is a choice


class Scalar(NamedTuple):
    """A number that each call passes."""

    name: str
    dtype: str
    default: str | None = None  # as JSON


class Operand(NamedTuple):
    """An array that each call passes."""

    name: str
    dtype: str
    shape: tuple[str, ...]
    role: str = INPUT
    is_optional: bool = False  # A kernel sees the address 0 for one that is left out.
    is_strided: bool = False  # Otherwise it must be contiguous.
    alignment: int = 1  # in bytes, beyond the size of an element
    most_elements: int = LARGEST_INT32  # from its first to its last
    may_be: str | None = None  # an output that may be this very array
    chosen_by: str | None = None  # It is passed exactly when this size's word is its name.

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(evaluate(axis, sizes) for axis in self.shape)


class Signature(NamedTuple):
    """Calls pass the operands that are not outputs in this order, and then the scalars."""

    name: str  # by which it is called. One that starts with `_` is for the runtime's own use
    kind: str  # a catalog's `kind`, and a record's `operator`
    attributes: tuple[Attribute, ...]
    sizes: tuple[Size, ...]
    scalars: tuple[Scalar, ...]
    operands: tuple[Operand, ...]

    def sizes_of(self, case: Mapping[str, Any]) -> dict[str, int]:
        """The sizes that a catalog's case gives, in which `kernel = [3, 5]` has `kernel.0` = 3."""
        found = {}
        for size in self.sizes:
            key, _, axis = size.name.partition(".")
            if key in case:
                value = case[key][int(axis)] if axis else case[key]
                found[size.name] = size.words.index(value) if size.words else value
        return found

    def in_order(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """A value for each size, as the rows of a pack have them."""
        defaults = {size.name: size.default for size in self.sizes if size.default is not None}
        values = {**defaults, **sizes}
        return tuple(values[size.name] for size in self.sizes)

    def case_of(self, values: tuple[int, ...]) -> dict[str, Any]:
        """The inverse of `sizes_of`, for one value of each size."""
        case: dict[str, Any] = {}
        for size, value in zip(self.sizes, values, strict=True):
            key, _, axis = size.name.partition(".")
            if axis:
                case.setdefault(key, []).append(value)
            else:
                case[key] = size.words[value] if size.words else value
        return case

    @property
    def is_public(self) -> bool:
        return not self.name.startswith("_")

    def attribute_values(self) -> dict[str, Any]:
        return {item.name: attribute_value(item.value) for item in self.attributes}


def attribute_text(value: object) -> str:
    """A word such as `float16` stands as it is, and any other value as JSON."""
    if isinstance(value, str) and _is_word(value):
        return value
    return json.dumps(value, sort_keys=True)


def attribute_value(text: str) -> Any:
    return text if _is_word(text) else json.loads(text)


def _is_word(text: str) -> bool:
    is_json_word = text in ("true", "false", "null", "NaN", "Infinity")
    is_plain = text.isascii() and text.replace("_", "").isalnum()
    return is_plain and not is_json_word and not _is_number(text)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
