"""Runs the operator `precast::matmul` with the epilogue that the graph gave it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from precast._packs.installed import known_packs
from precast._packs.pack import WeightKind
from precast._spec.catalog_text import Problem
from precast._spec.weight_types import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    GROUP_SIZES,
    WEIGHT_TYPES,
    kernel_type_name,
)
from precast.torch._binding import site_of
from precast.torch._graph.copies import Copies
from precast.torch._graph.product_tasks import Product
from precast.torch._graph.tasks import Context, Kernel, Task, Unfit
from precast.torch._graph.values import Values, resolve
from precast.torch._layout import Layout, parse_layout
from precast.torch._operators import matmul

_NO_FORMAT = "no installed pack has this format, so the layer cannot move there: build its catalog"


@dataclass(frozen=True)
class QuantizedProduct(Product):
    layout: str = ""
    options: dict[str, Any] = field(default_factory=dict)  # x_scale and out_dtype

    def takes_bias(self) -> bool:
        return False  # the type of a bias can change that of the result

    def task(self, values: Values) -> Task:
        kind = _kernel_kind(parse_layout(self.layout))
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

    def bind(self, values: Values, context: Context) -> Kernel:
        product = self.product
        options = {key: value for key, value in product.options.items() if value is not None}
        options |= {} if product.function == "none" else {"epilogue": product.function}
        options |= {} if product.operand is None else {product.role: product.operand}
        tensors = {key: node for key, node in options.items() if node in product.inputs}

        def run(values: Values, copies: Copies) -> Tensor:
            given = options | {key: values[node] for key, node in tensors.items()}
            bias = product.bias and values[product.bias]
            return matmul(values[product.x], values[product.weight], product.layout, bias, **given)

        weight = resolve(product.weight, values)
        if not weight.is_cuda:
            pack = _serving_pack(parse_layout(product.layout))
            return Kernel(run, "numpy", "cpu", "reference", pack, "" if pack else _NO_FORMAT)
        site = site_of(weight, product.layout)
        choice = site.plan.explain(self.problem.case["m"])
        return Kernel(run, choice["kernel"], "template", choice["origin"], site.pack.name)


def _kernel_kind(layout: Layout) -> WeightKind:
    """The weight as a GPU's kernels know it. On the CPU a layout has the portable type."""
    kind, form = layout.kind, layout.form
    if form is None:
        return kind
    has_float_zeros = "float_zeros" in form.arrays or "offsets" in form.arrays
    dtype = kernel_type_name(WEIGHT_TYPES[kind.dtype], has_float_zeros)
    return replace(kind, dtype=dtype, block_rows=form.sizes["block_rows"])


def _serving_pack(layout: Layout) -> str | None:
    """The name of a pack that has kernels for a weight on the CPU, on some GPU."""
    kind = _kernel_kind(layout)
    assert layout.form is not None
    # Columns that are sorted into new groups can take any size of group.
    is_regrouped = "group_index" in layout.form.arrays or (kind.group_size or 0) % min(GROUP_SIZES)
    is_one_block = kind.block_rows >= kind.n

    def serves(format: dict[str, Any]) -> bool:
        size = format["group_size"]
        if size and kind.group_size:
            has_groups = is_regrouped or kind.group_size % size == 0
        else:
            has_groups = not size and not kind.group_size
        return bool(
            (format["weight"], format["activation"]) == (kind.dtype, kind.activation)
            and format["activation_group_size"] == (kind.activation_group_size or 0)
            and (is_one_block or kind.block_rows % format["block_rows"] == 0)
            and has_groups
        )

    packs = (p for p in known_packs() if any(map(serves, p.description["formats"].values())))
    return next((pack.name for pack in packs), None)


def _format(kind: WeightKind) -> str:
    """As a catalog names it. Kernels for small groups serve their multiples."""
    if kind.dtype == "dense":
        return "dense_channel"
    if kind.group_size is None:
        return f"{kind.dtype}_channel"
    has_blocks = kind.block_rows % BLOCK_ROWS == 0 and kind.group_size % BLOCK_COLUMNS == 0
    if kind.dtype == "fp8_e4m3" and has_blocks:
        return f"{kind.dtype}_block"
    # Columns in groups of any other size are sorted into those of whichever kernels there are.
    size = max((n for n in GROUP_SIZES if kind.group_size % n == 0), default=max(GROUP_SIZES))
    return f"{kind.dtype}_g{size}"


def _activation(kind: WeightKind) -> str:
    size = kind.activation_group_size
    return kind.activation if size is None else f"{kind.activation}_g{size}"
