"""The variants of a user's TVM function, which are listed without running it."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

from precast_build.operators.case import Case
from precast_build.operators.custom.tvm.definition import Definition
from precast_build.operators.custom.tvm.program import TASK_TURNS, CpuProgram, FunctionProgram
from precast_build.operators.variant import Variant
from precast_build.spec.dtypes import OPERAND_BYTES
from precast_build.spec.expression import readable
from precast_build.spec.signature import LARGEST_INT32, Operand, Signature
from precast_build.targets.cpu.architectures import InstructionSet
from precast_build.targets.cuda.architectures import MOST_ELEMENTS, Architecture

WIDEST_BYTES = 16  # of one load or store
_ROUND_SIZE = 1024  # which every vector divides
_FUSED_THREADS = (256, 512, 128, 1024, 64, 32)
_LOOPING_THREADS = (512, 32)

# The turns of the innermost loops in one of the CPU's tasks. The first serves until it is tuned.
_CPU_TASKS = {"plain": 2**14, "fine": 2**11, "coarse": 2**18}


def variants(definition: Definition, case: Case, architecture: Architecture) -> list[Variant]:
    """From the likeliest to be fast. The first of an unscheduled function suits any function.

    The others may raise `UnsuitedError` when they are emitted, as may any combination of knobs.
    """
    signature = definition.signature
    sizes = signature.sizes_of(case)
    fixed = {size.name: sizes[size.name] for size in signature.sizes if not size.varies}
    if definition.is_scheduled:
        programs = _combinations(definition, fixed)
    else:
        programs = _schedules(definition, sizes, fixed)
    return [_variant(program, rank) for rank, program in enumerate(programs)]


def general(definition: Definition, architecture: Architecture) -> list[Variant]:
    """The variants for sizes outside the cases, of which the last takes any size and alignment.

    A scheduled function has only its own.
    """
    if definition.is_scheduled:
        return []
    sizes = definition.signature.sizes
    programs = [FunctionProgram(definition, "default")]
    if not all(size.varies for size in sizes):  # Otherwise a case's variants take other sizes too.
        round_sizes = {size.name: _ROUND_SIZE for size in sizes}
        programs.insert(0, _default(definition, round_sizes, {}))
    first_rank = len(_FUSED_THREADS) + len(_LOOPING_THREADS) + 2
    return [_variant(program, rank) for rank, program in enumerate(programs, first_rank)]


def plain(definition: Definition) -> Variant:
    """The simplest schedule of an unscheduled function, with which the others are compared."""
    return replace(_variant(FunctionProgram(definition, "plain"), LARGEST_INT32), is_optional=False)


def for_cpu(definition: Definition, instructions: InstructionSet) -> list[Variant]:
    """An unscheduled function has one kernel there, for any sizes. Its variants' tasks differ."""
    limits = _index_limits(definition.signature)
    return [
        Variant(
            name=f"{name}_{instructions.name}",
            source="tvm",
            unfit=_sum(list(limits.values())),
            cost=str(rank),
            programs=(CpuProgram(definition, instructions),),
            constants=((TASK_TURNS, turns),),
            needs=" and ".join(limits),
            is_optional=False,
        )
        for rank, (name, turns) in enumerate(_CPU_TASKS.items())
    ]


def _default(
    definition: Definition, sizes: Mapping[str, int], fixed: Mapping[str, int]
) -> FunctionProgram:
    """Its vectors are the widest that the rows of the largest operand allow."""
    program = FunctionProgram(definition, "default", tuple(fixed.items()))
    largest = max(definition.signature.operands, key=lambda item: _extent(item, sizes))
    vector = WIDEST_BYTES // max(OPERAND_BYTES[largest.dtype], 2)
    last_axis = largest.shape[-1] if largest.shape else "1"
    varying = [word for word in last_axis.split() if word in sizes and word not in fixed]
    if not varying:
        return replace(program, vector=vector)
    vector = math.gcd(vector, sizes[varying[-1]])
    return replace(program, vector=vector, multiple=varying[-1] if vector > 1 else None)


def _schedules(
    definition: Definition, sizes: Mapping[str, int], fixed: Mapping[str, int]
) -> list[FunctionProgram]:
    default = _default(definition, sizes, fixed)
    return [
        default,
        *(replace(default, method="fused", threads=count) for count in _FUSED_THREADS),
        replace(default, method="dlight"),
        *(replace(default, method="loops", threads=count) for count in _LOOPING_THREADS),
    ]


def _extent(operand: Operand, sizes: Mapping[str, int]) -> tuple[int, int]:
    """Orders operands by their axes, and then by their elements."""
    return len(operand.shape), math.prod(operand.shape_at(sizes))


def _combinations(definition: Definition, fixed: Mapping[str, int]) -> list[FunctionProgram]:
    """The sizes that are built in are those that the function takes as parameters."""
    taken = _parameters(definition)
    built_in = tuple(item for item in fixed.items() if taken is None or item[0] in taken)
    names = [name for name, _ in definition.knobs]
    return [
        FunctionProgram(
            definition, "scheduled", built_in, knobs=tuple(zip(names, row, strict=True))
        )
        for row in itertools.product(*(values for _, values in definition.knobs))
    ]


def _parameters(definition: Definition) -> list[str] | None:
    """The names of the function's parameters, or None if the text does not show them all."""
    try:
        statements = ast.parse(definition.text).body
    except (SyntaxError, ValueError):
        return None  # Emitting reports it.
    for statement in reversed(statements):
        if isinstance(statement, ast.FunctionDef) and statement.name == definition.function:
            parameters = statement.args
            if parameters.kwarg:
                return None
            return [item.arg for item in (*parameters.args, *parameters.kwonlyargs)]
    return None


def _variant(program: FunctionProgram, rank: int) -> Variant:
    signature = program.definition.signature
    conditions = {}  # each in words, with postfix that is 0 where it holds
    for name, value in program.fixed:
        conditions[f"{name} == {value}"] = f"{name} {value} - {value} {name} - max"
    if program.multiple:
        words = f"{program.multiple} % {program.vector} == 0"
        conditions[words] = f"{program.multiple} {program.vector} %"
    if program.vector > 1 or program.method == "scheduled":
        remainders = [f"{operand.name} {WIDEST_BYTES} %" for operand in signature.operands]
        conditions[f"arrays that start at multiples of {WIDEST_BYTES} bytes"] = _sum(remainders)
    conditions |= _index_limits(signature)
    return Variant(
        name=program.variant_name,
        source="tvm" if program.method == "scheduled" else "dlight",
        unfit=_sum(list(conditions.values())),
        cost=str(rank),
        programs=(program,),
        needs=" and ".join(conditions),
        has_model=False,
    )


def _index_limits(signature: Signature) -> dict[str, str]:
    limits = {}
    for operand in signature.operands:
        if not all(axis.isdigit() for axis in operand.shape):
            elements = " ".join([*operand.shape, *"*" * (len(operand.shape) - 1)])
            limits[f"{readable(elements)} < {MOST_ELEMENTS}"] = f"{elements} {MOST_ELEMENTS} /"
    return limits


def _sum(terms: list[str]) -> str:
    return " ".join([terms[0], *(f"{term} +" for term in terms[1:])]) if terms else "0"
