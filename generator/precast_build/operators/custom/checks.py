"""Reads how a user's operator is checked: its reference, its inputs and its tolerances."""

from __future__ import annotations

import ast
import math
import sys
from collections.abc import Mapping, Sequence

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import read_flag
from precast_build.operators.custom import files
from precast_build.operators.custom.declaration import (
    Declaration,
    is_integer,
    places_in,
    read_float,
)
from precast_build.operators.custom.expressions import filled, read_number
from precast_build.operators.custom.names import described
from precast_build.operators.custom.tvm import DefinitionError
from precast_build.spec.catalog_text import as_toml
from precast_build.spec.checks import (
    RANDOM_NAME,
    USUAL_TOLERANCES,
    Checks,
    Draw,
    Function,
    Tolerance,
)
from precast_build.spec.dtypes import OPERAND_BYTES
from precast_build.spec.signature import INPUT, OUTPUT, Operand

_PACKAGES = ("numpy", "ml_dtypes")  # which the runtime depends on


def read_checks(
    table: Mapping[str, object], declared: Declaration, folder: files.Folder, plain: str | None
) -> Checks:
    """`plain` is the variant that can stand in for a reference, if the kernel has one."""
    signature, key = declared.signature, declared.key
    known = [item.name for item in signature.sizes]
    known += [item.name for item in signature.scalars]
    known += [item.name for item in signature.attributes]
    passed = [item.name for item in signature.operands if item.role != OUTPUT]

    def function(word: str, names: Sequence[str]) -> Function | None:
        if word not in table:
            return None
        return _carried(folder.function(table[word], f"{key}.{word}"), f"{key}.{word}", names)

    reference = function("reference", [*passed, *known])
    if reference is None and plain is None:
        raise BuildError(
            f'{key}.reference: missing; add `reference = "reference.py:{signature.name}"`, '
            "a NumPy function with which the tuner checks the kernel"
        )
    make_inputs = function("make_inputs", [RANDOM_NAME, *known])
    draws = (_read_draw(item, declared, make_inputs is not None) for item in signature.operands)
    tolerances = (_read_tolerance(item, declared) for item in signature.operands)
    return Checks(
        reference=reference,
        plain=None if reference else plain,
        make_inputs=make_inputs,
        draws=tuple(filter(None, draws)),
        scalars=dict(declared.examples),
        tolerances=tuple(filter(None, tolerances)),
        is_repeatable=read_flag(table.get("repeatable", True), f"{key}.repeatable"),
    )


def _carried(function: files.Function, key: str, names: Sequence[str]) -> Function:
    """The function as a pack carries it, to a machine that has only the runtime."""
    path = function.file.path
    _check_imports(function)
    defined = {item.name: item for item in function.module.body if type(item) is ast.FunctionDef}
    if function.name not in defined:
        others = ", ".join(defined) or "none"
        raise BuildError(f"{key}: {path} has no `def {function.name}`. Its functions: {others}")
    taken = defined[function.name].args
    with_defaults = taken.args[len(taken.args) - len(taken.defaults) :] if taken.defaults else []
    with_defaults += [a for a, v in zip(taken.kwonlyargs, taken.kw_defaults, strict=True) if v]
    if taken.posonlyargs:
        raise DefinitionError(
            f"{path}:{taken.posonlyargs[0].lineno}: {function.name} is called with "
            "keywords; remove the `/` from its parameters"
        )
    parameters = [*taken.args, *taken.kwonlyargs]
    for parameter in parameters:
        if parameter.arg not in names and parameter not in with_defaults:
            raise DefinitionError(
                f"{path}:{parameter.lineno}: {function.name} takes `{parameter.arg}`, which "
                f"the catalog does not give it. Valid: {', '.join(names)}"
            )
    wanted = names if taken.kwarg else [item.arg for item in parameters if item.arg in names]
    return Function(function.written_path, function.file.text, function.name, tuple(wanted))


def _check_imports(function: files.Function) -> None:
    for node in ast.walk(function.module):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = ["." * node.level + (node.module or "")]
        else:
            continue
        for module in modules:
            package = module.partition(".")[0]
            if package not in _PACKAGES and package not in sys.stdlib_module_names:
                raise DefinitionError(
                    f"{function.file.path}:{node.lineno}: it imports {module}, but "
                    f"{function.name} travels in the pack and runs where only NumPy, ml_dtypes and "
                    "the standard library are sure to be; put it in a file that needs no others"
                )


def _read_draw(operand: Operand, declared: Declaration, may_be_made: bool) -> Draw | None:
    table, key = declared.operand_tables[operand.name], f"{declared.key}.operands.{operand.name}"
    if operand.role == OUTPUT:
        _refuse(table, key, ("range", "distinct"), "an output is not drawn")
        return None
    if not is_integer(operand.dtype):
        _refuse(table, key, ("distinct",), "it is for integers")
        if "range" not in table:
            return None
        low, high = (read_float(*item) for item in _ends(table["range"], f"{key}.range"))
        if low >= high:
            raise BuildError(f"{key}.range: it is empty; write the lower end first")
        return Draw(operand.name, low, high)
    if "range" not in table and operand.dtype != "bool" and not may_be_made:
        raise BuildError(
            f"{key}.range: missing; the tuner must know which integers are valid, so add one "
            'such as `range = [0, "rows"]`, or give the operator `make_inputs`'
        )
    ends = _ends(table.get("range", [0, 2 if operand.dtype == "bool" else 1]), f"{key}.range")
    first, end = (read_number(item, place, declared.size_scope()) for item, place in ends)
    is_distinct = read_flag(table.get("distinct", False), f"{key}.distinct")
    _check_integers(operand, declared, (first, end), is_distinct, f"{key}.range")
    return Draw(operand.name, first, end, is_distinct)


def _ends(value: object, key: str) -> list[tuple[object, str]]:
    if not isinstance(value, list) or len(value) != 2:
        raise BuildError(f"{key}: expected [LOW, HIGH], not {as_toml(value)}")
    return places_in(value, key)


def _check_integers(
    operand: Operand, declared: Declaration, ends: tuple[str, str], is_distinct: bool, key: str
) -> None:
    count = 2 if operand.dtype == "bool" else 256 ** OPERAND_BYTES[operand.dtype]
    least = -count // 2 if operand.dtype.startswith("int") else 0
    for case in declared.cases:
        low, high = (int(filled(end, case.variables(), key)) for end in ends)
        fact = f"{key}: it is [{low}, {high}] at {described(case.entries)}"
        if not least <= low < high <= least + count:
            raise BuildError(
                f"{fact}; it must be within [{least}, {least + count}] for {operand.dtype}, and "
                "not be empty. The upper end is left out"
            )
        elements = math.prod(operand.shape_at(case.variables()))
        if is_distinct and high - low < elements:
            raise BuildError(f"{fact}, which is too few for {elements} distinct values; widen it")


def _read_tolerance(operand: Operand, declared: Declaration) -> Tolerance | None:
    table, key = declared.operand_tables[operand.name], f"{declared.key}.operands.{operand.name}"
    usual = {"tolerance": USUAL_TOLERANCES.get(operand.dtype, 0.0), "absolute_tolerance": 0.0}
    if operand.role == INPUT:
        _refuse(table, key, list(usual), "an input is not compared")
        return None
    bounds = []
    for word, default in usual.items():
        bounds.append(read_float(table.get(word, default), f"{key}.{word}"))
        if bounds[-1] < 0:
            raise BuildError(f"{key}.{word}: it is negative; write 0 or more")
    return Tolerance(operand.name, *bounds)


def _refuse(table: Mapping[str, object], key: str, words: Sequence[str], reason: str) -> None:
    for word in words:
        if word in table:
            raise BuildError(f"{key}.{word}: {reason}; remove it")
