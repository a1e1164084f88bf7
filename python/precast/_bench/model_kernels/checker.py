"""The subjects of `precast check` among formulas and attention without a cache."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from precast._bench.decoder.checker import DecoderChecker, Subject
from precast._bench.decoder.trial import Trial
from precast._bench.model_kernels.attention import attention_trials
from precast._bench.model_kernels.formulas import can_work_out, formula_trials
from precast._packs.operators import PackedOperator, operators_for

_FORMULA, _ATTENTION = "formula", "dense_attention"
KINDS = (_FORMULA, _ATTENTION, "cpu_product")
NO_REFERENCE = "it has no reference here: compare the model's results with torch's"
_OTHER_FORMULA = "formula of a model file"


class ModelKernelChecker(DecoderChecker):
    name = "kernels of models"

    def subjects(self, formats: Sequence[str]) -> list[tuple[str, Subject]]:
        by_title = defaultdict(list)
        for row in operators_for(self.pack, self.device):
            if row.signature.kind in KINDS and not formats:
                by_title[_title_of(row)].append(row)
        return sorted(by_title.items())

    def why_unverifiable(self, subject: Subject, may_run_python: bool) -> str | None:
        return NO_REFERENCE if _title_of(subject[0]) == _OTHER_FORMULA else None

    def trials(self, row: PackedOperator) -> Iterator[Trial]:
        if row.signature.kind == _FORMULA:
            return formula_trials(row.signature, json.loads(row.row.checks))
        return attention_trials(**row.signature.attribute_values())


def _title_of(row: PackedOperator) -> str:
    if row.signature.kind == _FORMULA:
        return _FORMULA if can_work_out(json.loads(row.row.checks)) else _OTHER_FORMULA
    return "{} d{head_size}_{dtype}".format(_ATTENTION, **row.signature.attribute_values())
