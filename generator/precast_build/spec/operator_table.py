"""The rows of a pack's table of operators, which csrc/runtime/core/operator.cc reads too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .rows import Reader, encode
from .signature import Operand, Signature


class Value(NamedTuple):
    """What a step gives to one of the names in its kernel's expressions."""

    name: str
    expression: str


class Matmul(NamedTuple):
    """One schedule of the pack's matmul, for a weight that has no groups."""

    weight: str
    activation: str
    schedule: str
    split: int


class Step(NamedTuple):
    """The launch of a kernel, or else a matmul."""

    kernel: int | None  # a row of the table of kernels
    matmul: Matmul | None
    values: tuple[Value, ...]
    # Unless this expression is 0, the kernel may start early: it waits for the previous one before
    # any access.
    dependent: str
    # Whether an early start asks for more shared memory, so that each SM gets its share of blocks.
    # A kernel that is meant to wait beside its neighbours does not.
    is_spread: bool = True


class Variant(NamedTuple):
    name: str
    source: str  # what made it, such as cutlass
    source_hash: str
    unfit: str  # 0 if it can run a call
    needs: str  # the same in words, for the message when no variant can. It may be empty
    cost: str  # Of two variants that fit, the one that costs less is expected to be faster.
    scratch: str  # in bytes
    steps: tuple[Step, ...]
    # These replace the signature's operands of their names. A variant that has any takes a weight
    # that its matmul has prepared, and serves only a caller that offers to pass one.
    prepared: tuple[Operand, ...] = ()
    copy_cost: str = "0"  # of preparing that weight


class Record(NamedTuple):
    """The tuner's winner for one case on one model of device."""

    device: str
    processors: int
    sizes: tuple[int, ...]  # in the signature's order
    variant: int
    is_current: bool  # whether it was measured on this very source and compiler


class Operator(NamedTuple):
    """One signature on one architecture."""

    architecture: str
    capability: int
    is_exact: bool
    signature: Signature
    variants: Sequence[Variant]  # most of a pack's index, and so read only where they are needed
    records: tuple[Record, ...] = ()
    cases: tuple[tuple[int, ...], ...] = ()  # the catalog's, each like a record's sizes
    checks: str = "{}"  # JSON that tells `precast check` and the tuner how to find a right result
    recorded_as: str = "{}"  # JSON of the attributes under which a tuning database has its records


def encode_operators(operators: Iterable[Operator]) -> bytes:
    return encode(operators, tuple[Operator, ...])


def read_operators(reader: Reader) -> tuple[Operator, ...]:
    return tuple(reader.decode(tuple[Operator, ...]))
