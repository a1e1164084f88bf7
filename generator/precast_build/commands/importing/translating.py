"""Takes one operator through TVM's torch importer, and joins its loops into one function."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from precast_build.commands.importing.use import Use
from precast_build.core.errors import BuildError
from precast_build.operators.custom.tvm import trees
from precast_build.operators.custom.tvm.user_code import cause_of
from precast_build.spec.expression import OPERATORS, fold

_OPERATORS = OPERATORS | {"min": tirx.min, "max": tirx.max}


def function_of(use: Use) -> Any:
    """Its parameters are the inputs and then the outputs. One with no axes has one of size 1."""
    importer = ExportedProgramImporter()
    if use.target.__name__ not in importer.convert_map:
        raise BuildError("neither Precast nor TVM's importer knows it")
    variables = {name: tirx.Var(name, "int64") for name in use.sizes}

    def size(postfix: str) -> Any:
        return fold(
            postfix,
            lambda word: variables[word] if word in variables else int(word),
            lambda symbol, left, right: _OPERATORS[symbol](left, right),
        )

    def buffers(role: str, arrays: Sequence[list[str]]) -> list[Any]:
        return [
            _buffer([size(axis) for axis in axes], dtype, f"{role}{number}")
            for number, (dtype, *axes) in enumerate(arrays)
        ]

    try:
        module = relax.transform.LegalizeOps()(_imported(use, importer, size))
        return _Joiner(module).join(buffers("input", use.inputs), buffers("output", use.outputs))
    except BuildError:
        raise
    except Exception as error:  # The importer has no one error for arguments that it does not take.
        raise BuildError(f"TVM's importer fails on it ({cause_of(error)})") from None


def script_of(function: Any) -> str:
    """A file that Python can run, which TVM's own text is not.

    The parser fills in the regions that blocks leave out.
    """
    text = re.sub(r"(?m)^# (?=from |import )", "", function.script(name="main"))
    text = text.replace("from typing import TypeVar", "from tvm import tirx")
    text = re.sub(r'TypeVar\(("\w+")\)', r'tirx.Var(\1, "int64")', text)
    text = re.sub(r'"[^"]*"', _without_quotes_on_a_size, text)
    return re.sub(r"(?m)^ *T.(reads|writes)\(\)\n", "", text) + "\n"


def _without_quotes_on_a_size(string: re.Match[str]) -> str:
    """TVM quotes a parameter's size that is an expression, and then cannot parse that."""
    content = string[0][1:-1]
    is_expression = re.search(r"\bs[0-9]+\b", content) and not content.isidentifier()
    return content if is_expression else string[0]


def _buffer(shape: Sequence[Any], dtype: str, name: str) -> Any:
    sizes = [tirx.const(n, "int64") if isinstance(n, int) else n for n in list(shape) or [1]]
    return tirx.decl_buffer(sizes, dtype, name)


def _imported(use: Use, importer: Any, size: Any) -> Any:
    graph, parameters = torch.fx.Graph(), []

    def placeholder(value: Any) -> Any:
        node = graph.placeholder(f"given{len(importer.env)}")
        importer.env[node] = value
        return node

    for number, (dtype, *axes) in enumerate(use.inputs):
        parameters.append(relax.Var(f"x{number}", relax.TensorType(list(map(size, axes)), dtype)))
    inputs = list(map(placeholder, parameters))
    node = graph.call_function(
        use.target, *use.arguments_with(inputs, lambda n: placeholder(size(n)))
    )
    builder = importer.block_builder = relax.BlockBuilder()
    with builder.function("main", parameters):
        result = builder.emit(importer.convert_map[use.target.__name__](node))
        if isinstance(result.ty, relax.TupleType):
            results = [builder.emit(relax.TupleGetItem(result, place)) for place in use.results]
        else:
            results = [result]
        builder.emit_func_output(relax.Tuple(results))
    return builder.get()


class _Joiner:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._values: dict[Any, Any] = {}  # a buffer, or a list of them, for Relax's variables
        self._buffers: list[Any] = []
        self._statements: list[Any] = []

    def join(self, inputs: list[Any], outputs: list[Any]) -> Any:
        main = self._module["main"]
        self._values = dict(zip(main.params, inputs, strict=True))
        for binding in (item for block in main.body.blocks for item in block.bindings):
            self._values[binding.var] = self._value(binding.value)
        for result, output in zip(self._value(main.body.body), outputs, strict=True):
            self._fill(output, lambda at, result=result: tirx.BufferLoad(result, at))
        function = tirx.PrimFunc([*inputs, *outputs], tirx.Evaluate(0))
        return trees.with_root(function, self._buffers, self._statements).with_attr("s_tir", True)

    def _new(self, type: Any) -> Any:
        self._buffers.append(_buffer(type.shape.values, str(type.dtype), f"t{len(self._buffers)}"))
        return self._buffers[-1]

    def _fill(self, buffer: Any, element: Any) -> None:
        loops = [tirx.Var(f"i{axis}", "int64") for axis in range(len(buffer.shape))]
        statement = tirx.BufferStore(buffer, tirx.Cast(str(buffer.dtype), element(loops)), loops)
        for loop, extent in reversed(list(zip(loops, buffer.shape, strict=True))):
            statement = tirx.For(
                loop, tirx.const(0, "int64"), extent, tirx.ForKind.SERIAL, statement
            )
        self._statements.append(statement)

    def _value(self, value: Any) -> Any:
        if isinstance(value, relax.Tuple):
            return list(map(self._value, value.fields))
        if isinstance(value, relax.TupleGetItem):
            return self._value(value.tuple_value)[value.index]
        if isinstance(value, tvm.ir.GenericConst) and not value.ty.ndim:
            number = tirx.const(value.value.numpy().item(), str(value.ty.dtype))
            self._fill(buffer := self._new(value.ty), lambda _: number)
            return buffer
        if value in self._values:
            return self._values[value]
        name = getattr(getattr(value, "op", None), "name", type(value).__name__)
        if name != "relax.call_tir":
            raise BuildError(f"TVM imports it as {name}, for which it has no loops")
        is_tuple = isinstance(value.ty, relax.TupleType)
        results = list(map(self._new, value.ty.fields if is_tuple else [value.ty]))
        # A size is an argument too if no shape shows it alone. The callee has it by its name.
        tensors = [item for item in value.args[1].fields if isinstance(item.ty, relax.TensorType)]
        self._inline(self._module[value.args[0]], [*map(self._value, tensors), *results])
        return results if is_tuple else results[0]

    def _inline(self, callee: Any, buffers: list[Any]) -> None:
        callee = s_tir.renew_defs(callee)
        parameters = list(filter(tirx.is_buffer_var, callee.params))
        given = dict(zip(parameters, buffers, strict=True))
        sizes = {
            theirs: ours
            for parameter, buffer in given.items()
            for theirs, ours in zip(parameter.shape, buffer.shape, strict=False)
            if isinstance(theirs, tirx.Var)
        }
        known = {v.name: v for b in buffers for v in trees.find(list(b.shape), tirx.Var)}
        for parameter in parameters:
            own = trees.find(list(parameter.shape), tirx.Var)
            sizes = {v: known[v.name] for v in own if v.name in known} | sizes

        def indices(buffer: Any, places: Sequence[Any]) -> list[Any]:
            """An index that comes from a tensor's values is kept within its axis."""
            return [
                tirx.max(tirx.min(place, extent - 1), 0)
                if trees.find(place, tvm.ir.TensorLoad)
                else place
                for place, extent in zip(list(places) or [0], buffer.shape, strict=True)
            ]

        def load(item: Any) -> Any:
            buffer = given.get(item.source)
            return (
                item if buffer is None else tirx.BufferLoad(buffer, indices(buffer, item.indices))
            )

        def store(item: Any) -> Any:
            if (buffer := given.get(item.buffer)) is None:
                return item
            return tirx.BufferStore(buffer, item.value, indices(buffer, item.indices))

        rules = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), *_PLAIN]
        body = trees.substitute(tvm_ffi.structural_map(callee.body, rules), sizes)
        allocated, statements = trees.root_of(tirx.PrimFunc([], body))
        self._buffers += allocated
        self._statements += [item for item in statements if not isinstance(item, tirx.Evaluate)]


def _without_regions(block: Any) -> Any:
    """They name the callee's buffers. TVMScript's parser works them out again."""
    return s_tir.SBlock(
        block.iter_vars, [], [], block.name_hint, block.body, block.init, block.alloc_buffers
    )


def _serial(loop: Any) -> Any:
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)


_PLAIN = [(s_tir.SBlock, _without_regions), (tirx.For, _serial), (tirx.AttrStmt, lambda a: a.body)]
