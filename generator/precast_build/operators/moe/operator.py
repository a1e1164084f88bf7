"""The experts' entry in the table of operators."""

from __future__ import annotations

import json
from collections.abc import Sequence

from precast_build.core.errors import BuildError
from precast_build.core.record import Record
from precast_build.core.toml_values import read_size
from precast_build.operators.interface import Caption, Operator
from precast_build.operators.matmul.operator import require_an_architecture
from precast_build.operators.matmul.problem import FORMATS
from precast_build.operators.moe.catalog import ExpertsTable, Layer, read_experts
from precast_build.operators.moe.request import ExpertsRequest
from precast_build.spec.dtypes import HALF_TYPES
from precast_build.spec.experts import KIND
from precast_build.targets.cuda.architectures import Architecture

MOST_CASES = 20_000  # formats x activations x layers x tokens, over all of a catalog's tables


class Experts(Operator):
    name = KIND
    group = "experts"

    def read_table(self, written: dict[str, object], key: str) -> ExpertsTable:
        return read_experts(written, key)

    def check_tables(
        self, tables: Sequence[ExpertsTable], architectures: Sequence[Architecture]
    ) -> None:
        if (count := sum(table.case_count for table in tables)) > MOST_CASES:
            raise BuildError(
                f"operator: there are {count:,} cases of experts (formats x activations x layers "
                f"x tokens), and the limit is {MOST_CASES:,}; list fewer, since any layer runs "
                "without being listed"
            )
        require_an_architecture({item for table in tables for item in table.formats}, architectures)

    def request_for(self, record: Record) -> ExpertsRequest:
        attributes, sizes = json.loads(record.attributes), json.loads(record.case)
        format, dtype = FORMATS.get(str(attributes.get("format"))), attributes.get("dtype")
        if format is None or format.activation_bits < 8 or dtype not in HALF_TYPES:
            raise BuildError(f"there are no experts for {record.attributes}")
        case = Layer.of(sizes).case(read_size(sizes.get("tokens"), "tokens"))
        return ExpertsRequest(format.kernel_format, dtype, ((case, "full"),))

    def caption(self, record: Record) -> Caption:
        attributes = json.loads(record.attributes)
        name, dtype = f"{KIND} {attributes.get('format')}", attributes.get("dtype")
        if not name.endswith(f"_{dtype}"):
            name += f" to {dtype}"
        return Caption.of(record)._replace(operator=name)


OPERATORS = (Experts(),)
