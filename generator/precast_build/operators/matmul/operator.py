"""The matmul's entry in the table of operators."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from precast_build.core.errors import BuildError
from precast_build.core.program import Program
from precast_build.core.record import Record
from precast_build.operators.interface import Caption, Operator
from precast_build.operators.matmul import programs
from precast_build.operators.matmul.catalog import MatmulTable, read_matmul
from precast_build.operators.matmul.problem import FORMATS, Format
from precast_build.operators.matmul.request import NAME, Grid, MatmulRequest
from precast_build.operators.matmul.resources import why_illegal
from precast_build.operators.matmul.support import TABLE, is_refused, support
from precast_build.targets.cuda.architectures import ARCHITECTURES, Architecture

MOST_PROBLEMS = 1_000_000  # formats x activations x shapes x m, over all of a catalog's tables


class Matmul(Operator):
    name = NAME
    group = "matmuls"

    def read_table(self, written: dict[str, object], key: str) -> MatmulTable:
        return read_matmul(written, key)

    def check_tables(
        self, tables: Sequence[MatmulTable], architectures: Sequence[Architecture]
    ) -> None:
        if (count := sum(table.case_count for table in tables)) > MOST_PROBLEMS:
            raise BuildError(
                f"operator: there are {count:,} matmul problems (formats x activations x shapes "
                f"x m), and the limit is {MOST_PROBLEMS:,}; list fewer, since any size runs "
                "without being listed, or split it into several catalogs, and make a pack of "
                "each"
            )
        require_an_architecture({item for table in tables for item in table.formats}, architectures)

    def request_for(self, record: Record) -> MatmulRequest:
        format, sizes = FORMATS.get(_format_name(record)), _sizes(record)
        if format is None or sizes is None:
            raise BuildError(f"there is no matmul for {record.attributes} at {record.case}")
        n, k, m = sizes
        return MatmulRequest(format.kernel_format, grids=(Grid(((n, k),), (m,), "full"),))

    def check_result(self, record: Record) -> None:
        if _format_name(record) not in FORMATS:
            raise ValueError(f"the format {_format_name(record)!r} is unknown")

    def program_named(self, name: str) -> Program | None:
        program = programs.parse(name)
        if program and program.role == "matmul":
            format, schedule = program.parameters
            if reason := why_illegal(format, schedule, ARCHITECTURES["sm_90a"]):
                raise BuildError(f"{program.name} cannot be built: {reason}")
        return program

    def caption(self, record: Record) -> Caption:
        if (sizes := _sizes(record)) is None:
            return Caption.of(record)
        variant = record.variant.replace("_split", ", split ")
        return Caption(_format_name(record), "N={} K={} M={}".format(*sizes), variant, sizes)


def require_an_architecture(formats: Iterable[Format], targets: Sequence[Architecture]) -> None:
    for format in sorted(formats):
        if all(is_refused(format, architecture) for architecture in targets):
            able = [name for name in TABLE if support(format, name).instructions]
            raise BuildError(
                f"architectures: none of them runs {format.activation} activations; "
                f"add one of {', '.join(able)}"
            )


def _format_name(record: Record) -> str:
    return str(json.loads(record.attributes).get("format"))


def _sizes(record: Record) -> tuple[int, int, int] | None:
    """N, K and M, unless an edit has spoilt the record's case."""
    case = json.loads(record.case)
    if all(type(case.get(name)) is int for name in "nkm"):
        return case["n"], case["k"], case["m"]
    return None


OPERATORS = (Matmul(),)
