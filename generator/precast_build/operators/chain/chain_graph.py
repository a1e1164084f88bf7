"""A chain as a Relax function, which Relax's passes divide into primitive functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx

from precast_build.operators.chain.chain import Chain, Step, Value
from precast_build.operators.routines import stages
from precast_build.spec.chains import REDUCTIONS
from precast_build.spec.expression import Expression
from precast_build.targets.cuda.kernels import Call

_SCRATCH_ALIGNMENT = 256


def graph_calls(chain: Chain, fuse: bool) -> tuple[list[Call], str]:
    """The calls in order, and the bytes of scratch that hold what passes between them."""
    module = _build(chain)
    if fuse:
        module = relax.transform.AnnotateTIROpPattern()(module)
        module = relax.transform.FuseTIR()(relax.transform.FuseOps()(module))
    module = tirx.transform.ForceNarrowIndexToInt32()(module)
    main = module["main"]
    *intermediates, result = bindings = [b for block in main.body.blocks for b in block.bindings]
    addresses = dict(zip([*main.params, result.var], chain.operands, strict=True))
    scratch: Any = 0
    for binding in intermediates:
        addresses[binding.var] = f"scratch {scratch} +" if scratch else "scratch"
        size = Expression("4")  # float32
        for axis in binding.var.ty.shape:
            size *= _postfix(axis)
        scratch += (size + (_SCRATCH_ALIGNMENT - 1)) // _SCRATCH_ALIGNMENT * _SCRATCH_ALIGNMENT
    return [_call(module, binding, addresses) for binding in bindings], str(scratch)


def _call(module: Any, binding: Any, addresses: dict[Any, str]) -> Call:
    """Sizes are matched by position, since TVM may give two of them one name."""
    callee, arguments = binding.value.args
    function, values = module[callee], {}
    for parameter, argument in zip(function.params, [*arguments, binding.var], strict=True):
        if argument not in addresses:
            values[parameter] = _postfix(argument)
            continue
        values[parameter] = addresses[argument]
        for size, axis in zip(parameter.shape, argument.ty.shape, strict=True):
            if isinstance(size, tirx.Var):
                values[size] = _postfix(axis)
    return Call(function, values)


def _postfix(size: Any) -> str:
    return str(size.value if isinstance(size, tirx.IntImm) else size.name)


def _build(chain: Chain) -> Any:
    sizes: dict[Any, Any] = {symbol: tirx.Var(symbol, "int64") for symbol in chain.symbols}
    inputs = [
        relax.Var(name, relax.TensorType([sizes.get(axis, axis) for axis in shape], dtype))
        for name, shape, dtype in zip(
            chain.operands, chain.shapes, chain.input_dtypes, strict=False
        )
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        with builder.dataflow():
            values = list(inputs)
            for step in chain.steps:
                values.append(_emit(builder, step, values))
            result = builder.emit_output(builder.call_te(stages.cast, values[-1], chain.dtype))
        builder.emit_func_output(result)
    return builder.get()


def _emit(builder: Any, step: Step, values: Sequence[Any]) -> Any:
    arguments = [values[a.number] if isinstance(a, Value) else a for a in step.arguments]
    if step.operation in ("slice", "cat"):
        return builder.emit_te(_slice if step.operation == "slice" else _cat, *arguments)
    define = stages.reduce if step.operation in REDUCTIONS else stages.elementwise
    result = builder.emit_te(define, step.operation, *arguments)
    if step.operation == "mean":
        return builder.emit_te(stages.divide, result, values[step.values[0]].ty.shape[-1])
    return result


def _slice(x: Any, start: int, stop: int) -> Any:
    return te.compute(
        [*x.shape[:-1], stop - start],
        lambda *index: stages.read(x, (*index[:-1], index[-1] + start)),
        name="slice",
    )


def _cat(left: Any, right: Any) -> Any:
    seam = left.shape[-1]
    return te.compute(
        [*stages.joint_shape([left, right])[:-1], seam + right.shape[-1]],
        lambda *index: tirx.if_then_else(
            index[-1] < seam,
            stages.read(left, index),
            stages.read(right, (*index[:-1], index[-1] - seam)),
        ),
        name="cat",
    )
