"""How experts are checked and measured. It needs nothing but NumPy and the driver."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from precast._bench.examiner import Attempt, Problem, Timer, step
from precast._bench.moe.layer import RandomLayer
from precast._bench.moe.trial import Trial
from precast._bench.rows import RowExaminer, VariantAttempt
from precast._bench.supervisor import Channel
from precast._operators.moe.flat import decision_at
from precast._operators.moe.function import Function
from precast._operators.routines.operands import Case, case_text
from precast._packs.operators import Decision, PackedOperator
from precast._spec.errors import InputError
from precast._spec.experts import KIND
from precast._spec.operator_table import Variant

# No tile divides these sizes. The first has more steps than any ring has slots, and the second
# takes x through the gather.
_CHECKED: list[tuple[Case, Function, tuple[int, ...]]] = [
    (
        {"experts": 7, "top_k": 2, "hidden": 1416, "inner": 328, "gated": 1},
        Function("silu", limit=2.0, slope=1.702, offset=1.0),
        (1, 61, 523),
    ),
    ({"experts": 37, "top_k": 3, "hidden": 75, "inner": 203, "gated": 0}, Function("gelu"), (19,)),
]
_LISTED_SIZES = ("tokens", "top_k", "experts", "hidden", "inner", "gated")


class ExpertsExaminer(RowExaminer):
    name = "experts"
    contender_ratio = 1.1

    def examines(self, operator: PackedOperator) -> bool:
        return operator.signature.kind == KIND

    def title(self, operator: PackedOperator) -> str:
        format, dtype = operator.identity["format"], operator.identity["dtype"]
        return f"{KIND} {format}" + ("" if format.endswith(f"_{dtype}") else f" to {dtype}")

    def subjects(self, formats: Sequence[str]) -> list[tuple[str, PackedOperator]]:
        every = super().subjects(())
        return [item for item in every if not formats or item[1].identity["format"] in formats]

    def timed_case(self, case: Case) -> Case:
        """The other sizes are usually 0, and describe maps and padding that a trial lacks."""
        allowed = (*_LISTED_SIZES, "invariant")
        if others := [name for name, size in case.items() if size and name not in allowed]:
            raise InputError(
                f"experts are not timed with {others[0]}: give --size only "
                f"{', '.join(allowed)}, format or dtype"
            )
        return {name: size for name, size in case.items() if size or name in _LISTED_SIZES}

    def check(self, subject: PackedOperator, left_out: Sequence[str], channel: Channel) -> None:
        for sizes, function, token_counts in _CHECKED:
            channel.announce(None)
            layer = RandomLayer(subject, self.device, sizes, function, has_biases=True)
            for tokens in token_counts:
                trial = Trial(layer, tokens)
                for variant in subject.row.variants:
                    if variant.name not in left_out:
                        work = step(f"{variant.name}, {case_text(trial.sizes)}", variant.name)
                        channel.announce(work)
                        channel.report(work, fault=trial.fault(variant))

    def sharing_operands(self, problems: Iterable[Problem]) -> Iterator[list[Problem]]:
        """The cases of one layer share its weights."""

        def layer_of(problem: Problem) -> object:
            return problem[0]["routine"], problem[0]["case"] | {"tokens": 0}

        return (list(group) for _, group in itertools.groupby(problems, layer_of))

    def attempt_for(self, problems: list[Problem]) -> Attempt:
        operator, _ = self._look_up(problems[0][0])
        layer = RandomLayer(operator, self.device, problems[0][0]["case"], Function(), cold=True)
        trial_at = functools.lru_cache(maxsize=1)(functools.partial(Trial, layer))
        return lambda item: _attempt(trial_at(item["case"]["tokens"]), self._look_up(item)[1])

    def attempt_at(self, operator: PackedOperator, case: Case) -> VariantAttempt:
        layer = RandomLayer(operator, self.device, case, Function(), cold=True)
        return functools.partial(_attempt, Trial(layer, case["tokens"]))

    def decision_at(self, operator: PackedOperator, case: Case) -> Decision:
        return decision_at(operator, self.device, case)


def _attempt(trial: Trial, variant: Variant) -> Timer | str:
    return trial.fault(variant) or trial.timer(variant)
