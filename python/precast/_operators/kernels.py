"""Finds and calls the GPU kernels of a decoder's step, whose operators have nothing to tune."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from precast import _driver
from precast._arrays.libraries import library_of
from precast._operators.matmul.preparation import packs_in_use
from precast._operators.named.call import Operator
from precast._operators.operands import type_of
from precast._packs.operators import PackedOperator, operators_for
from precast._spec.catalog_text import as_toml
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.signature import INPUT, OUTPUT, Signature

KINDS = ("attention", "rope", "rms_norm", "sample", "llm", "gated_activation", "gated_matmul")
# A signature has a second operand for an array's other type, such as `wide_lengths` for int64.
_PREFIXES = ("wide_", "narrow_")
# Packed tokens lack the axis of the batch, and a single scale may have no axis.
_LIFTED = {
    "attention": ("q", "new_k", "new_v", "y", "k_scale", "v_scale"),
    "rope": ("k_scale", "v_scale"),
    "rms_norm": ("static_scale",),
}


@functools.lru_cache(maxsize=1024)
def find_kernels(kind: str, gpu: int, /, **attributes: Any) -> Kernels:
    """The operator of this kind with these attributes. The built-in pack's comes first."""
    device = _driver.device(gpu)
    *installed, built_in = packs_in_use()
    for pack in (built_in, *installed):
        for row in operators_for(pack, device):
            signature = row.signature
            if signature.kind == kind and signature.attribute_values() == attributes:
                return Kernels(row)
    raise UnsupportedError(
        f"no pack has these kernels for cuda:{gpu} ({device.name}, sm_{device.capability}): build "
        f"and install one from a catalog with the table {_table_text(kind, attributes)}"
    )


def _table_text(kind: str, attributes: Mapping[str, Any]) -> str:
    table: dict[str, Any] = {"kind": kind}
    if kind in ("attention", "rope"):  # The tables of other kinds need no more keys.
        table["dtypes"] = [attributes["dtype"]]
    if kind == "attention":
        is_same = attributes["cache"] == attributes["dtype"]
        table["head_sizes"] = [attributes["head_size"]]
        table["caches"] = ["same" if is_same else attributes["cache"]]
    return ", ".join(f"`{key} = {as_toml(value)}`" for key, value in table.items())


def title_of(signature: Signature) -> str:
    """Its kind, and its format if a catalog chooses one. The operators of a title share kernels."""
    attributes = signature.attribute_values()
    if signature.kind == "attention":
        cache = "" if attributes["cache"] == attributes["dtype"] else f"_{attributes['cache']}"
        return f"attention d{attributes['head_size']}_{attributes['dtype']}{cache}"
    return f"{signature.kind} {attributes.get('format', '')}".strip()


class Kernels:
    """One operator of a pack, which takes its operands and scalars by name."""

    def __init__(self, row: PackedOperator, sizes: Mapping[str, int] | None = None) -> None:
        """`sizes` are those that no operand's shape shows."""
        self.signature = signature = row.signature
        lifted = _LIFTED.get(signature.kind, ())
        self.operator = Operator(signature.name, row.pack.name, [row], dict(sizes or {}), lifted)
        parameters = self.operator._names
        self._places = {name: place for place, name in enumerate(parameters)}
        outputs = [item.name for item in signature.operands if item.role == OUTPUT]
        self._public_names: dict[str, str] = {}  # for messages
        if outputs and "out" not in self._places:
            self._places["out"] = self._places[outputs[0]]
            self._public_names[outputs[0]] = "out"
        self._other_places: dict[str, tuple[str, int]] = {}  # with the type that goes there
        for place, operand in enumerate(signature.operands):
            if operand.name.startswith(_PREFIXES):
                name = self._public_names[operand.name] = operand.name.partition("_")[2]
                self._other_places[name] = operand.dtype, place
        self._contiguous = {
            item.name for item in signature.operands if item.role == INPUT and not item.is_strided
        }

    def run(self, arrays: Mapping[str, Any], scalars: Mapping[str, Any]) -> Any:
        """It returns the output or a tuple of them, and allocates those that are not given.

        `out` stands for the first output. A scalar that is left out has its default.
        """
        values, places = self.operator._defaults.copy(), self._places
        for name, array in arrays.items():
            place = places[name]
            if (other := self._other_places.get(name)) and type_of(array) == other[0]:
                place = other[1]
            values[place] = contiguous(array) if name in self._contiguous else array
        for name, number in scalars.items():
            values[places[name]] = number
        try:
            return self.operator._call_with(values)
        except InputError as error:
            names = self._public_names
            message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))
            raise InputError(message) from None


def contiguous(array: Any) -> Any:
    library = library_of(array)
    if library == "cupy":
        return array if array.flags.c_contiguous else array.copy(order="C")
    return array.contiguous() if library == "torch" else array


def would_be_copied(array: Any) -> bool:
    """Whether `contiguous` gives another array."""
    library = library_of(array)
    if library == "cupy":
        return not array.flags.c_contiguous
    return library == "torch" and not array.is_contiguous()
