"""Makes one module of an unscheduled function's nests of loops, with a launch for each nest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from precast_build.core.errors import BuildError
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
    widening = [tirx.transform.BF16ComputeLegalize(), tirx.transform.StmtSimplify()]
    function = _after(widening, _with_bindings_stored(function), target)
    _require_no_bfloat16_arithmetic(function)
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
    ]


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value.ty, tvm.ir.PrimType) and ir.type_of(value) == "bfloat16"


def _expressions(tree: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(tree, [(tvm.ir.Expr, found.append)])
    return found


def _with_bindings_stored(function: Any) -> Any:
    """TVM does not widen the bfloat16 in a bound value, and would compute on its bits."""
    cells = {}

    def note(binding: Any) -> None:
        if any(map(_is_bfloat16, _expressions(binding.value))):
            cells[binding.var] = tirx.decl_buffer((1,), ir.type_of(binding.var), scope="local")

    def stored(binding: Any) -> Any:
        if binding.var not in cells:
            return binding
        return tirx.BufferStore(cells[binding.var], binding.value, [0])

    tvm_ffi.structural_walk(function.body, [(tirx.Bind, note)])
    body = tvm_ffi.structural_map(function.body, [(tirx.Bind, stored)])
    body = tvm_ffi.structural_map(body, [(tirx.Var, lambda v: cells[v][0] if v in cells else v)])
    return function.with_body(tirx.stmt_seq(*map(tirx.AllocBuffer, cells.values()), body))


def _require_no_bfloat16_arithmetic(function: Any) -> None:
    for item in _expressions(function.body):
        operand = item.value if isinstance(item, tirx.Cast) else getattr(item, "a", None)
        if operand is not None and _is_bfloat16(operand):
            raise BuildError(
                "TVM cannot widen its bfloat16 for the CPU: convert it to float32 first"
            )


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
