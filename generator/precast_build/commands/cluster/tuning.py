"""`tune` on a cluster: every model of GPU there measures the whole catalog, a part at a time."""

from __future__ import annotations

import hashlib
import json
import threading
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from precast_build.commands.cluster import card
from precast_build.commands.cluster.crew import Crew, Job, Seat
from precast_build.commands.cluster.versions import versions
from precast_build.commands.tune import steps
from precast_build.core import cache, workers
from precast_build.core.errors import BuildError
from precast_build.packing.build import build_candidates
from precast_build.packing.catalog import Catalog
from precast_build.packing.description import divide_problems
from precast_build.spec.files import write_atomically
from precast_build.spec.pack_index import read_description
from precast_build.targets.cuda.architectures import Architecture


class Part:
    """The problems of one weight, layer or routine on one model of GPU, and their results."""

    def __init__(self, name: str, gpu: str, problems: dict[str, Any], path: Path) -> None:
        self.name, self.gpu, self.problems, self.path = name, gpu, problems, path
        self._lock = threading.Lock()  # results also arrive on the client's own thread

    @property
    def size(self) -> int:
        return sum(len(p["candidates"]) for problems in self.problems.values() for p in problems)

    def results(self) -> str:
        return self.path.read_text() if self.path.exists() else ""

    def add(self, text: str) -> None:
        with self._lock:
            lines = {*self.results().splitlines(keepends=True), *text.splitlines(keepends=True)}
            write_atomically(self.path, "".join(sorted(lines)).encode())

    def is_finished(self) -> bool:
        results = map(json.loads, self.results().splitlines())
        tried = {json.dumps(r | {"microseconds": 0, "error": ""}, sort_keys=True) for r in results}
        return len(tried) >= self.size


def tune(client: Any, catalog: Catalog, top: int | None, database: Path, folder: Path) -> None:
    """The results in `folder` let an interrupted run resume."""
    crew = Crew(client, "measure", versions(compiles=False), card.find_cards)
    packs: dict[Part, Any] = {}
    for architecture, gpus in _gpus_by_architecture(crew.seats(), catalog).items():
        candidates = build_candidates(catalog, architecture, top)
        # As a task, which unlike scattered data survives the worker that holds it.
        shared = client.submit(zlib.decompress, zlib.compress(candidates))
        packs |= {part: shared for gpu in gpus for part in _parts(candidates, gpu, folder)}
    if errors := _measure(client, crew, packs):
        raise BuildError(
            f"{len(errors)} of {len(packs)} parts were not measured; the first: {errors[0]}\n"
            f"The other results are in {folder}: run again to resume, or `merge` them as they are"
        )
    steps.merge_and_discard([part.path for part in packs], database)


def _gpus_by_architecture(cards: list[Seat], catalog: Catalog) -> dict[Architecture, list[str]]:
    found, refusals = defaultdict(list), []
    for name, gpu in sorted({item.kind: item.detail for item in cards}.items()):
        try:
            for architecture in steps.architectures_for(gpu, catalog):
                found[architecture].append(name)
        except BuildError as error:
            refusals.append(error)
    if not found:
        raise refusals[0]
    for refusal in refusals:
        workers.report(str(refusal))
    return found


def _parts(candidates: bytes, gpu: str, folder: Path) -> Iterator[Part]:
    """A problem is never divided, since its candidates must take turns on one card."""
    description, pack = read_description(candidates), hashlib.sha256(candidates).hexdigest()
    for name, problems in divide_problems(description).items():
        path = folder / f"{cache.digest(pack, gpu, name)[:16]}.jsonl"
        if (part := Part(name, gpu, problems, path)).size:  # its candidates may all have spilled
            yield part


def _measure(client: Any, crew: Crew, packs: dict[Part, Any]) -> list[BuildError]:
    topic, by_key = f"precast-{uuid.uuid4()}", {part.path.name: part for part in packs}

    def receive(event: tuple[float, tuple[str, str]]) -> None:
        _, (key, text) = event
        if part := by_key.get(key):
            part.add(text)

    def job_for(part: Part) -> Job:
        def call(seat: Seat) -> Any:
            return card.measure, (seat, part.problems, part.results(), topic, part.path.name)

        return Job(part.name, call, part.gpu, [packs[part]])

    parts = {job_for(part): part for part in packs if not part.is_finished()}
    workers.report(f"{len(packs)} parts to measure, {len(packs) - len(parts)} of them finished")
    errors = []
    client.subscribe_topic(topic, receive)
    for job, outcome in workers.with_progress(crew.run(parts), len(parts), "measured"):
        if isinstance(outcome, BuildError):
            errors.append(outcome)
        else:
            parts[job].add(outcome)
    by_key.clear()  # or a late message would bring back a file that has been merged
    return errors
