"""Turns one stage's work on one target into the rows of a model file."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping

from precast_build.commands.compiling.arena import Lifetime, plan_arena
from precast_build.commands.compiling.calls import TargetCall
from precast_build.commands.compiling.constants import Constants
from precast_build.commands.compiling.stages import Work
from precast_build.spec import model_file as rows
from precast_build.spec.dtypes import HALF_TYPES, OPERAND_BYTES
from precast_build.spec.expression import evaluate, names_in
from precast_build.spec.model_graph import Graph, View
from precast_build.spec.signature import Operand, Scalar


class ProgramWriter:
    """`ports` has the row of each buffer that the caller holds."""

    def __init__(
        self, work: Work, graph: Graph, ports: Mapping[str, int], constants: Constants
    ) -> None:
        self._work, self._graph, self._ports, self._constants = work, graph, ports, constants
        self._derived = {buffer for call in work.setup for buffer in call.writes}
        self._buffers: list[rows.Buffer] = []
        self._rows: dict[str | tuple[int, str], int] = {}  # by name, or by constant and type

    def program(self) -> rows.Program:
        for name, below in plan_arena(self._lifetimes()).items():
            buffer, above = self._graph.buffers[name], tuple(self._rows[item] for item in below)
            self._row(name, rows.Buffer(name, buffer.dtype, buffer.count, rows.ARENA, above=above))
        setup = tuple(self._call(item) for item in self._work.setup)
        calls = tuple(
            self._call(item)._replace(prepared=self._prepared(item)) for item in self._work.calls
        )
        return rows.Program(self._work.target, tuple(self._buffers), setup, calls)

    def _lifetimes(self) -> dict[str, Lifetime]:
        usual = {dimension.name: dimension.usual for dimension in self._graph.dimensions}
        found: dict[str, Lifetime] = {}
        for moment, call in enumerate(self._work.calls):
            for name in call.writes:
                if name not in found and name not in self._ports:
                    buffer = self._graph.buffers[name]
                    size = evaluate(buffer.count, usual) * OPERAND_BYTES[buffer.dtype]
                    found[name] = Lifetime(moment, moment, size)
            for name in found.keys() & {*call.reads, *call.writes}:
                found[name] = found[name]._replace(last=moment)
        return found

    def _row(self, key: str | tuple[int, str], buffer: rows.Buffer) -> int:
        if key not in self._rows:
            self._rows[key] = len(self._buffers)
            self._buffers.append(buffer)
        return self._rows[key]

    def _constant_row(self, name: str, dtype: str, constant: int) -> int:
        count = self._graph.buffers[name].count
        return self._row(
            (constant, dtype), rows.Buffer(name, dtype, count, rows.CONSTANT, constant)
        )

    def _argument(self, operand: str, view: View) -> rows.Argument:
        name, buffer = view.buffer, self._graph.buffers[view.buffer]
        if buffer.start is not None:
            row = self._constant_row(name, buffer.dtype, self._constants.row_of(buffer))
        elif name in self._derived:
            row = self._row(name, rows.Buffer(name, buffer.dtype, buffer.count, rows.DERIVED))
        elif name in self._ports:
            port = self._ports[name]
            row = self._row(name, rows.Buffer(name, buffer.dtype, buffer.count, rows.PORT, port))
        else:
            row = self._rows[name]
        return rows.Argument(operand, row, view.offset, view.strides)

    def _call(self, item: TargetCall) -> rows.Call:
        call, signature = item.call, item.signature
        sizes = [(s.name, call.sizes.get(s.name, str(s.default))) for s in signature.sizes]
        scalars = [(s.name, _scalar_text(s, call.scalars.get(s.name))) for s in signature.scalars]
        return rows.Call(
            node=item.node,
            operator=call.operator,
            attributes=tuple(map(rows.Setting._make, sorted(call.attributes.items()))),
            sizes=tuple(map(rows.Setting._make, sizes)),
            scalars=tuple(map(rows.Setting._make, scalars)),
            arguments=tuple(self._argument(name, view) for name, view in call.operands.items()),
            failure=call.failure,
        )

    def _prepared(self, item: TargetCall) -> tuple[rows.Argument, ...]:
        """The arguments for a variant that takes a prepared weight, if the call can offer one."""
        wanted = next((v.prepared for row in item.rows for v in row.variants if v.prepared), ())
        if not wanted:
            return ()
        weight, *others = wanted
        views = item.call.operands
        if not self._is_fixed(item, weight.name):
            return ()
        arguments = [self._argument(weight.name, views[weight.name])]
        for operand in (other for other in others if other.name in views):
            narrowed = self._is_fixed(item, operand.name) and self._narrowed(operand, views)
            if not narrowed:
                return ()
            arguments.append(narrowed)
        return tuple(arguments)

    def _is_fixed(self, item: TargetCall, operand: str) -> bool:
        """Whether the operand is the same array in every call."""
        view = item.call.operands[operand]
        (shape,) = (own.shape for own in item.signature.operands if own.name == operand)
        sizes = [item.call.sizes.get(name, "") for axis in shape for name in names_in(axis)]
        is_weight = (
            self._graph.buffers[view.buffer].start is not None or view.buffer in self._derived
        )
        return is_weight and not view.strides and not any(map(names_in, [view.offset, *sizes]))

    def _narrowed(self, operand: Operand, views: Mapping[str, View]) -> rows.Argument | None:
        view = views[operand.name]
        buffer = self._graph.buffers[view.buffer]
        if buffer.start is None or buffer.dtype != "float32" or operand.dtype not in HALF_TYPES:
            return None
        if evaluate(view.offset, {}) * OPERAND_BYTES[operand.dtype] % operand.alignment:
            return None
        if (constant := self._constants.row_of_narrowed(buffer, operand.dtype)) is None:
            return None
        row = self._constant_row(view.buffer, operand.dtype, constant)
        return rows.Argument(operand.name, row, view.offset, ())


def _scalar_text(scalar: Scalar, given: str | float | None) -> str:
    value = json.loads(scalar.default or "0") if given is None else given
    if scalar.dtype.startswith("int"):
        return value if isinstance(value, str) else str(int(value))
    return str(struct.unpack("<q", struct.pack("<d", float(value)))[0])
