"""The variants of a chain: which are worth measuring, what each can run, and a rough time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from precast_build.operators.case import Case
from precast_build.operators.chain.chain import SYMBOLS, Axis, Chain, ChainIdentity, Shape
from precast_build.operators.chain.chain_program import ChainProgram
from precast_build.operators.chain.primitives import count_reductions, inlined_size
from precast_build.operators.routines.limits import distance
from precast_build.operators.routines.problem import DTYPE_BYTES
from precast_build.operators.routines.request import Routine
from precast_build.operators.variant import Variant
from precast_build.spec.expression import Expression, ceil_div, combine
from precast_build.targets.cuda.architectures import MOST_ELEMENTS, Architecture

_WARP = 32
_WIDEST_BYTES = 16
_MOST_THREADS = 512  # each may then have 128 registers
_MOST_ROW_REGISTERS = 96
_MOST_INLINED_TERMS = 400

_LAUNCH_NS = 1800
_TURN_NS = {"rows": 15, "loops": 60}  # for each element of a thread
_SHUFFLES_NS, _BARRIERS_NS = 80, 120  # for each reduction
_BLOCK_NS = 70  # for one SM to start one
_DEFAULT_THREADS = 256


def candidates(
    routine: Routine[ChainIdentity], case: Case, architecture: Architecture
) -> list[Variant]:
    any_width = ChainProgram(routine.identity, routine.options.fast_math, "relax")
    if inlined_size(any_width.chain) > _MOST_INLINED_TERMS:
        return []  # `general` serves it
    symbol = _last_symbol(any_width.chain)
    baked = any_width
    if symbol in case and symbol not in routine.options.dynamic:
        baked = replace(any_width, width=case[symbol])
    if count_reductions(any_width.chain):
        tuned = [*_resident(baked), *_looping(any_width)]
    else:
        # A constant only saves the division that finds a row, and one axis has no rows.
        baked = baked if len(baked.chain.shapes[0]) > 1 else any_width
        vector = _vector(baked.chain, case)
        tuned = [replace(baked, method="vectors", threads=n, vector=vector) for n in (128, 256)]
    defaults = [replace(baked, method="whole"), baked]
    return [_variant(program, architecture) for program in (*tuned, *defaults)]


def general(routine: Routine[ChainIdentity], architecture: Architecture) -> list[Variant]:
    program = ChainProgram(routine.identity, routine.options.fast_math, "steps")
    if inlined_size(program.chain) > _MOST_INLINED_TERMS:
        return [_variant(program, architecture)]
    if count_reductions(program.chain):
        return [_variant(_looping(program)[0], architecture)]
    vector = _vector(program.chain, {_last_symbol(program.chain): 1})
    return [_variant(replace(program, method="vectors", threads=256, vector=vector), architecture)]


def _looping(program: ChainProgram) -> list[ChainProgram]:
    shapes = ((_WARP, 4), (_MOST_THREADS, 1))
    return [replace(program, method="loops", threads=n, rows=rows) for n, rows in shapes]


def _resident(program: ChainProgram) -> Iterator[ChainProgram]:
    """From one vector for each thread down to one warp for each row, while registers last."""
    chain = program.chain
    width = _widest(chain)
    if isinstance(width, str):
        return
    vector = _vector(chain, {})
    vectors = width // vector
    most = ceil_div(vectors, _WARP) * _WARP if vectors > _WARP else 1 << (vectors - 1).bit_length()
    loads = len(chain.input_dtypes) + sum(step.operation == "slice" for step in chain.steps)
    element_registers = 1 + loads * _element_bytes(chain) / 4
    for threads in sorted({n for n in (most, 32, 64, 128, 256, 512) if n <= most}):
        registers = ceil_div(vectors, threads) * vector * element_registers
        if threads <= _MOST_THREADS and registers <= _MOST_ROW_REGISTERS:
            rows = max(1, (128 if threads <= _WARP else 256) // threads)
            yield replace(program, method="rows", threads=threads, rows=rows, vector=vector)


def _last_symbol(chain: Chain) -> str:
    return SYMBOLS[len(chain.shapes[0]) - 1]


def _widest(chain: Chain) -> Axis:
    widths = {shape[-1] for shape in chain.shapes}
    if _last_symbol(chain) in widths:
        return _last_symbol(chain)
    return max(width for width in widths if isinstance(width, int))


def _element_bytes(chain: Chain) -> int:
    return max(DTYPE_BYTES[dtype] for dtype in (*chain.input_dtypes, chain.dtype))


def _vector(chain: Chain, sizes: Case | dict[str, int]) -> int:
    """The most elements that every load and store can take at once."""
    if chain.shapes[-1][-1] == 1 and not count_reductions(chain):
        return 1
    widths = [shape[-1] for shape in chain.shapes if shape[-1] != 1]
    bounds = [bound for step in chain.steps for bound in step.arguments if isinstance(bound, int)]
    lengths = [sizes[width] if isinstance(width, str) else width for width in widths]
    return math.gcd(_WIDEST_BYTES // _element_bytes(chain), *lengths, *bounds)


def _elements(shape: Shape) -> Any:
    sizes = [Expression(axis) if isinstance(axis, str) else axis for axis in shape if axis != 1]
    return functools.reduce(functools.partial(combine, "*"), sizes) if sizes else 1


def _variant(program: ChainProgram, architecture: Architecture) -> Variant:
    chain = program.chain
    leading, symbol = chain.shapes[-1][:-1], Expression(_last_symbol(chain))
    unfit = _elements((*leading, _widest(chain))) // MOST_ELEMENTS
    if program.width:
        unfit += distance(symbol, program.width)
    elif program.vector > 1 and isinstance(_widest(chain), str):
        unfit += combine("%", symbol, program.vector)
    cost = _modelled_nanoseconds(program, architecture)
    return Variant(program.variant_name, "dlight", str(unfit), str(cost), (program,))


def _modelled_nanoseconds(program: ChainProgram, architecture: Architecture) -> Any:
    """Unfitted: it only has to put the variants in a sensible order."""
    chain, method = program.chain, program.method
    reductions = count_reductions(chain)
    rows, width = _elements(chain.shapes[-1][:-1]), _elements((_widest(chain),))
    moved = rows * width * (2 * _element_bytes(chain))
    streaming = moved // architecture.memory_bytes_per_ns
    if program.vector < 4:
        streaming *= 2
    if method in ("steps", "relax", "whole"):
        kernels = {"steps": len(chain.steps) + 1, "relax": reductions + 1, "whole": 1}[method]
        passes = ceil_div(width, _DEFAULT_THREADS) * _TURN_NS["loops"] + 2 * _BARRIERS_NS
        return (streaming * 2 + _LAUNCH_NS + _BARRIERS_NS) * kernels + passes * 2 * reductions
    if method == "vectors":
        blocks, waiting = ceil_div(rows * width, program.threads * program.vector), 0
    else:
        blocks = ceil_div(rows, program.rows)
        turns = ceil_div(width, program.threads * program.vector) * program.vector
        sharing = _SHUFFLES_NS + _BARRIERS_NS * (program.threads > _WARP)
        waiting = turns * _TURN_NS[method] + reductions * sharing
        streaming *= 1 if method == "rows" else reductions + 1
    return streaming + waiting + blocks * _BLOCK_NS // Expression("processors") + _LAUNCH_NS
