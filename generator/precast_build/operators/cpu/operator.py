"""The entry of the CPU's kernels in the table of operators.

A table always asks for every kernel. Its keys only limit what the tuner measures.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from precast_build.core.errors import BuildError
from precast_build.core.record import Record
from precast_build.operators.case import Case
from precast_build.operators.cpu import signatures
from precast_build.operators.cpu.formats import formats_of
from precast_build.operators.cpu.matmul import CASES, MatmulRequest
from precast_build.operators.cpu.request import CpuRequest
from precast_build.operators.fixed.kinds import Axis, FixedOperator, FixedRequest, FixedTable
from precast_build.operators.interface import Caption, Request
from precast_build.spec import cpu
from precast_build.targets.cpu.architectures import INSTRUCTION_SETS

_BITS = tuple(sorted(set(cpu.CODING_BITS.values())))
# The kernels that may multiply each type of activation, by their `inputs`.
_INPUTS = {"float16": ("float32",), "bfloat16": ("bfloat16", "float32"), "int8": ("int8",)}
_FORMATS = dict.fromkeys(
    (format.coding, format.inputs)
    for item in INSTRUCTION_SETS.values()
    for format in formats_of(item)
)


class _Table(FixedTable):
    def requests(self) -> list[FixedRequest]:
        return list(self.reader.requests_of(*self.lists))

    def written(self) -> dict[str, Any]:
        usual = {axis.key: list(axis.default) for axis in self.reader.axes}
        return {key: value for key, value in super().written().items() if value != usual.get(key)}


class CpuOperator(FixedOperator):
    name = group = cpu.KIND
    axes = (
        Axis("tune_bits", "width of codes", _BITS, default=_BITS),
        Axis("tune_activations", "activation type", tuple(_INPUTS), default=tuple(_INPUTS)),
    )

    def read_table(self, written: dict[str, object], key: str) -> FixedTable:
        return _Table(self.name, super().read_table(written, key).lists, self)

    def requests_of(self, *values: Any) -> Sequence[FixedRequest]:
        """It takes each axis whole."""
        bits, activations = values

        def cases(coding: str, inputs: str) -> tuple[Case, ...]:
            is_wanted = any(inputs in _INPUTS[activation] for activation in activations)
            return CASES if is_wanted and cpu.CODING_BITS[coding] in bits else ()

        matmuls = (MatmulRequest.of(*format, cases(*format)) for format in _FORMATS)
        return [*matmuls, *map(CpuRequest, signatures.OTHERS)]

    def request_for(self, record: Record) -> Request:
        attributes, case = json.loads(record.attributes), Case.of(json.loads(record.case))
        format = str(attributes.get("coding")), str(attributes.get("inputs"))
        if format not in _FORMATS or case not in CASES:
            raise BuildError(f"the CPU has no kernel for {record.attributes} at {record.case}")
        return MatmulRequest.of(*format, (case,))

    def caption(self, record: Record) -> Caption:
        attributes, rows = json.loads(record.attributes), json.loads(record.case).get("rows")
        name = str(attributes.get("name")).removeprefix("_cpu_")
        case = f"{attributes.get('coding')} by {attributes.get('inputs')}, M = {rows}"
        return Caption(f"{name} on the CPU", case, record.variant)


OPERATORS = (CpuOperator(),)
