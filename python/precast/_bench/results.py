"""The results of `precast measure`: a line of JSON for each candidate, appended as it finishes."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from precast._bench.examiner import Candidate, Examiner, Problem
from precast._bench.operators import EXAMINERS
from precast._packs.tuned import FORMAT_VERSION
from precast._spec import json_lines
from precast._spec.errors import InputError

_REQUIRED = {"version", "gpu", "architecture", "source"}
_OUTCOME = ("microseconds", "error")


def _identity(result: Candidate) -> str:
    return json.dumps({key: result[key] for key in result if key not in _OUTCOME}, sort_keys=True)


def _is_result(value: object) -> bool:
    return isinstance(value, dict) and any(
        value.keys() >= {*_REQUIRED, *kind.kernel_keys} for kind in EXAMINERS
    )


def read_finished(path: Path) -> set[str]:
    """Also readies the file for appending: it drops a last line that an interruption cut short."""
    if not path.is_file():
        return set()
    refusal = f"{path} does not hold results of `precast measure`: choose another file"
    try:
        lines = json_lines.read_lines(path)
        torn = lines.pop() if json_lines.is_cut_short(lines[-1]) else ""
        results = [json_lines.parse(line) for _, line in json_lines.numbered(lines)]
    except ValueError:
        raise InputError(refusal) from None
    if not all(map(_is_result, results)):
        raise InputError(refusal)
    if torn:
        os.truncate(path, path.stat().st_size - len(torn.encode()))
    elif lines[-1]:
        with path.open("a") as file:
            file.write("\n")
    return set(map(_identity, results))


def pending_problems(examiner: Examiner[Any], finished: set[str]) -> list[Problem]:
    """For each problem, the candidates that have no result for this GPU, source and compiler."""
    setting, problems = _setting(examiner), []
    for problem in examiner.problems():
        candidates = [setting | candidate for candidate in problem]
        if pending := [item for item in candidates if _identity(item) not in finished]:
            problems.append(pending)
    return problems


def pending_candidates(examiner: Examiner[Any], finished: set[str]) -> list[Candidate]:
    return [item for problem in pending_problems(examiner, finished) for item in problem]


def _setting(examiner: Examiner[Any]) -> Candidate:
    if not any(kind.problems_key in examiner.pack.description for kind in EXAMINERS):
        raise InputError("this pack holds no candidates: make one with `precast-build candidates`")
    return {"version": FORMAT_VERSION} | examiner.setting()


def refuse_older_kernels(path: Path, examiners: list[Examiner[Any]]) -> None:
    """Raises if the file has times of code that no longer exists, which must not compete."""
    names = ["architecture", *(key for kind in EXAMINERS for key in kind.kernel_keys)]

    def kernel(result: Candidate) -> str:
        return json.dumps([result.get(name) for name in names], sort_keys=True)

    sources = {
        kernel(candidate): candidate["source"]
        for examiner in examiners
        for candidate in pending_candidates(examiner, finished=set())
    }
    for result in map(json.loads, read_finished(path)):
        if sources.get(kernel(result), result["source"]) != result["source"]:
            raise InputError(f"{path} holds results of other kernel sources: choose another file")
