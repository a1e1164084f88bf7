"""One call of a user's operator: its sizes, and how its operands lie in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from precast._arrays.capsules import Described
from precast._operators.routines.operands import Case, case_text
from precast._packs.operators import PackedOperator
from precast._spec.checks import Checks
from precast._spec.dtypes import OPERAND_BYTES
from precast._spec.expression import evaluate
from precast._spec.operator_table import Variant
from precast._spec.signature import OUTPUT, Operand, Signature

ALIGNMENT = 512  # of an allocation
_ROW_PADDING = 16  # elements, which keep a row as aligned as it was


class Arrangement(NamedTuple):
    """How a call differs from the usual one, which has every operand, contiguous and aligned."""

    text: str = ""
    left_out: tuple[str, ...] = ()
    pads_rows: bool = False  # of strided operands, as does the next
    transposes: bool = False
    is_barely_aligned: bool = False
    is_in_place: bool = False  # whether an output is the input that it may be


_USUAL = Arrangement()


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    offset: int  # the bytes from an aligned address to its first element

    def described(self, address: int, ordinal: int) -> Described:
        return Described(address, ordinal, self.dtype, self.shape, self.strides)

    @property
    def bytes(self) -> int:
        """From its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * OPERAND_BYTES[self.dtype]


@dataclass(frozen=True)
class Call:
    operator: PackedOperator
    checks: Checks
    case: Case
    arrangement: Arrangement = _USUAL

    @property
    def signature(self) -> Signature:
        return self.operator.signature

    @property
    def sizes(self) -> dict[str, int]:
        return self.signature.sizes_of(self.case)

    @property
    def scalars(self) -> list[int | float]:
        return [self.checks.scalars[scalar.name] for scalar in self.signature.scalars]

    @property
    def operands(self) -> list[Operand]:
        """Those that it passes."""
        left_out = self.arrangement.left_out
        return [operand for operand in self.signature.operands if operand.name not in left_out]

    @property
    def text(self) -> str:
        return ", ".join(filter(None, (case_text(self.case), self.arrangement.text)))

    @property
    def occasion(self) -> str:
        return f"{title_of(self.signature)} at {self.text}"

    def layout(self, operand: Operand) -> Layout:
        shape, offset = operand.shape_at(self.sizes), 0
        if self.arrangement.is_barely_aligned:
            offset = max(operand.alignment, OPERAND_BYTES[operand.dtype])
        strides = _dense_strides(shape)
        if operand.is_strided and shape and self.arrangement.pads_rows:
            strides = _dense_strides((*shape[:-1], shape[-1] + _ROW_PADDING))
        if operand.is_strided and self.arrangement.transposes:
            strides = tuple(2 * stride for stride in reversed(_dense_strides(shape[::-1])))
        return Layout(operand.dtype, shape, strides, offset)

    def shared_memory(self) -> dict[str, str]:
        """For each output that overwrites an input, that input's name."""
        if not self.arrangement.is_in_place:
            return {}
        outputs = {item.name: item for item in self.operands if item.role == OUTPUT}
        return {
            item.may_be: item.name
            for item in self.operands
            if item.may_be in outputs
            and not (item.is_strided or outputs[item.may_be].is_strided)
            and self.layout(item) == self.layout(outputs[item.may_be])
        }

    def fits(self, variant: Variant, processors: int) -> bool:
        """Whether it meets the variant's conditions."""
        values = self.sizes | {"processors": processors}
        values |= {name: v for name, v in self.checks.scalars.items() if isinstance(v, int)}
        for operand in self.signature.operands:
            layout, is_passed = self.layout(operand), operand in self.operands
            values[operand.name] = ALIGNMENT + layout.offset if is_passed else 0
            dense = _dense_strides(layout.shape)
            for axis, size in enumerate(layout.shape):
                # The dispatcher gives an axis of one element its contiguous stride.
                stride = layout.strides[axis] if size > 1 else dense[axis]
                values[f"{operand.name}.stride.{axis}"] = stride if is_passed else 0
        try:
            return evaluate(variant.unfit, values) == 0
        except ZeroDivisionError:
            return False


def unusual_arrangements(signature: Signature) -> Iterator[Arrangement]:
    """The other ways in which callers may pass the operands."""
    operands = signature.operands
    optional = tuple(item.name for item in operands if item.is_optional and item.role != OUTPUT)
    for names in dict.fromkeys([*((name,) for name in optional), optional]):
        if names:
            yield Arrangement(f"without {' and '.join(names)}", left_out=names)
    if any(item.is_strided for item in operands):
        yield Arrangement("with padded rows", pads_rows=True)
        yield Arrangement("with transposed strides", transposes=True)
    if any(item.may_be for item in operands):
        yield Arrangement("in place", is_in_place=True)
    yield Arrangement("at the least alignment", is_barely_aligned=True)


def title_of(signature: Signature) -> str:
    """Such as `rms_norm dtype=float16`."""
    return " ".join([signature.name, *(f"{a.name}={a.value}" for a in signature.attributes)])


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
