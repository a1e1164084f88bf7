"""Calls a user's operator on arrays that are on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from precast._arrays.host import to_numpy, type_name
from precast._arrays.libraries import about_to_write, library_of
from precast._operators.cpu_steps import team_of
from precast._operators.matmul.cpu import is_on_host, like
from precast._operators.named.binding import find_sizes, open_sizes, with_layouts
from precast._operators.named.finding import Settings, ambiguity, are_rivals
from precast._packs.cpu import allowed_instruction_sets, supported_instruction_sets
from precast._packs.operators import Binding, PackedOperator
from precast._spec.cpu import CAPABILITIES
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.signature import INPUT, OUTPUT, Operand

Values = list[Any]  # the operands in the signature's order, and then the scalars


def is_for_cpu(operator: PackedOperator) -> bool:
    return operator.row.architecture in CAPABILITIES


class CpuCaller:
    def __init__(self, candidates: Sequence[PackedOperator], settings: Settings) -> None:
        self._candidates, self._settings = candidates, settings
        self._operands = candidates[0].signature.operands  # whose names and roles all share

    def takes(self, first: Any) -> bool:
        library = library_of(first)
        return is_on_host(first, library) if library else isinstance(first, np.ndarray)

    def call(self, first: Any, values: Values) -> Any:
        bound, views = self.bind(first, values)
        outputs = []
        for operand, array, view in zip(self._operands, values, views, strict=False):
            if operand.role != INPUT:
                about_to_write(array, operand.name)
            if operand.role == OUTPUT:
                outputs.append((array, view))
        bound.run_on_cpu(views, team_of(library_of(first)))
        results = tuple(like(first, view) if array is None else array for array, view in outputs)
        return results if len(results) > 1 else next(iter(results), None)

    def bind(self, first: Any, values: Values) -> tuple[Binding, Values]:
        """Gives the values with a NumPy array for each operand, and new ones for absent outputs."""
        views = values.copy()
        for place, operand in enumerate(self._operands):
            if values[place] is not None:
                views[place] = self._view(values[place], operand, library_of(first))
        layouts = [
            None if view is None or operand.role == OUTPUT else (type_name(view.dtype), view.shape)
            for operand, view in zip(self._operands, views, strict=False)
        ]
        suited = with_layouts(self._runnable(), layouts)
        if len(suited) > 1:
            raise InputError(ambiguity(suited))
        signature = suited[0].signature
        sizes = find_sizes(signature, self._settings, layouts)
        left_open = open_sizes(signature, self._settings)
        bound = _binding(suited[0], tuple(row for row in sizes.items() if row[0] not in left_open))
        sizes = dict(
            zip((size.name for size in signature.sizes), signature.in_order(sizes), strict=True)
        )
        for place, operand in enumerate(signature.operands):
            if operand.role == OUTPUT and views[place] is None:  # A negative size is refused later.
                views[place] = np.empty([max(n, 0) for n in operand.shape_at(sizes)], operand.dtype)
        return bound, views

    def _view(self, array: Any, operand: Operand, library: str | None) -> Any:
        if library_of(array) != library or not self.takes(array):
            raise InputError(
                f"{operand.name} is no {library or 'NumPy'} array on the CPU, as the first operand "
                "is: pass one"
            )
        view = to_numpy(array, operand.name)
        is_foreign = library is None and not array.dtype.isnative  # so that the view is a copy
        if operand.role != INPUT and (library == "jax" or is_foreign or not view.flags.writeable):
            raise InputError(
                f"{operand.name} is written, but cannot be: pass a plain, writeable array"
            )
        return view

    def _runnable(self) -> list[PackedOperator]:
        """A user's operator has no reference to choose, so that choice gives the best kernels."""
        for name in allowed_instruction_sets() or supported_instruction_sets():
            if able := [item for item in self._candidates if item.row.architecture == name]:
                if are_rivals(able):
                    raise InputError(ambiguity(able))
                return able
        built = sorted({item.row.architecture for item in self._candidates})
        raise UnsupportedError(
            f"{self._candidates[0].signature.name} has no kernels for this processor, only for "
            f"{', '.join(built)}: build its pack for one that `precast info` lists"
        )


@functools.lru_cache(maxsize=512)
def _binding(operator: PackedOperator, sizes: tuple[tuple[str, int], ...]) -> Binding:
    return Binding(operator, None, dict(sizes))
