"""Chooses between the CPU's instruction sets and the NumPy reference, and finds their kernels."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from precast import _native
from precast._packs.installed import known_packs
from precast._packs.operators import Binding, PackedOperator, all_operators
from precast._spec import cpu
from precast._spec.errors import InputError, UnsupportedError

BEST, REFERENCE = "best", "reference"
VARIABLE = "PRECAST_CPU_KERNELS"

_chosen: ContextVar[str | None] = ContextVar("cpu_kernels", default=None)


class NoKernelsError(UnsupportedError):
    """It says why the reference must serve."""


class CpuOperator:
    """One of a pack's operators with its kernels loaded. It takes every size."""

    def __init__(self, packed: PackedOperator, pinned: int | None = None) -> None:
        """With `pinned` it runs only the variant of that number."""
        signature = packed.signature
        self.packed = packed
        self._names = [item.name for item in signature.operands]
        self._names += [item.name for item in signature.scalars]
        self.binding = Binding(packed, None, {}, pinned=pinned)
        self.run = self.binding.run_on_cpu

    def place_of(self, name: str) -> int:
        """Of an operand or a scalar, among the values that `run` takes."""
        return self._names.index(name)

    def arranged(self, values: dict[str, Any]) -> list[Any]:
        """The operands and scalars as `run` takes them."""
        return list(map(values.get, self._names))


@contextmanager
def cpu_kernels(name: str) -> Iterator[None]:
    """Chooses what runs on the CPU inside a `with` block, in this thread.

    `name` is "reference" for plain NumPy, "best", or the best instruction set to use: "avx512",
    "avx2" or "neon". A weight keeps what was chosen when it was prepared.
    """
    _instruction_sets(name, "the name")
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


@functools.cache
def supported_instruction_sets() -> tuple[str, ...]:
    """Those that this processor and its operating system run, from the best."""
    newest, oldest = _native.describe_cpu()[:2]
    return tuple(name for name, number in cpu.CAPABILITIES.items() if oldest <= number <= newest)


@functools.cache
def is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open("rb") as file:
        return b"AuthenticAMD" in file.read(256)
    return False


def thread_count() -> int:
    return _native.describe_cpu()[2]


def processor_name() -> str:
    """Its model, as tuning records name it."""
    return _native.describe_cpu()[3]


def chosen_name() -> str:
    return _chosen.get() or os.environ.get(VARIABLE) or BEST


def allowed_instruction_sets() -> tuple[str, ...]:
    return _instruction_sets(chosen_name(), VARIABLE)


def _instruction_sets(name: object, source: str) -> tuple[str, ...]:
    supported = supported_instruction_sets()
    if name not in (names := (BEST, REFERENCE, *cpu.CAPABILITIES)):
        raise InputError(f"{source} is {name!r}: use one of {', '.join(names)}")
    if name in (BEST, REFERENCE):
        return supported if name == BEST else ()
    if name not in supported:
        choices = ", ".join((BEST, *supported, REFERENCE))
        raise UnsupportedError(f"{source} is {name!r}, which this processor lacks: use {choices}")
    return supported[supported.index(name) :]


def built_instruction_sets() -> list[str]:
    """The allowed ones that the built-in operators have kernels for."""
    return [name for name in allowed_instruction_sets() if _find(cpu.NORM, ((),), (name,))]


def find_operator(name: str, *choices: dict[str, str]) -> CpuOperator:
    """Of the best instruction set that has any, the one with the first of these attributes.

    Raises NoKernelsError if there is none.
    """
    allowed = allowed_instruction_sets()
    if found := _find(name, tuple(tuple(item.items()) for item in choices or [{}]), allowed):
        return found
    if chosen_name() == REFERENCE:
        raise NoKernelsError(f"{VARIABLE} asks for the reference: unset it to use the kernels")
    if not allowed:
        raise NoKernelsError("this processor has neither AVX2 nor NEON's dot products")
    raise NoKernelsError(
        f"this wheel has no kernels for {allowed[0]}: build one from a catalog that has "
        f'"cpu" in its `architectures`, and a table with `kind = "{cpu.KIND}"`'
    )


@functools.cache
def _find(
    name: str, choices: tuple[tuple[tuple[str, str], ...], ...], allowed: tuple[str, ...]
) -> CpuOperator | None:
    packs = known_packs() if allowed else ()
    rows = [row for pack in packs for row in all_operators(pack) if row.signature.name == name]
    for instructions in allowed:
        for choice in choices:
            wanted = instructions, {"revision": cpu.REVISION, **dict(choice)}
            for row in rows:
                if (row.row.architecture, row.signature.attribute_values()) == wanted:
                    return CpuOperator(row)
    return None


class or_else_the_reference:
    """Ends its block at a NoKernelsError, with one warning unless the reference was asked for.

    It is no generator, since from Python 3.12 one that swallows an error leaves a reference
    cycle, which keeps every caller's arrays alive until the collector runs.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, NoKernelsError):
            return False
        if chosen_name() != REFERENCE:
            warn_once(f"Precast takes its slow NumPy reference on the CPU, because {error}")
        return True


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
