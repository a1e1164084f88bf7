"""The process that finds the winners of one operator's problems for `precast tune`."""

from __future__ import annotations

import itertools
import json
import signal
from typing import Any

from precast._bench.examiner import Candidate, Examiner
from precast._bench.matmul.examiner import MatmulExaminer
from precast._bench.measure_worker import race
from precast._bench.operators import examiner_from
from precast._bench.supervisor import Channel, serve
from precast._bench.tuning.rivals import rivals_for
from precast._packs.tuned import Kernel, Line, Problem, Subject

LEAST_GAIN = 1.015  # A smaller one may be noise, so the present choice stays.
# To keep a tiny weight out of L2 takes thousands, and longer than a large weight's whole race.
MOST_COPIES = 128


def _verdict(problem: Line, present: Candidate, timed: list[Candidate]) -> dict[str, Any]:
    """The winner, and its speed over that of the present choice. Either may be None."""
    winner = min(timed, key=lambda item: item["microseconds"], default=None)
    earlier = next((item for item in timed if item.items() >= present.items()), None)
    if winner is None or earlier is None:
        return {"problem": problem, "winner": winner, "gain": None}
    if (gain := earlier["microseconds"] / winner["microseconds"]) < LEAST_GAIN:
        winner, gain = earlier, 1
    return {"problem": problem, "winner": winner, "gain": gain}


def _tune_layer(
    examiner: Examiner[Any], problems: list[Line], failed: set[Kernel], channel: Channel
) -> bool:
    """Whether every candidate passed. The layer's operands are freed on return."""
    channel.announce(None)
    fields = [rivals_for(item, examiner.pack, examiner.device, failed) for item in problems]
    contests = [rivals for _, rivals in fields if rivals]
    attempt = examiner.attempt_for(contests) if contests else None
    for problem, (present, rivals) in zip(problems, fields, strict=True):
        timed = race(rivals, attempt, examiner.contender_ratio, channel) if attempt else []
        if len(timed) < len(rivals):
            return False
        channel.report(_verdict(problem, present, timed))
    return True


def main(
    channel: Channel, operator: str, pack_path: str, ordinal: str, problems: str, failures: str
) -> None:
    """The last two are JSON. It ends at a failure, which may take earlier winners away."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor takes it, and ends this process.
    examiner = examiner_from(operator, pack_path, ordinal)
    if isinstance(examiner, MatmulExaminer):
        examiner.most_copies = MOST_COPIES
    failed = {Kernel(Subject(*subject), name) for subject, name in json.loads(failures)}
    for _, layer in itertools.groupby(json.loads(problems), lambda line: Problem.of(line)[:2]):
        if not _tune_layer(examiner, list(layer), failed, channel):
            return


if __name__ == "__main__":
    serve(main)
