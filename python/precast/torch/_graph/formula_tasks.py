"""Runs a kernel of the kind `formula`, whose table the rules of model files have written."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor
from torch.fx import Node

from precast._spec.catalog_text import Problem
from precast._spec.model_graph import CUDA
from precast.torch import _model_kernels
from precast.torch._graph import weights
from precast.torch._graph.copies import Copies
from precast.torch._graph.layouts import Order, dense, span_of
from precast.torch._graph.lowering import tensors, terms
from precast.torch._graph.lowering.calls import Calls
from precast.torch._graph.lowering.sizes import Dimensions, Range, Shape, product
from precast.torch._graph.serving import NO_KERNEL, checked_on_cpu, kernel_of
from precast.torch._graph.tasks import Context, Kernel, Run, Task, Unfit
from precast.torch._graph.values import Values


def free_size(number: int) -> Any:
    """A size that the kernel takes at run time."""
    return sympy.Symbol(f"s{number}", integer=True, positive=True)


def new_calls(*free_sizes: Any) -> Calls:
    """No rule is told what the sizes are, so a formula's name cannot depend on them."""
    return Calls(Dimensions({size: Range(1, None, 1) for size in free_sizes}), CUDA)


def laid_out(dtype: Any, shape: Shape, order: Order) -> tuple[terms.Memory, tensors.Tensor]:
    """New memory, and the tensor whose axes lie there in that order."""
    memory = terms.Memory(dtype, product(shape))
    ordered = tensors.in_memory(memory, tuple(shape[axis] for axis in order))
    return memory, ordered.permuted([order.index(axis) for axis in range(len(order))])


def problem_of(table: dict[str, Any], sizes: Mapping[Any, int]) -> Problem:
    values = {str(size): value for size, value in sizes.items()}
    return Problem(table, {name: values[name] for name in table["sizes"]})


@dataclass(frozen=True)
class Operand:
    node: Node
    form: weights.Form
    is_weight: bool = False  # whether `freeze` may keep its copy
    has_strides: bool = False  # whether the formula follows them, and so takes all that it spans

    def reader(self, context: Context) -> Callable[[Values], Any]:
        node, form = self.node, self.form
        if self.has_strides:
            return lambda values: dense(span_of(values[node]), form.dtype)
        if self.is_weight and context.options.freeze:
            recipe = weights.Folding(form, eps=None, layout=None, call=None)
            return lambda values: weights.derived(recipe, (values[node], None))[0]
        return lambda values: dense(form.view(values[node]), form.dtype)


@dataclass(frozen=True)
class FormulaTask(Task):
    operands: tuple[Operand, ...]  # as the kernel takes them
    reference: Run  # in torch

    def bind(self, values: Values, context: Context) -> Kernel:
        device = values[self.operands[0].node].device
        wanted = _model_kernels.Wanted(f"_{self.problem.identity['name']}", {})
        call, allocate = (
            _model_kernels.bind(wanted, self.problem.case, device),
            self.allocator(device),
        )
        if call is None and device.type == "cpu":
            return checked_on_cpu(wanted, self.reference, allocate)
        if call is None:
            raise Unfit(NO_KERNEL)
        readers = {f"input{n}": item.reader(context) for n, item in enumerate(self.operands)}
        order = None if self.order == tuple(sorted(self.order)) else self.order

        def run(values: Values, copies: Copies) -> Tensor:
            operands = {name: read(values) for name, read in readers.items()}
            y = allocate()
            call(y if order is None else y.permute(order), **operands)
            return y

        return kernel_of(run, call)
