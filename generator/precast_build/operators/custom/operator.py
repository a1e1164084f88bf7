"""The entry of users' operators in the table of operators, and their keys in a catalog."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from precast_build.core.errors import BuildError
from precast_build.core.record import Record
from precast_build.core.toml_values import (
    Vocabulary,
    read_flag,
    read_identifier,
    read_list,
    read_table,
)
from precast_build.operators.custom import declaration
from precast_build.operators.custom.checks import read_checks
from precast_build.operators.custom.cuda.kernel import read_cuda_kernel
from precast_build.operators.custom.declaration import KIND, Declaration
from precast_build.operators.custom.files import Folder
from precast_build.operators.custom.kernel import Kernel, read_settings
from precast_build.operators.custom.names import Names, Values, combinations, read_choices
from precast_build.operators.custom.request import MOST_SETTINGS, CustomRequest, CustomTable
from precast_build.operators.custom.tvm_kernels import (
    ScheduledKernel,
    UnscheduledKernel,
    check_unscheduled,
    read_definition,
)
from precast_build.operators.interface import Caption, Operator, Request
from precast_build.spec.signature import MOST_OPERANDS, MOST_SCALARS, Signature
from precast_build.targets.cuda.architectures import Architecture

MOST_COMBINATIONS = 64  # of one table's attributes
MOST_CANDIDATES = 100_000  # over a catalog's operators
_MOST_NAMES = 16  # of attributes, and of knobs

# The key that names each kind of kernel, with the keys that only some kinds take.
_KERNEL_KEYS = {
    "function": (),
    "template": ("knobs", "scratch"),
    "cuda": ("knobs", "scratch", "launches", "allow_spills"),
}
_REQUIRED = {
    "name": '`name = "my_operator"`',
    "operands": "a table [operator.operands] with a line for each array",
    "cases": "`cases = [{ ... }]` with the sizes to tune for",
}
_KEYS = Vocabulary(
    "key",
    (
        *("kind", *_REQUIRED, "dtype", "attributes", "scalars", "dynamic"),
        *(*_KERNEL_KEYS, *_KERNEL_KEYS["cuda"], "requires", "fast_math"),
        *("reference", "make_inputs", "repeatable"),
    ),
)


class CustomOperator(Operator):
    name = KIND
    group = "custom"
    is_defined_by_catalogs = True

    def __init__(self, folder: Path = Path()) -> None:
        self._folder = Folder(folder)
        self._case_count = self._candidate_count = 0

    def for_catalog_in(self, folder: Path) -> CustomOperator:
        return CustomOperator(folder)

    def read_table(self, written: dict[str, object], key: str) -> CustomTable:
        table: dict[str, Any] = read_table(written, f"{key}.", _KEYS, _REQUIRED)
        read_identifier(table["name"], f"{key}.name")
        word, names = _kind_of_kernel(table, key), Names()

        def declared(word: str, noun: str, most: int) -> dict[str, object]:
            return names.declare_all(table.get(word, {}), f"{key}.{word}", noun, most)

        operands = declared("operands", "an operand", MOST_OPERANDS)
        scalars = declared("scalars", "a scalar", MOST_SCALARS)
        sizes, cases = declaration.read_cases(table["cases"], f"{key}.cases", names)
        choices = read_choices(
            declared("attributes", "an attribute", _MOST_NAMES), f"{key}.attributes"
        )
        if "dtype" in table:
            dtypes = read_list(table["dtype"], f"{key}.dtype", declaration.DTYPES.read)
            choices = {"dtype": dtypes, **choices}
        attributes = combinations(choices, f"{key}.attributes", MOST_COMBINATIONS)
        choices = read_choices(declared("knobs", "a knob", _MOST_NAMES), f"{key}.knobs")
        knobs = combinations(choices, f"{key}.knobs", MOST_SETTINGS)
        self._count(len(cases) * len(attributes), len(knobs), key)

        whole = table | {"operands": operands, "scalars": scalars}
        requests = [
            self._request(table, word, declaration.declare(whole, key, row, sizes, cases), knobs)
            for row in attributes
        ]
        return CustomTable(json.dumps(table), tuple(requests), self._folder.paths)

    def check_tables(
        self, tables: Sequence[CustomTable], architectures: Sequence[Architecture]
    ) -> None:
        """Tables may share a name, for other attributes, if one call suits them all."""
        first_of: dict[str, Declaration] = {}
        for table in tables:
            declared = table.requests()[0].declared
            first = first_of.setdefault(table.called, declared)
            if _outline(first.signature) != _outline(declared.signature):
                raise BuildError(
                    f"{declared.key}.name: {first.key} is also called {table.called}, and has "
                    "other operands, scalars, sizes or attributes; give it another name"
                )

    def request_for(self, record: Record) -> Request:
        raise BuildError("only its catalog defines a user's operator")

    def caption(self, record: Record) -> Caption:
        """Adds the start of the definition's hash, which tells the versions of one name apart."""
        attributes, caption = json.loads(record.attributes), Caption.of(record)
        values = attributes.get("values")
        named = [f"{k}={v}" for k, v in values.items()] if isinstance(values, dict) else []
        title = [attributes.get("name", KIND), attributes.get("dtype"), *named]
        version = f"definition {str(attributes.get('definition'))[:8]}"
        return caption._replace(
            operator=" ".join(str(part) for part in title if part),
            case=f"{caption.case} ({version})",
        )

    def _count(self, cases: int, settings: int, key: str) -> None:
        self._case_count += cases
        declaration.check_case_count(self._case_count, f"{key}.cases")
        self._candidate_count += cases * settings
        if self._candidate_count > MOST_CANDIDATES:
            raise BuildError(
                f"{key}.knobs: with these the catalog has over {MOST_CANDIDATES:,} pairs of a case "
                "and a combination of knobs, which is the limit; list fewer"
            )

    def _request(
        self, table: Mapping[str, object], word: str, declared: Declaration, knobs: list[Values]
    ) -> CustomRequest:
        key, settings = declared.key, tuple(read_settings(table, declared, knobs))
        fast_math = read_flag(table.get("fast_math", False), f"{key}.fast_math")
        kernel: Kernel
        if word == "cuda":
            kernel = read_cuda_kernel(table, declared, settings, self._folder, fast_math)
        else:
            place = f"{key}.{word}"
            definition = read_definition(table[word], place, declared, self._folder, fast_math)
            if word == "function":
                check_unscheduled(declared)
            kind = UnscheduledKernel if word == "function" else ScheduledKernel
            kernel = kind(definition, settings)
        plain = kernel.plain()
        checks = read_checks(table, declared, self._folder, plain.name if plain else None)
        return CustomRequest(declared, kernel, fast_math, checks)


def _kind_of_kernel(table: Mapping[str, object], key: str) -> str:
    words = [word for word in table if word in _KERNEL_KEYS]
    if not words:
        raise BuildError(
            f'{key}: it names no kernel; add `function = "FILE.py:NAME"` for an unscheduled TVM '
            'function, `template = "FILE.py:NAME"` for a scheduled one, or `cuda = "FILE.cu"`'
        )
    word, *others = words
    if others:
        raise BuildError(f"{key}.{others[0]}: `{word}` already names its kernel; keep one")
    for name in table:
        takers = [f"`{other}`" for other, names in _KERNEL_KEYS.items() if name in names]
        if takers and name not in _KERNEL_KEYS[word]:
            raise BuildError(
                f"{key}.{name}: it goes with {' or '.join(takers)}, and not with `{word}`; "
                "remove it, or change the kind of kernel"
            )
    return word


def _outline(signature: Signature) -> tuple[object, ...]:
    return (
        [(item.name, item.role, item.is_optional) for item in signature.operands],
        signature.scalars,
        {item.name for item in signature.sizes},
        {item.name for item in signature.attributes},
    )


OPERATORS = (CustomOperator(),)
