"""A program is the description of one source file, and a target compiles that file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from precast_build.core.errors import BuildError
from precast_build.core.launch import Launch


@dataclass(frozen=True)
class Module:
    """One source file, and its launches in order.

    Their expressions are postfix over the case's variables, `processors` and the variant's
    constants. An address is exactly an operand's name, `scratch`, or `scratch OFFSET +`.

    Source hashes cover every field of a module and of its launches. A new field must stay out of
    them while it has its default, or every stored record would become `inherited`.
    """

    source: str
    launches: list[Launch]
    scratch: str = "0"  # bytes; a variant's programs share the largest
    flags: tuple[str, ...] = ()  # for the compiler
    instruction: str | None = None  # a matrix instruction that the image must contain
    waits: bool = False  # for the previous kernel, before any access: so it may start early

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Module:
        launches = [Launch.from_json(launch) for launch in fields["launches"]]
        return replace(cls(**fields), launches=launches, flags=tuple(fields["flags"]))


class Program(ABC):
    """What a module is emitted from. Subclasses are frozen dataclasses, so workers can get them."""

    # After these errors the next best variant may take over. Any other ends the build.
    excusable_error: ClassVar[type[BuildError]] = BuildError
    # Whether an image may have a stack frame, as CUDA's sinf has for rare inputs.
    allows_stack: ClassVar[bool] = True
    # The bytes of spills that a kernel may have, where those would lie outside its inner loops.
    spill_allowance: ClassVar[int] = 0

    @property
    @abstractmethod
    def name(self) -> str:
        """A name that no other program has."""

    @abstractmethod
    def emit(self) -> Module:
        """Makes the module, for which it may import TVM. Raises BuildError if there is none."""

    def recipe(self) -> str:
        """All that decides the module, apart from the builder's own files. It keys the cache."""
        return repr(self)

    def required_instruction(self, module: Module, target_name: str) -> str | None:
        """The machine instruction that this target's image of the module must contain."""
        return module.instruction

    def compile(self, module: Module, target: Target) -> bytes:
        """The module's image. All that decides it must show in the module's source or flags."""
        return target.compile(self, module)


class Target(Protocol):
    """One kind of device, as the compile loop sees it. It is hashable, and sent to workers."""

    @property
    def name(self) -> str:
        """A name that no other target has, such as sm_90a."""

    def compiler_version(self) -> str:
        """The version that tuning records and cached images belong to."""

    def flags(self, module: Module) -> tuple[str, ...]:
        """All that decides the module's image, apart from its source and the compiler."""

    def compile(self, program: Program, module: Module) -> bytes:
        """The module's image. Raises SlowCodeError for one that would be quietly slow."""

    def check_images(self, images: Iterable[tuple[str, bytes]]) -> None:
        """Raises BuildError if the compiler got any of these named images wrong."""


class Hardware(Target, Protocol):
    """A target as the planner and a pack see it."""

    @property
    def capability(self) -> int:
        """The number by which a device knows whether it runs the images."""

    @property
    def exact(self) -> bool:
        """Whether they run on that capability alone."""

    @property
    def processors(self) -> int:
        """Of its best-known device."""
