"""Makes one module of an unscheduled function's nests of loops, with a launch for each nest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, tirx

from precast_build.core.program import Module
from precast_build.targets.cpu import ir, lowering
from precast_build.targets.cpu.architectures import InstructionSet
from precast_build.targets.cpu.linker import ENTRY


class Nest(NamedTuple):
    """A statement that does the work of one task."""

    body: Any
    tasks: str  # postfix
    values: Mapping[Any, str]  # postfix for the variables that only it uses


def lower(
    name: str,
    instructions: InstructionSet,
    nests: Sequence[Nest],
    task: Any,
    values: Mapping[Any, str],
    scratch: str,
) -> Module:
    """`task` is the int64 variable of a task's number. `values` has all buffers and numbers."""
    number = tirx.Var("nest", "int64")
    own = dict.fromkeys(variable for nest in nests for variable in nest.values)
    cases = (tirx.IfThenElse(number == at, nest.body, None) for at, nest in enumerate(nests))
    block = s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*cases))
    parameters = [number, *values, *own]
    function = tirx.PrimFunc([*parameters, task], s_tir.SBlockRealize([], True, block))
    target = lowering.target_of(instructions, is_as_written=False)
    function = _after(_without_blocks(), function.with_attr("s_tir", True), target)
    function = _after([tirx.transform.BF16StorageLegalize()], _as_kernel(function), target)

    launches = []
    for at, nest in enumerate(nests):
        given = {number: str(at), **values, **nest.values}
        expressions = [given.get(parameter, "0") for parameter in parameters]
        launches.append(ir.launch_of(f"{name}_{at}", expressions, [nest.tasks]))
    return Module(lowering.llvm_text(function, target), launches, scratch)


def _without_blocks() -> list[Any]:
    return [
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
        tirx.transform.BF16ComputeLegalize(),
        tirx.transform.StmtSimplify(),
    ]


def _after(passes: Sequence[Any], function: Any, target: Any) -> Any:
    function = function.with_attr({"global_symbol": ENTRY, "target": target})
    return tvm.ir.transform.Sequential(list(passes))(tvm.IRModule({ENTRY: function}))[ENTRY]


def _as_kernel(function: Any) -> Any:
    """Takes all parameters but the last, which is the task, from a kernel's array of arguments."""
    *parameters, task = function.params
    address = tirx.Var("arguments", _pointer_type("int64"))
    slots = tirx.decl_buffer((len(parameters),), "int64", "slots")
    statements = [tirx.DeclBuffer(slots, data=address)]
    for place, parameter in enumerate(parameters):
        slot = slots[place]
        if tirx.is_buffer_var(parameter):
            dtype = _pointer_type(str(parameter.dtype))
            pointer = tirx.Var(f"{parameter.name}_address", dtype)
            statements.append(tirx.Bind(pointer, tirx.reinterpret(dtype, ir.view("uint64", slot))))
            statements.append(tirx.DeclBuffer(parameter, data=pointer))
        else:
            dtype = ir.type_of(parameter)
            value = ir.view("float64", slot) if dtype.startswith("float") else slot
            statements.insert(1, tirx.Bind(parameter, ir.cast(dtype, value)))
    unused = tirx.Var("shared", _pointer_type("uint8")), tirx.Var("y", "int64")
    body = tirx.stmt_seq(*statements, function.body)
    return tirx.PrimFunc([address, unused[0], task, unused[1]], body)


def _pointer_type(element: str) -> Any:
    return tvm.ir.PointerType(tvm.ir.PrimType(element), "global")
