"""Random operands for one case of a routine, on which variants are checked and then timed."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from precast import _driver, _native
from precast._bench.matmul.trial import L2_MULTIPLE
from precast._operators.routines.binding import Bound, bind
from precast._operators.routines.bounds import Tensors, result_and_slack, terms_of
from precast._operators.routines.operands import OPTIONAL, Case, operands_of
from precast._packs.operators import PackedOperator
from precast._spec.errors import PrecastError, UnsupportedError
from precast._spec.operator_table import Variant
from precast.torch._routines import Call

GRAPH_MICROSECONDS = 300
FEWEST_CALLS, MOST_CALLS = 2, 64  # in a graph
_POISON = 0xFF  # NaN in every float type
_GUARD_ROWS, _LEAST_GUARD_BYTES, _MOST_GUARD_BYTES = 256, 2**16, 2**25  # for an overhanging tile
_ALIGNMENT = 512
_WEIGHT_LENGTH = 2  # of a row, so that sums reach every bend of the functions

Addresses = list[int | None]


class Bench(NamedTuple):
    device: _driver.Device
    place: torch.device


@contextmanager
def bench_on(device: _driver.Device) -> Iterator[Bench]:
    """Puts torch's work on the stream that trials use."""
    if not torch.cuda.is_available():
        raise UnsupportedError(
            f"torch {torch.__version__} cannot use this GPU: install a build of it for CUDA"
        )
    place = torch.device("cuda", device.ordinal)
    stream = torch.cuda.ExternalStream(_driver.stream_of(device).handle, place)
    # cuDNN would take longer to load and to plan than the reference takes to run.
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with torch.cuda.device(place), torch.cuda.stream(stream):
            yield Bench(device, place)
    finally:
        torch.backends.cudnn.enabled = enabled


class Guarded:
    """Memory that is followed by poison, which shows a stray write and spoils a stray read."""

    def __init__(self, size: int, row_bytes: int, place: torch.device) -> None:
        guard = min(max(_GUARD_ROWS * row_bytes, _LEAST_GUARD_BYTES), _MOST_GUARD_BYTES)
        self.bytes = torch.full((size + guard,), _POISON, dtype=torch.uint8, device=place)
        self.size = size

    def view(self, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        return self.bytes[: self.size].view(dtype).view(shape)

    def stray_bytes(self, used: int) -> int:
        return int((self.bytes[used:] != _POISON).count_nonzero())


class RoutineTrial:
    """Make and use it inside `bench_on`."""

    def __init__(
        self, bench: Bench, routine: PackedOperator, case: Case, with_bias: bool = True
    ) -> None:
        self._bench, self._routine, self._case = bench, routine, case
        self._stream = _driver.stream_of(bench.device)
        self._operands = operands_of(routine.identity, case)
        self._y_memory, self._y = self._allocate("y")
        for positive in (False, True):  # logarithms and roots need the second
            self.inputs = self._random_inputs(positive, with_bias)
            self._exact, self._slack = result_and_slack(routine, case, self.inputs)
            if self._exact.isfinite().all():
                break
        # Rounding keeps order, so it takes a right sum to a value between these.
        self._least = (self._exact - self._slack).to(self._y.dtype)
        self._most = (self._exact + self._slack).to(self._y.dtype)
        self._undefined = self._exact.isnan()
        self._scratch = Guarded(0, 0, bench.place)
        self._weights: dict[tuple[Hashable, int], torch.Tensor] = {}

    def _allocate(self, name: str) -> tuple[Guarded, torch.Tensor]:
        dtype, shape = getattr(torch, self._operands[name].dtype), self._operands[name].shape
        size, row_bytes = math.prod(shape) * dtype.itemsize, shape[-1] * dtype.itemsize
        memory = Guarded(size, row_bytes, self._bench.place)
        return memory, memory.view(dtype, shape)

    def _random_inputs(self, positive: bool, with_bias: bool) -> Tensors:
        place, inputs = self._bench.place, {}
        generator = torch.Generator(place).manual_seed(0)
        for name, operand in self._operands.items():
            if name == "y" or (name == OPTIONAL and not with_bias):
                continue
            values = torch.randn(operand.shape, generator=generator, device=place)
            if name == "weight":
                values *= _WEIGHT_LENGTH / math.sqrt(terms_of(self._case))
            elif name == OPTIONAL:  # a laid-out weight holds it in the result's type
                values = values.to(self._y.dtype)
            inputs[name] = self._allocate(name)[1].copy_(values.abs() + 0.5 if positive else values)
        return inputs

    def attempt(self, variant: Variant) -> Bound | str:
        """The variant, if its result is right and repeats bit for bit. Otherwise what is wrong.

        An error that leaves the GPU unusable is raised.
        """
        number = self._routine.variant_number(variant.name)
        try:
            bound = bind(self._routine, self._case, self._bench.device, pinned=number)
            return self._fault(bound) or bound
        except PrecastError as error:
            self._stream.synchronize()  # which fails too if the error is one that lasts
            return str(error)

    def _fault(self, bound: Bound) -> str | None:
        self._run_on_poison(bound)
        if stray := self._y_memory.stray_bytes(self._y_memory.size):
            return f"it wrote {stray} bytes beyond the end of y"
        scratch_bytes = bound.decision.workspace_bytes
        if scratch_bytes and (stray := self._scratch.stray_bytes(scratch_bytes)):
            return f"it wrote {stray} bytes beyond its {scratch_bytes} of scratch"
        if fault := self.wrong_outputs(self._y):
            return fault
        first = self._y_memory.bytes.clone()
        self._run_on_poison(bound)
        return None if first.equal(self._y_memory.bytes) else "its results differ between repeats"

    def _run_on_poison(self, bound: Bound) -> None:
        scratch_bytes = bound.decision.workspace_bytes
        if scratch_bytes > self._scratch.size:
            row_bytes = 4 * self._y.shape[-1]  # of partial sums
            self._scratch = Guarded(scratch_bytes, row_bytes, self._bench.place)
        if scratch_bytes:
            self._scratch.bytes.fill_(_POISON)
        self._y_memory.bytes.fill_(_POISON)
        self._run(bound, self._addresses(bound, 1))
        self._stream.synchronize()  # so that a fault is reported by its name, and not by torch

    def wrong_outputs(self, y: torch.Tensor) -> str | None:
        """How many are wrong, where and by how much. None if all are right."""
        right = (y >= self._least) & (y <= self._most) | (y.isnan() & self._undefined)
        if right.all():
            return None
        wrong = ~right
        spans = []
        for axis, size in enumerate(y.shape):
            found = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero()
            spans.append(f"{int(found[0])}:{int(found[-1]) + 1}")
        text = f"{int(wrong.sum())} of {y.numel()} outputs are wrong, in [{', '.join(spans)}]"
        if unwritten := int((wrong & y.isnan()).sum()):
            text += f"; {unwritten} are NaN or unwritten"
        distance = (y.float() - self._exact).abs().nan_to_num(0, math.inf).where(wrong, -1)
        distance = distance.where(~y.isnan(), -1)
        if distance.max() >= 0:
            at = int(distance.argmax())
            value, least, most = (float(t.flatten()[at]) for t in (y, self._least, self._most))
            text += (
                f"; the worst is off by {float(distance.max()):.3g}: "
                f"{value:.7g}, not {least:.7g} to {most:.7g}"
            )
        return text

    def _run(self, bound: Bound, calls: list[Addresses]) -> None:
        scratch, size = self._scratch.bytes.data_ptr(), bound.decision.workspace_bytes
        for addresses in calls:
            bound.binding.run(addresses, scratch, size, self._stream.handle)

    def _addresses(self, bound: Bound, calls: int) -> list[Addresses]:
        """For each call. In a model every layer has its own weight, so calls do not share one."""
        known: dict[str | None, int] = {n: tensor.data_ptr() for n, tensor in self.inputs.items()}
        known["y"] = self._y.data_ptr()
        if self._routine.signature.kind not in ("linear", "conv2d"):
            return [[known.get(name) for name in bound.names]] * calls
        copies, rows = self._weight_copies(bound, calls), []
        for call in range(calls):
            known["weight"] = copies.data_ptr() + call % len(copies) * copies.stride(0)
            if bound.layout and OPTIONAL in known:
                known[OPTIONAL] = known["weight"] + bound.layout.bias_offset
            rows.append([known.get(name) for name in bound.names])
        return rows

    def _weight_copies(self, bound: Bound, calls: int) -> torch.Tensor:
        """Rows of bytes: one for each call, or enough to push each other out of L2."""
        key = bound.layout and bound.layout.key, calls
        if key not in self._weights:
            weight, place = self.inputs["weight"], self._bench.place
            if bound.layout:
                weight = Call(bound, place).lay_out(weight, bias=self.inputs.get(OPTIONAL))
            row = weight.view(1, -1).view(torch.uint8)
            count = min(calls, math.ceil(L2_MULTIPLE * self._bench.device.l2_bytes / row.numel()))
            if count > 1:
                row = torch.nn.functional.pad(row, (0, -row.numel() % _ALIGNMENT)).repeat(count, 1)
            self._weights[key] = row
        return self._weights[key]

    def timer(self, bound: Bound) -> Callable[[], float]:
        """For a variant that passed. Each call of the result gives the microseconds for one."""
        traffic = sum(tensor.nbytes for tensor in (self._y, *self.inputs.values()))
        flops = 2 * self._y.numel() * terms_of(self._case) if "weight" in self.inputs else 0
        rough_microseconds = 2 + traffic / 3e6 + flops / 6e8
        calls = min(max(round(GRAPH_MICROSECONDS / rough_microseconds), FEWEST_CALLS), MOST_CALLS)
        every_call = self._addresses(bound, calls)
        graph = self._stream.capture(lambda: self._run(bound, every_call))
        return _Timer(graph, calls, memory=(self, self._scratch))


@dataclass(frozen=True)
class _Timer:
    graph: _native.Graph
    calls: int
    memory: object  # which the graph's addresses point into

    def __call__(self) -> float:
        return self.graph.microseconds() / self.calls
