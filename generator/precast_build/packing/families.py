"""The rows of a pack's table of families. A family is one matmul's lineup."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from precast_build.core.program import Program
from precast_build.operators.case import Case
from precast_build.operators.matmul import programs
from precast_build.operators.matmul.layout import Layout
from precast_build.operators.matmul.model import modelled_nanoseconds
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.request import MatmulRequest
from precast_build.operators.matmul.resources import arithmetic
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.matmul.settings import settings_for
from precast_build.operators.matmul.support import matmul_format
from precast_build.operators.matmul.variants import MatmulVariant
from precast_build.operators.variant import Variant
from precast_build.packing.pack import Row
from precast_build.packing.planner import Built, Lineup, Winner
from precast_build.spec.dtypes import SCALE_CODES
from precast_build.spec.expression import Expression
from precast_build.spec.rows import join, table
from precast_build.spec.weight_types import KERNEL_WEIGHT_TYPES
from precast_build.targets.cuda.architectures import Architecture

RowKey = tuple[str, str]  # the names of an architecture and a program


def as_matmul(variant: Variant) -> MatmulVariant:
    assert isinstance(variant, MatmulVariant)
    return variant


class Family:
    """Its schedules share one prepared layout, and the dispatcher may give each any split."""

    def __init__(self, lineup: Lineup, request: MatmulRequest, built: Built) -> None:
        assert isinstance(lineup.architecture, Architecture)
        self.lineup, self._built = lineup, built
        self.architecture, self.format = lineup.architecture, request.format
        self.layout = Layout(matmul_format(self.format, self.architecture))
        self.schedules = sorted({as_matmul(item).schedule for item in lineup.variants.values()})
        guests = () if lineup.candidates else request.guests  # The tuner needs only the host.
        self.served = sorted({self.format, *guests})

    def rows(self) -> dict[RowKey, Row]:
        rows = {}
        for program in self.lineup.programs():
            module, cubin = self._built.compiled[program, self.architecture]
            (launch,) = module.launches
            rows[self.architecture.name, program.name] = Row(program.name, launch, cubin)
        return rows

    def describe(self) -> dict[str, Any]:
        """Its entry in the JSON description. `precast tune` names a kernel by its source."""
        variants = {as_matmul(item).schedule: item for item in self.lineup.variants.values()}
        return {
            "architecture": self.architecture.name,
            "format": self.format.name,
            "serves": [format.name for format in self.served],
            "step_columns": self.layout.step_columns,
            "roundings": self.layout.roundings,
            "schedules": {
                item.name: {"max_split": item.max_split, "tokens": item.tokens, "rows": item.rows}
                for item in self.schedules
            },
            "sources": {
                item.name: self._built.source_hash(self.lineup, variants[item])
                for item in self.schedules
            },
        }

    def problems(self) -> Iterator[dict[str, Any]]:
        """Its cases and their candidates, as `precast measure` reads them."""
        for case, variants in self.lineup.candidates.items():
            candidates = [
                {
                    "schedule": variant.schedule.name,
                    "split": variant.split,
                    "source": self._built.source_hash(self.lineup, variant),
                }
                for variant in map(as_matmul, variants)
            ]
            yield {"format": self.format.name, **case, "candidates": candidates}

    def encode(self, numbers: Mapping[RowKey, int]) -> bytes:
        """Its row of the table of families. `numbers` gives each kernel's row."""
        architecture, format, layout = self.architecture, self.format, self.layout
        helpers = programs.Helpers.of(format, layout.format)
        m, n, k, split, processors, positions = map(
            Expression, ("M", "N", "K", "split", "processors", "positions")
        )

        def number(program: Program) -> bytes:
            return join(numbers[architecture.name, program.name])

        def served(guest: Format) -> bytes:
            settings = table(map(join, settings_for(guest, layout)))
            weight = KERNEL_WEIGHT_TYPES[guest.weight]
            scale_code = SCALE_CODES[weight.scale_type] if weight.scale_type else 0
            parts = join(weight.zeros, weight.codes == "table", scale_code)
            return join(guest.weight, guest.group_size, guest.block_rows, settings, parts)

        def variant(schedule: Schedule) -> bytes:
            cost = modelled_nanoseconds(format, schedule, architecture, m, n, k, split, processors)
            return join(
                number(programs.matmul(layout.format, schedule)),
                schedule.name,
                arithmetic(layout.format, schedule),
                schedule.tokens,
                schedule.max_split,
                str(cost),
            )

        winners = self.lineup.winners
        return join(
            architecture.name,
            architecture.capability,
            architecture.exact,
            format.activation,
            format.activation_group_size,
            layout.format.activation_bits,
            format.has_integer_sums,
            layout.largest_k,
            table(map(served, self.served)),
            str(layout.total_bytes(n, positions)),
            layout.column_multiple,
            table(map(number, helpers.preparation)),
            number(helpers.gather),
            table(map(number, helpers.quantize)),
            number(helpers.compare),
            table(map(variant, self.schedules)),
            table(self._record(case, winner) for case in winners for winner in winners[case]),
        )

    def _record(self, case: Case, winner: Winner) -> bytes:
        variant = as_matmul(winner.variant)
        return join(
            winner.record.device,
            winner.record.processors,
            case["n"],
            case["k"],
            case["m"],
            self.schedules.index(variant.schedule),
            variant.split,
            self._built.is_current(self.lineup, winner),
        )
