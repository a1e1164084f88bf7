"""What `precast check` and `precast measure` need to know of an operator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Generic, TypeVar

from precast._bench.supervisor import Channel, Work
from precast._driver import Device
from precast._packs.pack import Pack

Candidate = dict[str, Any]  # a line of results, before it has its time or its error
Problem = list[Candidate]  # the candidates that compete with each other
Timer = Callable[[], float]  # each call gives the microseconds of one run
Attempt = Callable[[Candidate], Timer | str]  # a timer if the result is right, or else the fault

Subject = TypeVar("Subject")  # what one line of `precast check` is about


def step(text: str, kernel: str | None = None) -> Work:
    """A piece of a check. The subject's line counts the kernels that its steps name."""
    return {"text": text, "kernel": kernel}


class Checker(ABC, Generic[Subject]):
    """Checks one operator's kernels of one pack on one device.

    The supervisor and the worker each make one. Only the worker's runs anything.
    """

    name: ClassVar[str]
    merges_faults: ClassVar[bool]  # whether all the faults of a kernel share one line
    resumes_subjects: ClassVar[bool]  # whether one is run again, without a kernel that stopped it

    def __init__(self, pack: Pack, device: Device) -> None:
        self.pack, self.device = pack, device

    @property
    def device_word(self) -> str:
        """The device as a command names it."""
        return str(self.device.ordinal)

    def on_gpu(self) -> AbstractContextManager[object]:
        """The context in which `why_unverifiable`, `check` and `attempt_for` are used."""
        return nullcontext()

    @abstractmethod
    def subjects(self, formats: Sequence[str]) -> list[tuple[str, Subject]]:
        """What there is to check, with titles. If `formats` names any, only those are wanted."""

    def why_unchecked(self) -> str | None:
        """What this machine lacks to check the subjects, if anything."""
        return None

    def why_unverifiable(self, subject: Subject, may_run_python: bool) -> str | None:
        """Why one subject cannot be checked, if it cannot. The Python in question is the pack's."""
        return None

    @abstractmethod
    def check(self, subject: Subject, left_out: Sequence[str], channel: Channel) -> None:
        """Announces and reports a `step` for each run of a kernel that is not `left_out`."""


class Examiner(Checker[Subject]):
    """It also times the kernels, for `precast measure`."""

    problems_key: ClassVar[str]  # in the description of a pack of candidates
    kernel_keys: ClassVar[tuple[str, ...]]  # the fields of a candidate that name its kernel
    # If it is set, a candidate is timed as soon as it has passed, and is timed again only if it
    # took at most this many times as long as the best.
    contender_ratio: ClassVar[float | None] = None

    @abstractmethod
    def problems(self) -> Iterator[Problem]:
        """The pack's candidates, without the fields that describe the GPU and the compiler."""

    def setting(self) -> Candidate:
        """The fields of a result that describe the device and the compiler."""
        (architecture,) = self.pack.description["architectures"]
        return {
            "gpu": self.device.name,
            "processors": self.device.processors,
            "architecture": architecture,
            "compiler": self.pack.description["cuda"],
        }

    def refuse_unmeasurable(self) -> None:
        """Raises if this machine could only fail every candidate."""

    @abstractmethod
    def describe(self, candidate: Candidate) -> tuple[str, str]:
        """A candidate's kernel and its sizes, as messages name them."""

    def origin(self, candidate: Candidate) -> str:
        """A name that candidates share if they tend to fail together."""
        return self.name

    def doomed_by(
        self, stopped: Candidate, pending: Iterable[Candidate]
    ) -> Iterator[tuple[Candidate, str]]:
        """The candidates that are not worth running after one has stopped a worker, and why."""
        return iter(())

    def sharing_operands(self, problems: Iterable[Problem]) -> Iterator[list[Problem]]:
        """Groups the neighbouring problems that one `attempt_for` can serve."""
        return ([problem] for problem in problems)

    @abstractmethod
    def attempt_for(self, problems: list[Problem]) -> Attempt:
        """Makes the operands and the bounds of one such group. They live as long as the result."""
