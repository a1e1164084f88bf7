"""Makes the rows of a pack's table of operators, and the rows of the kernels that they launch."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping, Sequence

from precast_build.core.launch import Launch
from precast_build.core.program import Hardware, Module
from precast_build.core.record import json_text
from precast_build.operators.case import Case
from precast_build.operators.interface import Borrowing
from precast_build.operators.matmul.request import MatmulRequest
from precast_build.operators.variant import Call, Variant
from precast_build.packing.families import as_matmul
from precast_build.packing.pack import Row
from precast_build.packing.planner import Built, Lineup
from precast_build.spec import operator_table as rows
from precast_build.spec import routines
from precast_build.spec.expression import Expression, combine
from precast_build.spec.signature import Signature

_RATIO_SCALE = 64  # so that ratios near 1 differ as whole numbers
_NEVER_CHOSEN = 2**52  # a cost beyond every distance


class OperatorRows:
    """`operators` has a row for each lineup, and after those the rows of their helpers."""

    def __init__(self, built: Built, lineups: Sequence[Lineup], first_kernel: int) -> None:
        self._built, self._first_kernel = built, first_kernel
        self.kernels: list[Row] = []
        self.operators = [self._operator(lineup) for lineup in lineups]
        for row in (row for lineup in lineups for row in self._helpers(lineup)):
            if row not in self.operators[len(lineups) :]:
                self.operators.append(row)

    def _operator(self, lineup: Lineup) -> rows.Operator:
        request, variants = lineup.request, lineup.sorted_variants()
        signature, names = request.signature(), [variant.name for variant in variants]

        def sizes(case: Case) -> tuple[int, ...]:
            return signature.in_order(signature.sizes_of(case))

        records = (
            rows.Record(
                device=winner.record.device,
                processors=winner.record.processors,
                sizes=sizes(case),
                variant=names.index(winner.variant.name),
                is_current=self._built.is_current(lineup, winner),
            )
            for case, winners in lineup.winners.items()
            for winner in winners
        )
        costs = _costs(lineup, signature)
        packed = (self._variant(lineup, variant, costs[variant.name]) for variant in variants)
        return _row(lineup.architecture, signature, packed)._replace(
            records=tuple(records),
            cases=tuple(map(sizes, lineup.cases)),
            checks=json.dumps(request.checks(), sort_keys=True),
            recorded_as=json_text(request.attributes),
        )

    def _variant(self, lineup: Lineup, variant: Variant, cost: str) -> rows.Variant:
        row = rows.Variant(
            name=variant.name,
            source=variant.source,
            source_hash=self._built.source_hash(lineup, variant),
            unfit=variant.unfit,
            needs=variant.needs,
            cost=cost,
            scratch="0",
            steps=(),
        )
        if borrowed := lineup.search.borrowed(variant):
            (matmul,) = map(_matmul, borrowed)
            return row._replace(
                steps=(routines.matmul_step(matmul),),
                prepared=routines.prepared_operands(matmul.activation),
                copy_cost=variant.copy_cost,
            )
        if script := variant.script:
            calls = (self._call(lineup, call, script.dependent) for call in script.calls)
            return row._replace(scratch=script.scratch, steps=tuple(calls))
        constants, programs = dict(variant.constants), self._built.programs_of(lineup, variant)
        sizes = [Expression(_fill(module.scratch, constants)) for module, _ in programs]
        steps = (
            self._step(lineup.request.as_called(launch), module, image, constants)
            for module, image in programs
            for launch in module.launches
        )
        scratch = functools.reduce(functools.partial(combine, "max"), sizes)
        return row._replace(scratch=str(scratch), steps=tuple(steps))

    def _helpers(self, lineup: Lineup) -> Iterable[rows.Operator]:
        for program in lineup.helpers:
            module, image = self._built.compiled[program, lineup.architecture]
            for launch in module.launches:
                step = self._step(launch, module, image, {})
                variant = rows.Variant(launch.symbol, "helper", "", "0", "", "0", "0", (step,))
                signature = lineup.search.helper_signature(launch)
                yield _row(lineup.architecture, signature, [variant])

    def _step(
        self, launch: Launch, module: Module, image: bytes, constants: Mapping[str, int]
    ) -> rows.Step:
        values = (rows.Value(name, _fill(name, constants)) for name in launch.names())
        return rows.Step(self._number(launch, image), None, tuple(values), str(int(module.waits)))

    def _call(self, lineup: Lineup, call: Call, dependent: str) -> rows.Step:
        module, image = self._built.compiled[call.program, lineup.architecture]
        launch, given = module.launches[call.launch], dict(call.values)
        values = (rows.Value(name, given.get(name, name)) for name in launch.names())
        return rows.Step(
            self._number(launch, image), None, tuple(values), dependent, call.is_spread
        )

    def _number(self, launch: Launch, image: bytes) -> int:
        """The kernel's row, which is added if it is new."""
        if (kernel := Row(launch.symbol, launch, image)) not in self.kernels:
            self.kernels.append(kernel)
        return self._first_kernel + self.kernels.index(kernel)


def _row(
    architecture: Hardware, signature: Signature, variants: Iterable[rows.Variant]
) -> rows.Operator:
    name, capability, is_exact = architecture.name, architecture.capability, architecture.exact
    return rows.Operator(name, capability, is_exact, signature, tuple(variants))


def _matmul(borrowing: Borrowing) -> rows.Matmul:
    request, variant = borrowing.request, as_matmul(borrowing.variant)
    assert isinstance(request, MatmulRequest)
    format = request.format
    return rows.Matmul(format.weight, format.activation, variant.schedule.name, variant.split)


def _costs(lineup: Lineup, signature: Signature) -> dict[str, str]:
    """A variant without a model costs the distance to the nearest case that it was chosen for."""
    costs = {variant.name: variant.cost for variant in lineup.variants.values()}
    unmodelled = [variant for variant in lineup.variants.values() if not variant.has_model]
    if not unmodelled:
        return costs
    nearest: dict[str, Expression] = {}
    for case, winners in lineup.winners.items():
        chosen = [winner.variant for winner in winners]
        distance = _distance(signature, case)
        for variant in chosen or lineup.search.modelled(case, lineup.programs()):
            known = nearest.get(variant.name)
            nearest[variant.name] = combine("min", known, distance) if known else distance
    for variant in unmodelled:
        last_resort = Expression(variant.cost) + _NEVER_CHOSEN
        costs[variant.name] = str(nearest.get(variant.name, last_resort))
    return costs


def _distance(signature: Signature, case: Case) -> Expression:
    """The sum over the sizes of the ratio between a call's and the case's."""
    total = Expression("0")
    for name, value in signature.sizes_of(case).items():
        size = Expression(name)
        smaller = combine("max", combine("min", size, value), 1)
        total += combine("max", size, value) * _RATIO_SCALE // smaller
    return total


def _fill(postfix: str, constants: Mapping[str, int]) -> str:
    return " ".join(str(constants.get(word, word)) for word in postfix.split())
