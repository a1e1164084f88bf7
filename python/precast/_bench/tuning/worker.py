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
from precast._packs.tuned import Line, Problem
from precast._spec.errors import UnsupportedError

LEAST_GAIN = 1.015  # A smaller one may be noise, so the present choice stays.
# To keep a tiny weight out of L2 takes thousands, and longer than a large weight's whole race.
MOST_COPIES = 128


def _verdict(problem: Line, timed: list[Candidate]) -> dict[str, Any]:
    """The winner, and its speed over that of the present choice, which is the first."""
    present, winner = timed[0], min(timed, key=lambda item: item["microseconds"])
    if (gain := present["microseconds"] / winner["microseconds"]) < LEAST_GAIN:
        winner, gain = present, 1
    return {"problem": problem, "winner": winner, "gain": gain}


def _tune_layer(examiner: Examiner[Any], problems: list[Line], channel: Channel) -> bool:
    """Whether every candidate passed. The layer's operands are freed on return."""
    channel.announce(None)
    try:
        contests = [rivals_for(item, examiner.pack, examiner.device) for item in problems]
        attempt = examiner.attempt_for(contests)
    except UnsupportedError as refusal:  # as when all its kernels have failed
        for problem in problems:
            channel.report({"problem": problem, "refusal": str(refusal)})
        return True
    for problem, rivals in zip(problems, contests, strict=True):
        timed = race(rivals, attempt, examiner.contender_ratio, channel)
        if len(timed) < len(rivals):
            return False
        channel.report(_verdict(problem, timed))
    return True


def main(channel: Channel, operator: str, pack_path: str, ordinal: str, problems: str) -> None:
    """`problems` is JSON. It ends at a failure, so that the next worker leaves that out."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor takes it, and ends this process.
    examiner = examiner_from(operator, pack_path, ordinal)
    if isinstance(examiner, MatmulExaminer):
        examiner.most_copies = MOST_COPIES
    for _, layer in itertools.groupby(json.loads(problems), lambda line: Problem.of(line)[:2]):
        if not _tune_layer(examiner, list(layer), channel):
            return


if __name__ == "__main__":
    serve(main)
