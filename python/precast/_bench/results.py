"""The results of `precast measure`: a line of JSON for each candidate, appended as it finishes."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from precast._driver import Device
from precast._errors import InputError
from precast._plans import Pack

FORMAT_VERSION = 1
_REQUIRED = {"version", "gpu", "architecture", "format", "schedule", "source"}
_OUTCOME = ("microseconds", "error")

Candidate = dict[str, Any]


def _identity(result: Candidate) -> str:
    return json.dumps({key: result[key] for key in result if key not in _OUTCOME}, sort_keys=True)


def _is_result(value: object) -> bool:
    return isinstance(value, dict) and value.keys() >= _REQUIRED


def read_finished(path: Path) -> set[str]:
    """Drops a last line that an interruption cut short."""
    content = path.read_bytes() if path.exists() else b""
    whole = content[: content.rfind(b"\n") + 1]
    try:
        results = [json.loads(line) for line in whole.splitlines()]
        cut_short = b'{"version"'.startswith(content[len(whole) :][:10])
        foreign = not (cut_short and all(map(_is_result, results)))
    except ValueError:
        foreign = True
    if foreign:
        raise InputError(f"{path} does not hold results of `precast measure`: choose another file")
    if whole != content:
        with path.open("r+b") as file:
            file.truncate(len(whole))
    return set(map(_identity, results))


def pending_problems(pack: Pack, device: Device, finished: set[str]) -> Iterator[list[Candidate]]:
    """For each problem, the candidates that have no result for this GPU, source and compiler."""
    if "problems" not in pack.description:
        raise InputError("this pack holds no candidates: make one with `precast-build candidates`")
    (architecture,) = pack.description["architectures"]
    for problem in pack.description["problems"]:
        common = {"version": FORMAT_VERSION, "gpu": device.name, "processors": device.processors}
        common |= {"architecture": architecture, "compiler": pack.description["cuda"]}
        common |= {key: problem[key] for key in ("format", "n", "k", "m")}
        candidates = [common | candidate for candidate in problem["candidates"]]
        if pending := [item for item in candidates if _identity(item) not in finished]:
            yield pending


def refuse_older_kernels(path: Path, pack: Pack, device: Device) -> None:
    """Times of code that no longer exists must not compete with the pack's."""
    kernel = operator.itemgetter("architecture", "format", "schedule")
    problems = pending_problems(pack, device, set())
    sources = {kernel(item): item["source"] for candidates in problems for item in candidates}
    for result in map(json.loads, read_finished(path)):
        if sources.get(kernel(result), result["source"]) != result["source"]:
            raise InputError(f"{path} holds results of other kernel sources: choose another file")
