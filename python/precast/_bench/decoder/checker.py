"""How a decoder's operators are checked. It needs nothing but NumPy and the driver."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from precast import _driver
from precast._arrays.device import Lane
from precast._bench.decoder import attention, rows
from precast._bench.decoder.gated_matmul import gated_matmul_trials
from precast._bench.decoder.trial import Trial
from precast._bench.examiner import Checker, step
from precast._bench.supervisor import Channel
from precast._operators.kernels import KINDS, title_of
from precast._packs.operators import PackedOperator, operators_for

_GATED_MATMUL = "gated_matmul"
# The trials of each other kind, from an operator's attributes.
_TRIALS: dict[str, Callable[..., Iterator[Trial]]] = {
    "attention": attention.attention_trials,
    "rope": attention.rope_trials,
    "rms_norm": rows.norm_trials,
    "sample": rows.sampling_trials,
    "llm": rows.part_trials,
    "gated_activation": rows.activation_trials,
}

Subject = list[PackedOperator]  # those of one title


class DecoderChecker(Checker[Subject]):
    name = "decoders"
    merges_faults = True
    resumes_subjects = True

    def subjects(self, formats: Sequence[str]) -> list[tuple[str, Subject]]:
        by_title = defaultdict(list)
        for row in operators_for(self.pack, self.device):
            if row.signature.kind in KINDS and not formats:
                by_title[title_of(row.signature)].append(row)
        return sorted(by_title.items())

    def why_unverifiable(self, subject: Subject, may_run_python: bool) -> str | None:
        format = subject[0].signature.attribute_values().get("format")
        if format is not None and format not in self.pack.description["formats"]:
            return f"its pack has no matmul of {format}, which would lay out its weights"
        return None

    def check(self, subject: Subject, left_out: Sequence[str], channel: Channel) -> None:
        for row in subject:
            channel.announce(None)
            for trial in list(self.trials(row)):
                if trial.kernel not in left_out:
                    work = step(f"{trial.kernel}, {trial.text}", trial.kernel)
                    channel.announce(work)
                    channel.report(work, fault=trial.fault(row, self._lane))

    def trials(self, row: PackedOperator) -> Iterator[Trial]:
        if row.signature.kind == _GATED_MATMUL:
            return gated_matmul_trials(row, self._lane)
        return _TRIALS[row.signature.kind](**row.signature.attribute_values())

    @functools.cached_property
    def _lane(self) -> Lane:
        return Lane(self.device, _driver.stream_of(self.device))
