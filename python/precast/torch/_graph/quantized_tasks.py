"""Runs the operator `precast::matmul` with the epilogue that the graph gave it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from precast._formats import GROUP_SIZES, WEIGHT_TYPES
from precast._plans import WeightKind
from precast.torch._binding import site_of
from precast.torch._graph.product_tasks import Product
from precast.torch._graph.tasks import Kernel, Problem, Task, Unfit
from precast.torch._graph.values import Values, resolve
from precast.torch._layout import parse_layout
from precast.torch._operators import matmul


@dataclass(frozen=True)
class QuantizedProduct(Product):
    layout: str = ""
    options: dict[str, Any] = field(default_factory=dict)  # x_scale and out_dtype

    def takes_bias(self) -> bool:
        return False  # the type of a bias can change that of the result

    def task(self, values: Values) -> Task:
        kind = parse_layout(self.layout).kind
        shape = (*values[self.x].shape[:-1], kind.n)
        if 0 in shape:
            raise Unfit("a tensor is empty")
        identity = {"kind": "matmul", "format": _format(kind), "activation": _activation(kind)}
        case = {"m": math.prod(shape[:-1]), "n": kind.n, "k": kind.k}
        problem = Problem(identity, case | {"epilogue": self.function, "operand": self.role})
        return _QuantizedTask(problem, shape, tuple(range(len(shape))), self.dtype, self)

    def flops(self, values: Values) -> int:
        kind = parse_layout(self.layout).kind
        return int(2 * math.prod(values[self.x].shape[:-1]) * kind.n * kind.k)


@dataclass(frozen=True)
class _QuantizedTask(Task):
    product: QuantizedProduct

    def bind(self, values: Values) -> Kernel:
        product = self.product
        options = {key: value for key, value in product.options.items() if value is not None}
        options |= {} if product.function == "none" else {"epilogue": product.function}
        options |= {} if product.operand is None else {product.role: product.operand}
        tensors = {key: node for key, node in options.items() if node in product.inputs}

        def run(values: Values) -> Tensor:
            given = options | {key: values[node] for key, node in tensors.items()}
            bias = product.bias and values[product.bias]
            return matmul(values[product.x], values[product.weight], product.layout, bias, **given)

        weight = resolve(product.weight, values)
        if not weight.is_cuda:
            return Kernel(run, "numpy", "cpu", "reference", None)
        site = site_of(weight, product.layout)
        choice = site.plan.explain(self.problem.case["m"])
        return Kernel(run, choice["kernel"], "template", choice["origin"], site.pack.name)


def _format(kind: WeightKind) -> str:
    """As a catalog names it. Kernels for small groups serve their multiples."""
    if WEIGHT_TYPES[kind.dtype].is_dense:
        return "dense_channel"
    if kind.block_rows > 1 and kind.dtype == "fp8_e4m3":
        return f"{kind.dtype}_block"
    if kind.group_size is None:
        return f"{kind.dtype}_channel"
    size = max((n for n in GROUP_SIZES if kind.group_size % n == 0), default=kind.group_size)
    return f"{kind.dtype}_g{size}"


def _activation(kind: WeightKind) -> str:
    size = kind.activation_group_size
    return kind.activation if size is None else f"{kind.activation}_g{size}"
