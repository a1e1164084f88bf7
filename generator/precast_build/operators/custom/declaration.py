"""Reads how a user's operator is called: its operands, scalars and sizes, and its cases."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import Vocabulary, read_flag, read_list, read_size, read_table
from precast_build.operators.case import Case
from precast_build.operators.custom.expressions import Scope, filled, joined, read_number
from precast_build.operators.custom.names import (
    Names,
    Values,
    combinations,
    described,
    integers_of,
)
from precast_build.spec import signature as spec
from precast_build.spec.catalog_text import as_toml
from precast_build.spec.dtypes import OPERAND_BYTES
from precast_build.spec.signature import Attribute, Operand, Scalar, Signature, Size

KIND = "custom"
MOST_CASES = 10_000  # over a catalog's operators
_C_FLOATS = {"float": "float32", "double": "float64"}
DTYPES = Vocabulary(
    "dtype",
    OPERAND_BYTES,
    {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"} | _C_FLOATS,
)

_WIDEST_ALIGNMENT = 256  # of what CUDA allocates
_LARGEST_FLOAT32 = (2 - 2**-23) * 2**127
_ROLES = Vocabulary("role", (spec.INPUT, spec.UPDATED, spec.OUTPUT), {"inout": spec.UPDATED})
_SCALAR_TYPES = Vocabulary("dtype", spec.SCALAR_TYPES, _C_FLOATS)
_SCALAR_KEYS = Vocabulary("key", ("dtype", "default", "example"))
_OPERAND_KEYS = Vocabulary(
    "key",
    (
        *("shape", "dtype", "role", "optional", "strided", "alignment", "may_be", "most_elements"),
        *("range", "distinct", "tolerance", "absolute_tolerance"),  # which checks.py reads
    ),
)


@dataclass(frozen=True)
class Declaration:
    """One operator of a table: the table with one value for each attribute."""

    key: str  # the table's place in its catalog
    signature: Signature
    attributes: Values
    cases: Mapping[Case, str]  # each with its place
    examples: Mapping[str, int | float]  # the scalars' values in a check
    operand_tables: Mapping[str, Mapping[str, object]]

    def size_scope(self) -> dict[str, str]:
        """The sizes, the attributes and the bytes of each operand's elements."""
        scope = _size_scope([size.name for size in self.signature.sizes], self.attributes)
        for operand in self.signature.operands:
            scope[f"{operand.name}.itemsize"] = str(OPERAND_BYTES[operand.dtype])
        return scope

    def call_scope(self) -> dict[str, str]:
        """Also what only a call gives: the integer scalars and the strides."""
        scope = self.size_scope()
        scope |= {item.name: item.name for item in self.signature.scalars if is_integer(item.dtype)}
        for operand in self.signature.operands:
            for axis in range(len(operand.shape)):
                stride = f"{operand.name}.stride.{axis}"
                if not operand.is_strided:
                    stride = _contiguous_stride(operand, axis)
                scope[f"{operand.name}.stride({axis})"] = stride
        return scope

    def values_at(self, case: Case) -> dict[str, int]:
        """The names of a variant's expressions, in a call with aligned and contiguous arrays."""
        values = case.variables()
        values |= {name: value for name, value in self.examples.items() if isinstance(value, int)}
        for operand in self.signature.operands:
            values[operand.name] = _WIDEST_ALIGNMENT
            shape = operand.shape_at(values)
            for axis in range(len(shape)):
                values[f"{operand.name}.stride.{axis}"] = math.prod(shape[axis + 1 :])
        return values


def is_integer(dtype: str) -> bool:
    return "float" not in dtype


def read_cases(value: object, key: str, names: Names) -> tuple[list[str], dict[Case, str]]:
    """The sizes, which the first case declares, and each case with its place."""
    sizes: list[str] = []
    cases: dict[Case, str] = {}

    def read_case(written: object, place: str) -> None:
        if not isinstance(written, dict):
            raise BuildError(f"{place}: expected {{ SIZE = 4096, ... }}, not {as_toml(written)}")
        if not cases:
            sizes.extend(names.declare_all(written, place, "a size", spec.MOST_SIZES))
        if written.keys() != set(sizes):
            raise BuildError(f"{place}: give the sizes of the first case: {', '.join(sizes)}")
        choices = {name: read_list(written[name], f"{place}.{name}", read_size) for name in sizes}
        for values in combinations(choices, place, MOST_CASES):
            cases.setdefault(Case.of(dict(values)), place)
        check_case_count(len(cases), key)

    read_list(value, key, read_case)
    return sizes, cases


def check_case_count(count: int, key: str) -> None:
    if count > MOST_CASES:
        raise BuildError(
            f"{key}: with these the catalog has over {MOST_CASES:,} cases, which is the limit; "
            "split it into several catalogs, and make a pack of each"
        )


def declare(
    table: Mapping[str, Any],
    key: str,
    attributes: Values,
    sizes: Sequence[str],
    cases: Mapping[Case, str],
) -> Declaration:
    """`table` has its names checked already."""
    scope = _size_scope(sizes, attributes)
    operands, operand_tables = [], {}
    for name, written in table["operands"].items():
        place = f"{key}.operands.{name}"
        required = {"shape": '`shape = ["rows", "width"]`'}
        operand_tables[name] = read_inner_table(written, place, _OPERAND_KEYS, required)
        operands.append(_read_operand(name, operand_tables[name], place, attributes, scope))
    _check_together(operands, f"{key}.operands")
    for case in cases:
        _check_shapes(operands, case, f"{key}.operands")

    scalars, examples = [], {}
    for name, written in table["scalars"].items():
        scalar, examples[name] = _read_scalar(name, written, f"{key}.scalars.{name}")
        scalars.append(scalar)

    dynamic = _read_dynamic(table.get("dynamic", []), f"{key}.dynamic", sizes, operands)
    signature = Signature(
        name=table["name"],
        kind=KIND,
        attributes=tuple(Attribute(name, spec.attribute_text(v)) for name, v in attributes),
        sizes=tuple(Size(name, varies=name in dynamic) for name in sizes),
        scalars=tuple(scalars),
        operands=tuple(operands),
    )
    return Declaration(key, signature, attributes, cases, examples, operand_tables)


def read_inner_table(
    written: object, key: str, keys: Vocabulary, required: Mapping[str, str]
) -> dict[str, object]:
    if not isinstance(written, dict):
        example = ", ".join(text.strip("`") for text in required.values())
        raise BuildError(f"{key}: expected {{ {example} }}, not {as_toml(written)}")
    return read_table(written, f"{key}.", keys, required)


def places_in(value: object, key: str) -> list[tuple[object, str]]:
    """The items of a list in which order and repeats count. A lone value is a list of one."""
    if not isinstance(value, list):
        return [(value, key)]
    return [(item, f"{key}[{index}]") for index, item in enumerate(value)]


def _size_scope(sizes: Sequence[str], attributes: Values) -> dict[str, str]:
    constants = {name: str(value) for name, value in integers_of(attributes).items()}
    return {name: name for name in sizes} | constants


def _contiguous_stride(operand: Operand, axis: int) -> str:
    return joined("*", operand.shape[axis + 1 :], empty="1")


def _read_operand(
    name: str, table: Mapping[str, object], key: str, attributes: Values, scope: Scope
) -> Operand:
    axes = places_in(table["shape"], f"{key}.shape")
    if len(axes) > spec.MOST_AXES:
        raise BuildError(f"{key}.shape: an operand may have {spec.MOST_AXES} axes; join some")
    alignment = read_size(table.get("alignment", 1), f"{key}.alignment", most=_WIDEST_ALIGNMENT)
    if alignment.bit_count() != 1:
        raise BuildError(f"{key}.alignment: {alignment} is no power of two; write one such as 16")
    most_elements = table.get("most_elements", spec.LARGEST_INT32)
    operand = Operand(
        name=name,
        dtype=_read_dtype(table, key, attributes),
        shape=tuple(read_number(axis, place, scope) for axis, place in axes),
        role=_ROLES.read(table.get("role", spec.INPUT), f"{key}.role"),
        is_optional=read_flag(table.get("optional", False), f"{key}.optional"),
        is_strided=read_flag(table.get("strided", False), f"{key}.strided"),
        alignment=alignment,
        most_elements=read_size(most_elements, f"{key}.most_elements", most=2**56),
        may_be=str(table["may_be"]) if "may_be" in table else None,
    )
    if operand.is_optional and operand.role == spec.OUTPUT:
        raise BuildError(f'{key}.optional: every call has every output; use role = "updated"')
    return operand


def _read_dtype(table: Mapping[str, object], key: str, attributes: Values) -> str:
    """An operand may name an attribute in place of a type. Without either it takes `dtype`."""
    written, values = table.get("dtype", "dtype"), dict(attributes)
    if isinstance(written, str) and written in values:
        written = values[written]
    elif written == "dtype":
        raise BuildError(f'{key}.dtype: missing; add `dtype = "float16"` here or to the operator')
    return DTYPES.read(written, f"{key}.dtype")


def _check_together(operands: Sequence[Operand], key: str) -> None:
    if all(operand.role == spec.INPUT for operand in operands):
        raise BuildError(f'{key}: none is written; give one `role = "output"` or "updated"')
    outputs = {item.name: item for item in operands if item.role == spec.OUTPUT}
    for operand in operands:
        if operand.may_be is None:
            continue
        place, output = f"{key}.{operand.name}.may_be", outputs.get(operand.may_be)
        if operand.role != spec.INPUT:
            raise BuildError(f"{place}: only an input can share an output's array; remove it")
        if output is None or (output.dtype, output.shape) != (operand.dtype, operand.shape):
            raise BuildError(f"{place}: name an output with the dtype and shape of {operand.name}")


def _check_shapes(operands: Sequence[Operand], case: Case, key: str) -> None:
    for operand in operands:
        place = f"{key}.{operand.name}.shape"
        shape = [int(filled(axis, case.variables(), place)) for axis in operand.shape]
        fact = f"{place}: it is {shape} at {described(case.entries)}"
        if any(axis < 1 for axis in shape):
            raise BuildError(f"{fact}; every axis of a case must be 1 or more")
        if math.prod(shape) > operand.most_elements:
            limit = f"{operand.most_elements:,} elements"
            raise BuildError(f"{fact}, and the limit is {limit}; use a smaller case")


def _read_scalar(name: str, written: object, key: str) -> tuple[Scalar, int | float]:
    table = read_inner_table(written, key, _SCALAR_KEYS, {"dtype": '`dtype = "float32"`'})
    dtype = _SCALAR_TYPES.read(table["dtype"], f"{key}.dtype")
    values = {
        word: _read_scalar_value(table[word], f"{key}.{word}", dtype)
        for word in ("example", "default")
        if word in table
    }
    if not values:
        raise BuildError(f"{key}: add a `default`, or an `example` for the tuner to pass")
    default = json.dumps(values["default"]) if "default" in values else None
    return Scalar(name, dtype, default), next(iter(values.values()))


def _read_scalar_value(value: object, key: str, dtype: str) -> int | float:
    if is_integer(dtype):
        bound = 2 ** (8 * OPERAND_BYTES[dtype] - 1)
        return read_size(value, key, least=-bound, most=bound - 1)
    number = read_float(value, key)
    if dtype == "float32" and abs(number) > _LARGEST_FLOAT32:
        raise BuildError(f'{key}: {number} is too large for a float32; write dtype = "float64"')
    return number


def read_float(value: object, key: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e308:
        raise BuildError(f"{key}: expected a finite number, not {as_toml(value)}")
    return float(value)


def _read_dynamic(
    value: object, key: str, sizes: Sequence[str], operands: Sequence[Operand]
) -> list[str]:
    passed = [item for item in operands if item.role != spec.OUTPUT and not item.is_optional]
    dynamic = []
    for name, place in places_in(value, key):
        if name not in sizes:
            raise BuildError(f"{place}: {as_toml(name)} is not a size. Valid: {', '.join(sizes)}")
        if not any(name in operand.shape for operand in passed):
            raise BuildError(
                f"{place}: a call could not tell `{name}`, since it is not an axis of an operand "
                "that every call passes; make it one, or take it out of `dynamic`"
            )
        dynamic.append(str(name))
    return dynamic
