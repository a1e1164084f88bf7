"""Checks and times the schedules of the CPU's matmul, on weights that it makes itself."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._bench.cpu.calls import FLOAT32_TOLERANCE, fault_of
from precast._bench.cpu.examiner import CpuExaminer, timer_of
from precast._bench.examiner import Timer, step
from precast._bench.rows import VariantAttempt
from precast._bench.supervisor import Channel
from precast._operators.matmul.cpu import cpu_matmul
from precast._operators.matmul.cpu_weight import CpuWeight, aligned_array, in_new_panels
from precast._operators.matmul.operands import random_weight, random_x
from precast._operators.routines.operands import Case
from precast._packs.cpu import CpuOperator
from precast._packs.operators import Decision, PackedOperator
from precast._packs.pack import WeightKind
from precast._spec import cpu
from precast._spec.operator_table import Variant
from precast._weights import QuantizedWeight

_WEIGHT_TYPES = {"table4": "fp4_e2m1"}  # for the codings that are not named after a type
_ACTIVATIONS = {"float32": "float16"}  # and likewise for a kernel's `inputs`
_GROUP_SIZE = 128
_CHECKED_SHAPE, _TIMED_SHAPE = (150, 300), (2048, 4096)
_CHECKED_ROWS = range(1, cpu.BLOCK_TOKENS + 4)  # since tiles divide each count in their own way
_ROTATED_BYTES = 200e6  # so that no timed call finds its weight in a cache


class CpuMatmulExaminer(CpuExaminer):
    name = "matmuls on the CPU"

    def examines(self, operator: PackedOperator) -> bool:
        is_ours = operator.signature.attribute_values().get("revision") == cpu.REVISION
        return operator.signature.name == cpu.MATMUL and is_ours

    def title(self, operator: PackedOperator) -> str:
        return "{coding} by {inputs}".format(**operator.identity)

    def subjects(self, formats: Sequence[str]) -> list[tuple[str, PackedOperator]]:
        """The check of the public calls covers the built-in kernels that have one schedule."""
        found = super().subjects(formats)
        return [(title, row) for title, row in found if self.pack.path or row.row.records]

    def check(self, subject: PackedOperator, left_out: Sequence[str], channel: Channel) -> None:
        trial = _Trial(subject)
        for variant in subject.row.variants:
            if variant.name not in left_out:
                channel.announce(work := step(variant.name, variant.name))
                channel.report(work, trial.fault(variant))

    def attempt_at(self, operator: PackedOperator, case: Case) -> VariantAttempt:
        trial, layer = _Trial(operator), _timed_layer(operator)
        x, stream = _x_for(layer.kind, case["rows"]), itertools.count()

        def attempt(variant: Variant) -> Timer | str:
            if fault := trial.fault(variant):
                return fault
            copies = layer.copies_for(variant)
            return timer_of(lambda: layer.product(x, copies[next(stream) % len(copies)]))

        return attempt

    def decision_at(self, operator: PackedOperator, case: Case) -> Decision:
        return _Layer(operator, _CHECKED_SHAPE).copies_for(None)[0].decision_at(case["rows"])


class _Layer:
    """A random weight of a kernel's format."""

    def __init__(self, operator: PackedOperator, shape: tuple[int, int], size: float = 0) -> None:
        """It has as many copies as fill `size` bytes, and at least one."""
        coding, inputs = operator.identity["coding"], operator.identity["inputs"]
        self.kind = WeightKind(
            _WEIGHT_TYPES.get(coding, coding),
            None if cpu.CODING_BITS[coding] == 16 else _GROUP_SIZE,
            _ACTIVATIONS.get(inputs, inputs),
            *shape,
            activation_group_size=_GROUP_SIZE if inputs == "int8" else None,
        )
        parts = random_weight(self.kind, np.random.default_rng(0))
        self.portable, self._operator = QuantizedWeight._of(parts), operator
        self._panels, arrays = in_new_panels([parts], self.kind.activation_group_size)
        self._copies = [arrays]
        for _ in range(int(size / self.portable.nbytes)):
            self._copies.append({name: _copy_of(array) for name, array in arrays.items()})

    def copies_for(self, variant: Variant | None) -> list[CpuWeight]:
        """Without a variant, the dispatcher chooses."""
        pinned = None if variant is None else self._operator.variant_number(variant.name)
        operator = CpuOperator(self._operator, pinned)
        return [CpuWeight.with_kernels(operator, self._panels, item) for item in self._copies]

    def product(self, x: NDArray[Any], weight: Any, out_dtype: str | None = None) -> Any:
        return cpu_matmul(x, weight, self.kind, None, None, out_dtype=out_dtype)


class _Trial:
    def __init__(self, operator: PackedOperator) -> None:
        self._layer = layer = _Layer(operator, _CHECKED_SHAPE)
        self._x = _x_for(layer.kind, max(_CHECKED_ROWS))
        self._right = layer.product(self._x, layer.portable, "float32")

    def fault(self, variant: Variant) -> str | None:
        """A token's result must also have the same bits in every batch."""
        (weight,) = self._layer.copies_for(variant)
        *others, whole = (
            self._layer.product(self._x[:m], weight, "float32") for m in _CHECKED_ROWS
        )
        if fault := fault_of(whole, self._right, FLOAT32_TOLERANCE):
            return fault
        for y in others:
            if y.tobytes() != whole[: len(y)].tobytes():
                return f"its bits at M = {len(y)} differ from those at M = {len(whole)}"
        return None


@functools.lru_cache(maxsize=1)
def _timed_layer(operator: PackedOperator) -> _Layer:
    """An operator's cases follow each other, and share it."""
    return _Layer(operator, _TIMED_SHAPE, _ROTATED_BYTES)


def _x_for(kind: WeightKind, rows: int) -> NDArray[Any]:
    x = random_x(rows, kind.k, np.random.default_rng(rows))
    return x.astype("bfloat16" if kind.activation == "int8" else kind.activation)


def _copy_of(array: NDArray[Any]) -> NDArray[Any]:
    copy = aligned_array(array.dtype.name, array.shape)
    copy[...] = array
    return copy
