"""Calls a user's function, and checks what it returns against the catalog's signature."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import s_tir, sym, te, tirx

from precast_build.core.errors import UnsuitedError
from precast_build.operators.custom.tvm import trees, user_code
from precast_build.operators.custom.tvm.definition import Definition, DefinitionError
from precast_build.spec.expression import OPERATORS, fold
from precast_build.spec.signature import INPUT, LARGEST_INT32, OUTPUT, Operand
from precast_build.targets.cuda.kernels import Call

_SCRATCH, _PROCESSORS = "scratch", "processors"
_NEEDS_A_NUMBER = re.compile(r"TypeError: .*\bVar\b|operator to Expr")
_OPERATORS = OPERATORS | {"min": tirx.min, "max": tirx.max}


def define(definition: Definition, fixed: Mapping[str, int], knobs: Mapping[str, Any]) -> Call:
    """The primitive function, whose parameters are operands, scalars and sizes not in `fixed`."""
    return _Caller(definition, fixed).call(knobs)


class _Caller:
    def __init__(self, definition: Definition, fixed: Mapping[str, int]) -> None:
        self._definition, self._name = definition, definition.function
        signature = definition.signature
        self._operands = {operand.name: operand for operand in signature.operands}
        self._variables = {
            size.name: tirx.Var(size.name, "int32")
            for size in signature.sizes
            if size.name not in fixed
        }
        self._sizes: dict[str, Any] = {**fixed, **self._variables}
        self._scalars = {item.name: tirx.Var(item.name, item.dtype) for item in signature.scalars}
        self._tensors = {
            operand.name: te.placeholder(self._shape(operand), operand.dtype, operand.name)
            for operand in signature.operands
            if operand.role != OUTPUT
        }
        self._analyzer = sym.Analyzer()

    def call(self, knobs: Mapping[str, Any]) -> Call:
        with user_code.running(self._definition) as named:
            result = named if isinstance(named, tirx.PrimFunc) else self._run(named, knobs)
        if result is None and knobs:
            raise UnsuitedError("the function returned None for these knobs")
        with user_code.reporting_mistakes(self._definition):
            return self._checked(self._primitive_function(result))

    def _mistake(self, cause: str, at: Any = None) -> DefinitionError:
        return user_code.mistake(self._definition, cause, getattr(at, "span", None))

    def _value(self, postfix: str) -> Any:
        names = self._sizes | self._scalars | {_PROCESSORS: tirx.Var(_PROCESSORS, "int32")}
        return fold(
            postfix,
            lambda word: names[word] if word in names else int(word),
            lambda symbol, left, right: _OPERATORS[symbol](left, right),
        )

    def _shape(self, operand: Operand) -> list[Any]:
        return [self._value(axis) for axis in operand.shape]

    def _run(self, function: Any, knobs: Mapping[str, Any]) -> Any:
        if not inspect.isfunction(function):
            raise self._mistake(f"{self._name} must be a Python function or a PrimFunc")
        definition = self._definition
        offered = self._tensors | self._scalars | self._sizes
        offered |= definition.signature.attribute_values() | dict(definition.attributes)
        offered |= knobs
        arguments = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                arguments = offered
            elif name in offered:
                arguments[name] = offered[name]
            elif parameter.default is parameter.empty:
                raise self._mistake(
                    f"{self._name} takes {name}, which the catalog does not give it: "
                    f"choose among {', '.join(offered)}"
                )
        try:
            with user_code.reporting_mistakes(definition):
                return function(**arguments)
        except DefinitionError as error:
            if self._variables and _NEEDS_A_NUMBER.search(str(error)):
                names = ", ".join(self._variables)
                advice = f"sizes that are not built in ({names}) are TVM variables, not numbers"
                raise DefinitionError(f"{error} (note that {advice})") from None
            raise

    def _primitive_function(self, result: Any) -> Any:
        if isinstance(result, s_tir.Schedule):
            result = result.mod
        if isinstance(result, tvm.IRModule) and len(result.functions) == 1:
            (result,) = result.functions.values()
        if isinstance(result, tirx.PrimFunc):
            return result
        if self._definition.is_scheduled:
            raise self._mistake(
                f"{self._name} returns {type(result).__name__}, "
                "but a scheduled function must return a PrimFunc or a Schedule"
            )
        return self._from_tensors(self._results(result))

    def _results(self, result: Any) -> dict[str, Any]:
        """The tensor that the function gives for each operand that is written."""
        names = [name for name, operand in self._operands.items() if operand.role != INPUT]
        if isinstance(result, te.Tensor):
            result = [result]
        if isinstance(result, list | tuple) and len(result) == len(names):
            result = dict(zip(names, result, strict=True))
        is_complete = isinstance(result, dict) and set(result) == set(names)
        if not is_complete or not all(isinstance(item, te.Tensor) for item in result.values()):
            raise self._mistake(
                f"{self._name} must return a PrimFunc, or a tensor for each of {', '.join(names)}"
            )
        return {name: result[name] for name in names}

    def _from_tensors(self, results: Mapping[str, Any]) -> Any:
        """Results are copied to their operands last, so that every read sees the old values."""
        for name, tensor in results.items():
            self._check_array(self._operands[name], tensor.dtype, tensor.shape, "returns")
        self._check_sources(list(results.values()))
        updated = {self._tensors[name].op for name in results if name in self._tensors}
        copies = {}
        for name, tensor in results.items():
            shape = self._shape(self._operands[name])
            if tensor.op in updated:  # Another result may overwrite it before this one is copied.
                tensor = _copy(tensor, shape, f"old_{tensor.name}")
            copies[name] = _copy(tensor, shape, name)
        numbers = [*self._scalars.values(), *self._variables.values()]
        function = te.create_prim_func([*self._tensors.values(), *copies.values(), *numbers])
        old = dict(zip(self._tensors, function.params, strict=False))
        new = dict(zip(copies, function.params[len(old) :], strict=False))
        buffers, statements = trees.root_of(function)

        def is_copy(statement: Any) -> bool:
            stores = trees.find(statement, tirx.BufferStore)
            return any(store.buffer in set(new.values()) for store in stores)

        body = tirx.stmt_seq(*sorted(statements, key=is_copy))
        body = trees.substitute(body, {new[name]: old[name] for name in new if name in old})
        root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=buffers)
        parameters = [*(new | old).values(), *numbers]
        function = tirx.PrimFunc(parameters, s_tir.SBlockRealize([], True, root))
        return function.with_attr("s_tir", True)

    def _check_sources(self, tensors: list[Any]) -> None:
        seen = {tensor.op for tensor in self._tensors.values()}
        while tensors:
            operation = tensors.pop().op
            if operation in seen:
                continue
            if isinstance(operation, te.PlaceholderOp):
                raise self._mistake(
                    f"{self._name} reads a placeholder that it made itself: "
                    f"take operands as parameters, from among {', '.join(self._tensors)}"
                )
            if not isinstance(operation, te.ComputeOp):
                raise self._mistake(
                    f"{self._name} makes {operation.name} with te.extern or te.scan, which Precast "
                    "cannot schedule: use te.compute, or write its loops in TVMScript"
                )
            self._check_reduction(operation)
            seen.add(operation)
            tensors.extend(operation.input_tensors)

    def _check_reduction(self, operation: Any) -> None:
        """TVM accepts these two arguments, and then lowers the reduction without them."""
        reduction = operation.body[0]
        if not isinstance(reduction, te.Reduce):
            return
        if trees.constant(reduction.condition) != 1:
            raise self._mistake(
                f"{self._name} reduces with `where`, which TVM would ignore: choose each term with "
                "te.if_then_else, as in te.sum(te.if_then_else(k <= i, x[i, k], 0.0), axis=k)"
            )
        if reduction.init:
            raise self._mistake(
                f"{self._name} reduces with `init`, which TVM would ignore: "
                "combine that value with the result in a further te.compute"
            )

    def _checked(self, function: Any) -> Call:
        function = self._with_our_sizes(function)
        for parameter in function.params:
            self._check_parameter(parameter)
        names = [parameter.name for parameter in function.params]
        for name, operand in self._operands.items():
            if names.count(name) > 1 or (operand.role != INPUT and name not in names):
                raise self._mistake(f"{self._name} must have one parameter named {name}")
        return Call(function, dict(zip(function.params, names, strict=True)))

    def _with_our_sizes(self, function: Any) -> Any:
        """Replaces the function's own size variables: by name, or else by their axes."""
        values: dict[Any, Any] = {}
        for buffer in filter(tirx.is_buffer_var, function.params):
            if buffer.name in self._operands:
                shape = self._shape(self._operands[buffer.name])
                for axis, size in zip(buffer.shape, shape, strict=False):
                    if isinstance(axis, tirx.Var):
                        values.setdefault(axis, size)
        for variable in trees.find(list(function.params), tirx.Var):
            if variable.name in self._sizes and isinstance(variable.ty, tvm.ir.PrimType):
                values[variable] = self._sizes[variable.name]
        others = [parameter for parameter in function.params if parameter not in values]
        ours = list(self._variables.values())
        changed = {old: new for old, new in values.items() if old not in set(ours)}
        function = tirx.PrimFunc([*others, *ours], function.body, attrs=function.attrs)
        return trees.substitute(function, changed)

    def _check_parameter(self, parameter: Any) -> None:
        name = parameter.name
        is_buffer = tirx.is_buffer_var(parameter)
        is_pointer = isinstance(parameter.ty, tvm.ir.PointerType)
        if name in self._operands and is_buffer:
            operand = self._operands[name]
            self._check_array(operand, str(parameter.dtype), parameter.shape, "declares", parameter)
            if parameter.strides or trees.constant(parameter.elem_offset) != 0:
                cause = f"{name} is contiguous: declare it without strides or an offset"
                raise self._mistake(cause, parameter)
        elif name in self._scalars:
            dtype = trees.dtype_of(self._scalars[name])
            if is_buffer or is_pointer or trees.dtype_of(parameter) != dtype:
                raise self._mistake(f"declare {name} as T.{dtype}, as the catalog does", parameter)
        elif name == _SCRATCH and (is_buffer or is_pointer) and self._definition.is_scheduled:
            if self._definition.scratch == "0":
                cause = f"{self._name} takes scratch: give its bytes in the catalog"
                raise self._mistake(cause, parameter)
            if is_buffer:
                self._check_scratch(parameter)
        elif name == _PROCESSORS and self._definition.is_scheduled:
            if is_buffer or is_pointer or trees.dtype_of(parameter) != "int32":
                raise self._mistake(f"declare {name} as T.int32", parameter)
        elif name in self._operands and not (is_pointer and self._definition.is_scheduled):
            raise self._mistake(f"{name} is an operand: declare it as a T.Buffer", parameter)
        elif name not in self._operands and name not in self._variables:
            known = ", ".join([*self._operands, *self._scalars, *self._sizes])
            cause = f"the catalog declares no {name}: name each parameter as one of {known}"
            raise self._mistake(cause, parameter)

    def _check_array(
        self, operand: Operand, dtype: str, shape: Sequence[Any], verb: str, at: Any = None
    ) -> None:
        wanted = self._shape(operand)
        if str(dtype) != operand.dtype or not self._is_same_shape(shape, wanted):
            raise self._mistake(
                f"{self._name} {verb} {operand.name} as {_array_text(dtype, shape)}, but the "
                f"catalog says {_array_text(operand.dtype, wanted)}: make the two agree",
                at,
            )

    def _is_same_shape(self, found: Sequence[Any], wanted: Sequence[Any]) -> bool:
        return len(found) == len(wanted) and all(
            self._analyzer.can_prove_equal(axis, trees.as_type_of(axis, size))
            for axis, size in zip(found, wanted, strict=True)
        )

    def _check_scratch(self, buffer: Any) -> None:
        """Refuses a buffer that is larger than the catalog's bytes at every size."""
        needed = trees.product(buffer.shape) * tvm.DataType(str(buffer.dtype)).itemsize
        given = self._value(self._definition.scratch)
        analyzer = sym.Analyzer()
        for variable in self._variables.values():
            analyzer.bind(variable, tvm.ir.Range(1, LARGEST_INT32))
        if analyzer.can_prove(needed > given):
            raise self._mistake(
                f"scratch has {trees.text_of(needed)} bytes here, but {trees.text_of(given)} "
                "in the catalog: make the two agree",
                buffer,
            )


def _copy(tensor: Any, shape: Sequence[Any], name: str) -> Any:
    return te.compute(shape, tensor.__call__ if shape else lambda: tensor(), name=name)


def _array_text(dtype: str, shape: Sequence[Any]) -> str:
    return f"{dtype}[{', '.join(map(trees.text_of, shape))}]"
