"""A depthwise convolution with its norm and its epilogue, as one kernel of the kind `formula`.

The kernel takes any batch, and has the other sizes built in. It reads the norm's own tensors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from precast._operators.routines.reference import FUNCTIONS
from precast._spec.catalog_text import Problem
from precast._spec.model_graph import CUDA
from precast.torch import _formulas
from precast.torch._graph.copies import Copies
from precast.torch._graph.layouts import CHANNELS_LAST, dense
from precast.torch._graph.lowering import tensors, terms
from precast.torch._graph.lowering.calls import Calls
from precast.torch._graph.lowering.formulas import formula_of
from precast.torch._graph.lowering.sizes import Dimensions, Range, product
from precast.torch._graph.lowering.windows import Window, convolve_in_groups
from precast.torch._graph.product_tasks import Convolution
from precast.torch._graph.tasks import Context, Kernel, Task, Unfit, check_counts
from precast.torch._graph.values import Values, resolve

_BATCH = sympy.Symbol("s0", integer=True, positive=True)
_FILTERS_LAST = (1, 2, 3, 0)
_NORM = ("mean", "variance", "scale", "shift")
_NO_KERNEL = "no installed pack has a kernel for this depthwise convolution: build its catalog"


@dataclass(frozen=True)
class Depthwise(Convolution):
    limits: tuple[float | None, float | None] | None = None  # of a clamp, as the last step

    @property
    def tf32_flag(self) -> None:
        return None

    def operands(self) -> Iterator[tuple[str, Node, tuple[int, ...] | None]]:
        """Each with the order of its axes in the kernel's memory, unless it has only one."""
        named = {"x": self.x, "weight": self.weight, "bias": self.bias, "operand": self.operand}
        named |= dict(zip(_NORM, self.norm.tensors if self.norm else (), strict=False))
        orders = {"x": CHANNELS_LAST, "weight": _FILTERS_LAST, "operand": CHANNELS_LAST}
        return ((name, node, orders.get(name)) for name, node in named.items() if node)

    def task(self, values: Values) -> Task:
        sizes, shape = self._sizes(values), self._shape(values)
        if sizes["padding"] is None:
            raise Unfit("it pads one side more than the other")
        check_counts(values[self.x].shape, shape)
        given, sources = {}, {}
        for name, node, order in self.operands():
            order = order or (0,)
            own = [values[node].shape[axis] for axis in order]
            own[0] = _BATCH if order == CHANNELS_LAST else own[0]
            memory = terms.Memory(values[node].dtype if name in _NORM else self.dtype, product(own))
            inverse = sorted(range(len(order)), key=order.__getitem__)
            given[name] = tensors.in_memory(memory, tuple(own)).permuted(inverse)
            sources[memory] = node, order, memory.dtype
        window = Window.of(2, *(sizes[key] for key in ("kernel", "stride", "padding", "dilation")))
        calls = Calls(Dimensions({_BATCH: Range(1, None, shape[0])}), CUDA)
        result = (_BATCH, *shape[1:])
        sums = convolve_in_groups(calls, given["x"], given["weight"], window, shape[1], result)
        eps = self.norm and resolve(self.norm.eps, values)
        y = tensors.computed(result, self.dtype, lambda *at: self._element(sums, given, eps, at))
        table, inputs, _ = formula_of(y.permuted(CHANNELS_LAST))
        read = tuple(sources[memory] for memory in inputs)
        problem = Problem(table, {str(_BATCH): shape[0]})
        return _DepthwiseTask(problem, shape, CHANNELS_LAST, self.dtype, self, window, read)

    def _element(self, sums: tensors.Tensor, given: dict[str, Any], eps: Any, at: Any) -> Any:
        def of(name: str) -> Any:
            return given[name].at(*(at if name == "operand" else at[1:2]))

        z = sums.at(*at) + of("bias") if self.bias else sums.at(*at)
        if self.norm:
            z = (z - of("mean")) * terms.apply("rsqrt", of("variance") + float(eps))
            z = z * of("scale") if "scale" in given else z
            z = z + of("shift") if "shift" in given else z
        if self.role == "residual":
            z += of("operand")
        if self.function != "none":
            z = terms.apply(self.function, z)
        if self.role == "gate":
            z *= of("operand")
        for operation, limit in zip(("maximum", "minimum"), self.limits or (), strict=False):
            z = z if limit is None else terms.apply(operation, z, float(limit))
        return z


@dataclass(frozen=True)
class _DepthwiseTask(Task):
    layer: Depthwise
    window: Window
    inputs: tuple[tuple[Node, tuple[int, ...], torch.dtype], ...]  # as the kernel takes them

    def bind(self, values: Values, context: Context) -> Kernel:
        device, name = values[self.layer.x].device, f"_{self.problem.identity['name']}"
        allocate = self.allocator(device)
        call = _formulas.bind(name, self.problem.case, device)
        if call is None and device.type == "cpu":
            pack = _formulas.pack_for_any_gpu(name)
            remark = "" if pack else _NO_KERNEL

            def check(values: Values, copies: Copies) -> Tensor:
                return allocate().copy_(self._reference(values))

            return Kernel(check, "torch", "cpu", "reference", pack, remark)
        if call is None:
            raise Unfit(_NO_KERNEL)

        def run(values: Values, copies: Copies) -> Tensor:
            operands = {
                f"input{number}": dense(values[node].permute(order), dtype)
                for number, (node, order, dtype) in enumerate(self.inputs)
            }
            y = allocate()
            call(y.permute(self.order), **operands)
            return y

        return Kernel(run, call.variant, call.source, call.origin, call.pack)

    def _reference(self, values: Values) -> Tensor:
        layer, window = self.layer, self.window
        given = {name: values[node].float() for name, node, _ in layer.operands()}
        settings = (window.stride, window.padding, window.dilation, self.shape[1])
        with torch.autocast("cpu", enabled=False):
            z = functional.conv2d(given["x"], given["weight"], given.get("bias"), *settings)
        if layer.norm:
            eps = resolve(layer.norm.eps, values)
            mean, variance, scale, shift = map(given.get, _NORM)
            z = functional.batch_norm(z, mean, variance, scale, shift, eps=eps)
        z = FUNCTIONS[layer.function](z + given["operand"] if layer.role == "residual" else z)
        z = z * given["operand"] if layer.role == "gate" else z
        return z.clamp(*layer.limits) if layer.limits else z


def is_limit(argument: Any) -> bool:
    return argument is None or (isinstance(argument, int | float) and not math.isnan(argument))
