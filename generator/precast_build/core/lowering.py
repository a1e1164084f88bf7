"""Runs TVM on a function. The device half becomes source code; the host half is only read."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"  # keep the source, even where a driver is present

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.build import codegen_build

from precast_build.core.errors import BuildError, UnsuitedError
from precast_build.core.launch import Argument, Launch, TensorMap
from precast_build.spec.expression import Expression

_OPERATORS = {
    tirx.Add: "+",
    tirx.Sub: "-",
    tirx.Mul: "*",
    tirx.FloorDiv: "/",
    tirx.FloorMod: "%",
    tirx.Min: "min",
    tirx.Max: "max",
}
# CUtensorMapDataType
_TENSOR_MAP_DTYPES = {
    "uint8": 0,
    "uint16": 1,
    "uint32": 2,
    "int32": 3,
    "uint64": 4,
    "int64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}

# Otherwise, one that a callback of TVM's raises would come back as a RuntimeError.
tvm_ffi.register_error(BuildError)
tvm_ffi.register_error(UnsuitedError)


def build_source(
    module: Any,
    target: Any,
    pipeline: str,
    config: dict[str, Any] | None = None,
    kernel_pass: Callable[[Any], Any] | None = None,
) -> tuple[str, Any]:
    """The device source, and the module as it is while its host functions can still be read.

    `kernel_pass` rewrites each kernel after TVM's own passes.
    """
    split_modules: list[Any] = []

    class KeepHostFunctions:
        def run_before_pass(self, module: Any, info: Any) -> None:
            if info.name.endswith("MakePackedAPI"):
                split_modules.append(module)

    instrument = tvm.ir.instrument.pass_instrument(KeepHostFunctions)()
    # Common subexpression elimination would add kernel arguments of its own.
    disabled = ["tirx.CommonSubexprElim"]
    # These would replace the target's own FP8 types with bit operations that round differently.
    disabled += ["tirx.FP8ComputeLegalize", "tirx.FP8StorageLegalize"]
    with tvm.transform.PassContext(disabled_pass=disabled, config=config, instruments=[instrument]):
        passes, _, final_passes = tirx.get_tir_pipeline(pipeline)
        lowered = passes(tirx.transform.BindTarget(target.with_host("llvm"))(module))
        kernels = final_passes()(tirx.transform.Filter(is_kernel)(lowered))
        if not kernels.functions:
            raise BuildError("it launches no kernel")
        if kernel_pass:
            for name, kernel in kernels.functions_items():
                kernels[name] = kernel_pass(kernel)
        source = codegen_build(kernels, target).inspect_source()
    return source, split_modules[-1]


def is_kernel(function: Any) -> bool:
    return "tirx.kernel_launch_params" in function.attrs


class HostReader:
    """TVM sorts a kernel's arguments and drops the unused, so the order comes from its launch."""

    def __init__(self, module: Any, cluster: Sequence[Any], derived: Mapping[str, Any]) -> None:
        """`derived` defines the parameters that the dispatcher computes from its variables."""
        self._module, self._cluster, self._derived = module, cluster, derived
        self._bound: dict[Any, Any] = {}
        self._maps: dict[Any, TensorMap] = {}
        self._launches: list[Launch] = []

    def read(self, symbol: str) -> Launch:
        host = self._module[symbol]
        tvm_ffi.structural_walk(host.body, [(tirx.Bind, self._bind), (tvm.ir.Call, self._call)])
        (launch,) = self._launches
        return launch

    def _bind(self, statement: Any) -> None:
        self._bound[statement.var] = statement.value

    def _call(self, call: Any) -> None:
        if call.op.name == "tirx.tensormap_encode_tiled":
            self._maps[call.args[0]] = self._tensor_map(call)
        elif call.op.name == "tirx.call_ffi_kernel":
            self._launches.append(self._launch(call))

    def _tensor_map(self, call: Any) -> TensorMap:
        if str(call.attrs.descriptor_dtype) not in _TENSOR_MAP_DTYPES:
            raise BuildError(f"a tensor map must have one of {', '.join(_TENSOR_MAP_DTYPES)}")
        rank, operands = int(call.attrs.rank), [self._postfix(a) for a in call.args[1:]]
        options = (call.attrs.interleave, call.attrs.oob_fill, call.attrs.force_cu_dtype)
        if tuple(map(int, options)) != (0, 0, -1) or set(operands[3 * rank :]) != {"1"}:
            raise BuildError(
                "a pack's tensor maps have element strides of 1, "
                "and no interleave, oob_fill or force_cu_dtype"
            )
        return TensorMap(
            data=operands[0],
            dtype=_TENSOR_MAP_DTYPES[str(call.attrs.descriptor_dtype)],
            dims=operands[1 : rank + 1],
            byte_strides=operands[rank + 1 : 2 * rank],
            box=operands[2 * rank : 3 * rank],
            swizzle=int(call.attrs.swizzle),
            l2_promotion=int(call.attrs.l2_promotion),
        )

    def _launch(self, call: Any) -> Launch:
        symbol, operands = str(call.args[0].value), list(call.args)[1:]
        parameters = self._module[symbol].params
        arguments = [
            Argument(parameter.name, "tensormap", self._maps[operand])
            if operand in self._maps
            else Argument(parameter.name, str(parameter.ty.dtype), self._postfix(operand))
            for parameter, operand in zip(parameters, operands, strict=False)
        ]
        tags = map(str, call.attrs.launch_params)
        extents = dict(zip(tags, map(self._postfix, operands[len(parameters) :]), strict=True))
        return Launch(
            symbol=symbol,
            arguments=arguments,
            grid=[extents.get(f"blockIdx.{axis}", "1") for axis in "xyz"],
            cluster=[self._postfix(size) for size in self._cluster],
            threads=int(extents["threadIdx.x"]),
            shared_bytes=int(extents.get("tirx.use_dyn_shared_memory", 0)),
        )

    def _postfix(self, value: Any) -> str:
        if isinstance(value, int | Expression):
            return str(value)
        if isinstance(value, tirx.IntImm):
            return str(value.value)
        if isinstance(value, tirx.Cast):
            return self._postfix(value.value)
        if type(value) in _OPERATORS:
            return f"{self._postfix(value.a)} {self._postfix(value.b)} {_OPERATORS[type(value)]}"
        if isinstance(value, tirx.RShift) and isinstance(value.b, tirx.IntImm):
            return f"{self._postfix(value.a)} {1 << value.b.value} /"
        if isinstance(value, tirx.Var):
            definition = self._bound.get(value, self._derived.get(value.name))
            return str(value.name) if definition is None else self._postfix(definition)
        raise BuildError(f"the dispatcher cannot evaluate the launch expression `{value}`")
