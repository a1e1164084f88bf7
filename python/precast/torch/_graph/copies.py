"""Copies weights anew in each call of a graph, on its stream, and many in one launch.

Nothing is kept but a plan of which copies the last call wanted, in which order. So no copy can go
stale, and a captured graph holds the copying too.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from precast._operators.routines.copying import job_table
from precast.torch import _routines
from precast.torch._graph.analysis import Analysis
from precast.torch._graph.copy_jobs import Addresses, Job
from precast.torch._graph.values import Values, is_static

# This bounds the memory that copies take, and leaves some in L2 for the products that read them.
BATCH_BYTES = 32 * 2**20
_MOST_TABLES = 1024  # of one batch, which has one for each module that shares its graph


@dataclass(frozen=True, eq=False)
class Request:
    """A job at its place in a graph."""

    job: Job
    stretch: int  # within which nothing writes to a weight
    places: tuple[int | None, ...] | None  # of its sources among the graph's arguments, if fixed


@dataclass(frozen=True)
class _Table:
    memory: Tensor
    blocks: int


class _Batch:
    """Copies that one launch makes."""

    def __init__(self, first: Request) -> None:
        self.starts: dict[Request, int] = {}
        self.nbytes = 0
        self._first = first
        self._places: list[int] = []
        self._tables: dict[tuple[Any, ...], _Table | None] = {}  # by what the sources are
        self._captured: dict[int, _Table] = {}  # which a CUDA graph may read at any time
        self._lock = threading.Lock()

    def takes(self, request: Request) -> bool:
        first = self._first
        return request in self.starts or (
            (request.stretch, request.job.copier) == (first.stretch, first.job.copier)
            and self.nbytes + request.job.nbytes <= BATCH_BYTES
        )

    def add(self, request: Request) -> int:
        """Returns where its copies start."""
        if request not in self.starts:
            self.starts[request] = self.nbytes
            self.nbytes += request.job.nbytes
            self._places += [place for place in request.places or () if place is not None]
        return self.starts[request]

    def run(self, arguments: Sequence[Any]) -> Tensor | None:
        """Returns the workspace, or None if the copies must be made one by one."""
        if (table := self.table_for(arguments)) is None:
            return None
        job = self._first.job
        if _is_capturing(job.device):
            self._captured[id(table)] = table
        workspace = torch.empty(self.nbytes, dtype=torch.uint8, device=job.device)
        job.copier.copy_many(
            table=table.memory.data_ptr(),
            jobs=len(self.starts),
            blocks=table.blocks,
            workspace=workspace.data_ptr(),
            stream=_routines.current_stream(job.device),
        )
        return workspace

    def table_for(self, arguments: Sequence[Any]) -> _Table | None:
        # Dynamo's guards may not look at a parameter again, and so miss `weight.data = other`.
        sources = map(arguments.__getitem__, self._places)
        key = tuple([(source.data_ptr(), source.stride(), source.dtype) for source in sources])
        if (table := self._tables.get(key)) is not None:
            return table
        device = self._first.job.device
        if key in self._tables or _is_capturing(device):  # which forbids an upload
            return None
        with self._lock:
            if len(self._tables) >= _MOST_TABLES:
                if device.type == "cuda":  # any stream may still be reading them
                    torch.cuda.synchronize(device)
                self._tables.clear()
            return self._tables.setdefault(key, self._upload(arguments))

    def _upload(self, arguments: Sequence[Any]) -> _Table | None:
        """It waits for the upload, so that any stream may read the table."""
        addresses, copies, blocks = [], [], 0
        for request, start in self.starts.items():
            sources = [None if at is None else arguments[at] for at in request.places or ()]
            if (copy := request.job.describe(sources, start, first_block=blocks)) is None:
                return None
            addresses += _addresses(sources)
            copies.append(copy)
            blocks += copy.blocks
        memory = torch.from_numpy(job_table(addresses, copies)).to(self._first.job.device)
        return _Table(memory, blocks)


class _Plan:
    """Divides the requests of one call into batches, in their order."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.batches: list[_Batch] = []
        self.steps: list[tuple[Request, _Batch, Addresses]] = []
        for request in requests:
            if not self.batches or not self.batches[-1].takes(request):
                self.batches.append(_Batch(request))
            batch = self.batches[-1]
            self.steps.append((request, batch, request.job.offsets(batch.add(request))))


class Planner:
    """The requests and the plans of one graph."""

    def __init__(self, analysis: Analysis) -> None:
        inputs = (node for node in analysis.nodes if node.op == "placeholder")
        self._places = {
            node: place
            for place, node in enumerate(inputs)
            if node in analysis.constants and is_static(node)
        }
        self._requests: dict[tuple[Job, int], Request] = {}
        self._plans: dict[tuple[Request, ...], _Plan] = {}
        self._by_sizes: dict[tuple[int, ...], _Plan] = {}
        self._latest = _Plan([])

    def request(self, job: Job, stretch: int) -> Request:
        """Equal jobs get the same one, so that a plan serves other sizes too."""
        places = None
        if all(node is None or node in self._places for node in job.nodes):
            places = tuple(None if node is None else self._places[node] for node in job.nodes)
        return self._requests.setdefault((job, stretch), Request(job, stretch, places))

    def begin(self, arguments: Sequence[Any], sizes: tuple[int, ...]) -> Copies:
        return Copies(self._by_sizes.get(sizes, self._latest), arguments)

    def end(self, copies: Copies, sizes: tuple[int, ...]) -> None:
        """Makes all that the next such call needs, since that one may be captured."""
        plan = copies.plan
        if copies.requests != plan.requests:
            plan = self._plans.setdefault(tuple(copies.requests), _Plan(copies.requests))
            for batch in plan.batches:
                batch.table_for(copies.arguments)
        self._by_sizes[sizes] = self._latest = plan


class Copies:
    """Those of one call."""

    def __init__(self, plan: _Plan, arguments: Sequence[Any]) -> None:
        self.plan, self.arguments = plan, arguments
        self.requests: list[Request] = []  # so far, of those that a batch can serve
        self.masks: dict[tuple[Node, torch.dtype], Tensor] = {}  # that attention layers share
        self._batch: _Batch | None = None
        self._workspace: Tensor | None = None
        self._lone_workspace: Tensor | None = None

    def fetch(self, request: Request, values: Values) -> Addresses | None:
        """The addresses hold until the next fetch. None if the kernel cannot read the sources."""
        if request.places is None:
            return self._copy_alone(request.job, values)
        position = len(self.requests)
        self.requests.append(request)
        if position >= len(self.plan.steps) or self.plan.requests[position] is not request:
            return self._copy_alone(request.job, values)
        _, batch, (weight, bias) = self.plan.steps[position]
        if batch is not self._batch:
            self._workspace = None  # so that the next batch can have its memory
            self._batch, self._workspace = batch, batch.run(self.arguments)
        if self._workspace is None:
            return self._copy_alone(request.job, values)
        start = self._workspace.data_ptr()
        return None if weight is None else start + weight, None if bias is None else start + bias

    def _copy_alone(self, job: Job, values: Values) -> Addresses | None:
        sources = [None if node is None else values[node] for node in job.nodes]
        if (copy := job.describe(sources)) is None:
            return None
        self._lone_workspace = torch.empty(job.nbytes, dtype=torch.uint8, device=job.device)
        start = self._lone_workspace.data_ptr()
        job.copier.copy_one(_addresses(sources), copy, start, _routines.current_stream(job.device))
        return job.offsets(start)


def _addresses(sources: Sequence[Tensor | None]) -> list[int]:
    return [0 if source is None else source.data_ptr() for source in sources]


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())
