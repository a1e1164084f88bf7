"""Reads the launches of a user's CUDA file."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from precast_build.core.errors import BuildError
from precast_build.core.launch import Argument, Launch
from precast_build.core.toml_values import Vocabulary, read_identifier
from precast_build.operators.custom import expressions
from precast_build.operators.custom.declaration import Declaration, places_in, read_inner_table
from precast_build.operators.custom.expressions import Condition, Scope, at_most, filled, joined
from precast_build.spec.catalog_text import as_toml
from precast_build.spec.expression import readable
from precast_build.spec.signature import INPUT, Operand
from precast_build.targets.cuda.architectures import Architecture

MOST_LAUNCHES = 32
MOST_ARGUMENTS = 64
SCRATCH = "scratch"
_MOST_THREADS, _MOST_THREADS_IN_Z, _MOST_BLOCKS_IN_Y_OR_Z = 1024, 64, 65535
_AXES = 3

_REQUIRED = {
    "kernel": '`kernel = "NAME"`',
    "grid": '`grid = "rows"`',
    "block": "`block = 256`",
    "arguments": '`arguments = ["x", "y", "rows"]`',
}
_KEYS = Vocabulary("key", (*_REQUIRED, "shared_bytes"))


@dataclass(frozen=True)
class Passed:
    """One argument of a launch."""

    words: str  # as the catalog has it
    type: str  # as in `Argument`
    value: str  # postfix
    is_address: bool = False
    operand: Operand | None = None  # whose address it is


@dataclass(frozen=True)
class WrittenLaunch:
    kernel: str
    grid: tuple[str, ...]
    block: tuple[str, ...]
    shared_bytes: str
    arguments: tuple[Passed, ...]

    def with_values(self, values: Mapping[str, int], key: str) -> WrittenLaunch:
        """The launch with these values for its names. `key` is its place in the catalog."""
        arguments = (
            replace(item, value=filled(item.value, values, f"{key}.arguments[{index}]"))
            for index, item in enumerate(self.arguments)
        )
        return WrittenLaunch(
            kernel=self.kernel,
            grid=tuple(filled(axis, values, f"{key}.grid") for axis in self.grid),
            block=tuple(filled(axis, values, f"{key}.block") for axis in self.block),
            shared_bytes=filled(self.shared_bytes, values, f"{key}.shared_bytes"),
            arguments=tuple(arguments),
        )

    def limits(self, architecture: Architecture) -> list[Condition]:
        """What CUDA asks of a launch, so that a call beyond it takes another variant."""
        bounds = [
            (joined("*", (axis for axis in self.block if axis != "1"), empty="1"), _MOST_THREADS),
            (self.block[2], _MOST_THREADS_IN_Z),
            *((axis, _MOST_BLOCKS_IN_Y_OR_Z) for axis in self.grid[1:]),
            (self.shared_bytes, architecture.shared_memory),
        ]
        return [
            Condition(f"{readable(value)} <= {most}", filled(at_most(value, str(most)), {}, ""))
            for value, most in bounds
        ]

    def as_launch(self) -> Launch:
        return Launch(
            symbol=self.kernel,
            arguments=[
                Argument(f"argument{index}", item.type, item.value)
                for index, item in enumerate(self.arguments)
            ],
            grid=list(self.grid),
            cluster=["1"] * _AXES,
            threads=list(self.block),
            shared_bytes=self.shared_bytes,
        )


def read_launches(
    table: Mapping[str, object], declared: Declaration, knobs: Scope
) -> dict[str, WrittenLaunch]:
    """The launches in order, by their places in the catalog."""
    key = f"{declared.key}.launches"
    written = places_in(table.get("launches", []), key)
    if not written:
        raise BuildError(f"{key}: missing; add a table [[operator.launches]] for each kernel")
    if len(written) > MOST_LAUNCHES:
        raise BuildError(f"{key}: the limit is {MOST_LAUNCHES} launches; use fewer")
    scope = declared.call_scope() | {"processors": "processors", **knobs}
    launches = {place: _read_launch(item, place, declared, scope) for item, place in written}
    _check_addresses(list(launches.values()), declared, has_scratch=SCRATCH in table)
    return launches


def check_at_case(launch: WrittenLaunch, key: str, where: str) -> None:
    """The launch has a value for every name."""
    for word, axes in (("grid", launch.grid), ("block", launch.block)):
        if any(int(axis) < 1 for axis in axes):
            shown = ", ".join(axes)
            raise BuildError(f"{key}.{word}: it is [{shown}] at {where}; no axis may be under 1")
    if int(launch.shared_bytes) < 0:
        raise BuildError(f"{key}.shared_bytes: it is negative at {where}")
    for index, item in enumerate(launch.arguments):
        if item.type == "int32" and not -(2**31) <= int(item.value) < 2**31:
            raise BuildError(
                f"{key}.arguments[{index}]: it is {item.value} at {where}, which does not fit in "
                f'32 bits; write "int64({item.words})"'
            )


def _read_launch(written: object, key: str, declared: Declaration, scope: Scope) -> WrittenLaunch:
    table = read_inner_table(written, key, _KEYS, _REQUIRED)

    def axes(word: str) -> tuple[str, ...]:
        items = places_in(table[word], f"{key}.{word}")
        if not 1 <= len(items) <= _AXES:
            raise BuildError(f"{key}.{word}: expected 1 to 3 axes, not {as_toml(table[word])}")
        found = [expressions.read_number(item, place, scope) for item, place in items]
        return (*found, *["1"] * (_AXES - len(found)))

    arguments = places_in(table["arguments"], f"{key}.arguments")
    if len(arguments) > MOST_ARGUMENTS:
        raise BuildError(f"{key}.arguments: the limit is {MOST_ARGUMENTS}; pass fewer")
    shared_bytes = table.get("shared_bytes", 0)
    return WrittenLaunch(
        kernel=read_identifier(table["kernel"], f"{key}.kernel"),
        grid=axes("grid"),
        block=axes("block"),
        shared_bytes=expressions.read_number(shared_bytes, f"{key}.shared_bytes", scope),
        arguments=tuple(_read_argument(item, place, declared, scope) for item, place in arguments),
    )


def _read_argument(value: object, key: str, declared: Declaration, scope: Scope) -> Passed:
    node = expressions.parse(value, key)
    words = ast.unparse(node)
    for operand in declared.signature.operands:
        if words == operand.name:
            return Passed(words, "int64", words, is_address=True, operand=operand)
    for scalar in declared.signature.scalars:
        if words == scalar.name:
            return Passed(words, scalar.dtype, words)
    if (terms := _added_to_scratch(node)) is not None:
        offsets = [expressions.number_of(term, key, scope) for term in terms]
        address = f"{SCRATCH} {joined('+', offsets, empty='0')} +" if offsets else SCRATCH
        return Passed(words, "int64", address, is_address=True)
    match node:
        case ast.Call(ast.Name("int64"), [inner], []):
            return Passed(ast.unparse(inner), "int64", expressions.number_of(inner, key, scope))
        case ast.Name(name) if name not in scope:  # The message should offer these names too.
            others = [*declared.operand_tables, *declared.examples]
            scope = {**{item: item for item in others}, **scope}
    return Passed(words, "int32", expressions.number_of(node, key, scope))


def _added_to_scratch(node: ast.expr) -> list[ast.expr] | None:
    """The terms after `scratch` in a sum that starts with it, or None for any other expression."""
    match node:
        case ast.Name(name) if name == SCRATCH:
            return []
        case ast.BinOp(left, ast.Add(), right) if (terms := _added_to_scratch(left)) is not None:
            return [*terms, right]
    return None


def _check_addresses(
    launches: Sequence[WrittenLaunch], declared: Declaration, has_scratch: bool
) -> None:
    key, arguments = declared.key, [item for launch in launches for item in launch.arguments]
    addresses = {item.value.split()[0] for item in arguments if item.is_address}
    if SCRATCH in addresses and not has_scratch:
        raise BuildError(f"{key}.scratch: missing; a launch takes scratch, so give its bytes")
    words = {word for item in arguments for word in item.value.split()}
    for operand in declared.signature.operands:
        place = f"{key}.operands.{operand.name}"
        if operand.role != INPUT and operand.name not in addresses:
            raise BuildError(f"{place}: no launch could write it; add it to the `arguments` of one")
        strides = [f"{operand.name}.stride.{axis}" for axis in range(len(operand.shape))]
        if operand.is_strided and words.isdisjoint(strides):
            raise BuildError(
                f'{place}.strided: no launch takes its strides; pass "{operand.name}.stride(0)"'
            )
