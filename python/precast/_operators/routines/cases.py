"""The cases on which `precast check` runs a routine's variants."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from precast._operators.routines.operands import Case, Identity
from precast._packs.operators import PackedOperator
from precast._spec.epilogues import FUNCTION_CODES, OPERAND_CODES
from precast._spec.operator_table import Variant
from precast._spec.routines import BATCH_SIZES

# No tile divides these. The last two sizes are multiples of 8, 8, 4, 2 and 1, for each alignment.
# The first K is long enough for any split and any ring of stages.
_PRODUCTS = ((267, 328, 2120), (1, 24, 40), (77, 76, 332), (33, 70, 134), (19, 75, 331))
_BATCH = 3
_WINDOW = ("channels", "filters", "kernel", "stride", "padding", "dilation")
_WINDOWS = (
    (264, 136, [3, 3], [1, 1], [1, 1], [1, 1]),
    (24, 40, [1, 1], [2, 2], [0, 0], [1, 1]),
    (72, 24, [3, 2], [1, 2], [2, 0], [2, 3]),
    (4, 72, [7, 7], [2, 2], [3, 3], [1, 1]),
    (6, 10, [2, 3], [2, 1], [0, 1], [1, 1]),
    (5, 7, [3, 3], [1, 1], [1, 1], [1, 1]),
)
_IMAGE = {"batch": _BATCH, "height": 13, "width": 18}
_LEADING_SIZES, _LAST_SIZES = (37, 3, 5, 2), (1096, 75, 2)
_AXES = "abcde"
_ENDINGS = [
    {"epilogue": epilogue, "operand": operand}
    for operand, epilogue in itertools.product(OPERAND_CODES, FUNCTION_CODES)
]


def runs(routine: PackedOperator) -> Iterator[tuple[Case, list[Variant]]]:
    """Each variant gets every ragged size that it fits, every epilogue, and its records' cases."""
    identity, signature, row = routine.identity, routine.signature, routine.row
    seen = set[tuple[str, str]]()
    endings = [{}] if identity["kind"] == "chain" else _ENDINGS

    def fresh(case: Case, *news: object) -> list[Variant]:
        """The fit variants that have yet to meet one of `news`."""
        sizes, found = signature.sizes_of(case), []
        for variant in row.variants:
            marks = {(variant.name, str(new)) for new in news}
            if not marks <= seen and routine.fits(variant, sizes):
                seen.update(marks)
                found.append(variant)
        return found

    def every_run() -> Iterator[tuple[Case, list[Variant]]]:
        for turn, sizes in enumerate(_ragged_sizes(identity)):
            start = 8 * turn % len(endings)  # so that each size begins with another ending
            for ending in endings[start:] + endings[:start]:
                yield sizes | ending, fresh(sizes | ending, sizes, ending)
        # A kernel may have sizes baked in, which only the catalog's cases are sure to have.
        listed = list(map(signature.case_of, row.cases))
        for case in [*(_shrunk(identity, case) for case in listed), *listed]:
            for ending in endings:
                yield case | ending, fresh(case | ending, ending)
        for record in row.records:
            yield signature.case_of(record.sizes), [row.variants[record.variant]]

    return (run for run in every_run() if run[1])


def _ragged_sizes(identity: Identity) -> list[Case]:
    if identity["kind"] == "conv2d":
        return [_IMAGE | dict(zip(_WINDOW, window, strict=True)) for window in _WINDOWS]
    if identity["kind"] == "chain":
        leading, last = _chain_axes(identity)
        return [leading | dict.fromkeys(last, size) for size in _LAST_SIZES]
    batch = {"batch": _BATCH} if identity["kind"] == "batch_matmul" else {}
    return [batch | dict(zip("mnk", sizes, strict=True)) for sizes in _PRODUCTS]


def _shrunk(identity: Identity, case: Case) -> Case:
    """With small, odd values for the sizes that no kernel bakes in."""
    if identity["kind"] == "chain":
        return case | _chain_axes(identity)[0]
    return case | {
        n: size for n, size in zip(BATCH_SIZES, _LEADING_SIZES, strict=False) if n in case
    }


def _chain_axes(identity: Identity) -> tuple[Case, list[str]]:
    """A small size for each symbol but the last axis's, and that one if there is one."""
    axes = [text.partition("[")[2].removesuffix("]").split(",") for text in identity["inputs"]]
    used, last = {axis for item in axes for axis in item}, _AXES[len(axes[0]) - 1]
    sizes = zip(_AXES[: len(axes[0]) - 1], _LEADING_SIZES, strict=False)
    return {name: size for name, size in sizes if name in used}, [last] if last in used else []
