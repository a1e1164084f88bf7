"""Works out the routine and the case of a dense product from its tensors, and runs it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from precast._operators.routines.operands import result_shape
from precast._spec.catalog_text import Problem
from precast.torch._graph import weights
from precast.torch._graph.copies import Copies
from precast.torch._graph.layouts import CHANNELS_LAST, dense, pad_channels
from precast.torch._graph.options import convolution_allows_tf32, matmul_allows_tf32
from precast.torch._graph.product_weights import Layer, reader_for
from precast.torch._graph.serving import call_for, kernel_of
from precast.torch._graph.tasks import Context, Kernel, Match, Task, Unfit, check_counts
from precast.torch._graph.values import Values, example, resolve, type_name


@dataclass(frozen=True)
class Norm:
    """A batch norm in eval mode."""

    tensors: tuple[Node | None, ...]  # the mean, variance, scale and shift
    eps: Any


@dataclass(frozen=True)
class Product(Match):
    x: Node
    weight: Node
    bias: Node | None
    norm: Norm | None = None
    function: str = "none"
    role: str = "none"  # of the operand: "residual" or "gate"
    operand: Node | None = None
    constants: frozenset[Node] = frozenset()  # parameters and buffers that the graph only reads

    def takes_norm(self) -> bool:
        return False

    def takes_bias(self) -> bool:
        return self.bias is None and self.norm is None

    @property
    def tf32_flag(self) -> Callable[[], bool] | None:
        if self.dtype != torch.float32:
            return None
        return convolution_allows_tf32 if isinstance(self, Convolution) else matmul_allows_tf32

    def problem(self, kind: str, sizes: dict[str, Any], **identity: Any) -> Problem:
        return Problem(
            {"kind": kind, "dtype": type_name(self.dtype), **identity},
            {**sizes, "epilogue": self.function, "operand": self.role},
        )


@dataclass(frozen=True)
class Linear(Product):
    is_transposed: bool = False  # whether the weight is [k, n]

    def takes_norm(self) -> bool:
        return self.norm is None and example(self.x).ndim == 2

    def task(self, values: Values) -> Task:
        x, weight = values[self.x], values[self.weight]
        shape = (*x.shape[:-1], weight.shape[self.is_transposed])
        check_counts(x.shape, weight.shape, shape)
        sizes = {"m": math.prod(shape[:-1]), "n": shape[-1], "k": x.shape[-1]}
        form = weights.Form(self.dtype, (1, 0) if self.is_transposed else None)
        order = tuple(range(len(shape)))
        return _ProductTask(self.problem("linear", sizes), shape, order, self.dtype, self, form)

    def flops(self, values: Values) -> int:
        return int(2 * math.prod(values[self.x].shape[:-1]) * values[self.weight].numel())


@dataclass(frozen=True)
class BatchProduct(Product):
    def task(self, values: Values) -> Task:
        x, weight = values[self.x], values[self.weight]
        *batch, m, n = shape = self._shape(values)
        k, order = x.shape[-1], tuple(range(len(shape)))
        if weight.ndim == 2:  # every matrix of x meets the same one
            batch, m = [], math.prod(shape[:-1])
        check_counts((*batch, m, k), (*batch, k, n), shape)
        transposed = weight.stride(-2) == 1 and weight.stride(-1) != 1
        sizes = {"batch": math.prod(batch), "m": m, "n": n, "k": k}
        problem = self.problem("batch_matmul", sizes, transposed=transposed)
        swapped = (*range(len(batch)), len(batch) + 1, len(batch))
        form = weights.Form(self.dtype, swapped if transposed else None, shape=(*batch, k, n))
        return _ProductTask(problem, shape, order, self.dtype, self, form, (*shape[:-1], k))

    def flops(self, values: Values) -> int:
        return int(2 * math.prod(self._shape(values)) * values[self.x].shape[-1])

    def _shape(self, values: Values) -> tuple[int, ...]:
        x, weight = values[self.x].shape, values[self.weight].shape
        return (*torch.broadcast_shapes(x[:-2], weight[:-2]), x[-2], weight[-1])


@dataclass(frozen=True)
class Convolution(Product):
    window: dict[str, Any] = field(default_factory=dict)  # stride, padding and dilation

    def takes_norm(self) -> bool:
        return self.norm is None

    def takes_bias(self) -> bool:
        return False  # one row would broadcast over the width

    def task(self, values: Values) -> Task:
        sizes, channels = self._sizes(values), values[self.x].shape[1]
        if sizes["padding"] is None:
            raise Unfit("it pads one side more than the other")
        if sizes["kernel"] == sizes["stride"] == [1, 1] and sizes["padding"] == [0, 0]:
            rows = sizes["batch"] * sizes["height"] * sizes["width"]
            problem = self.problem("linear", {"m": rows, "n": sizes["filters"], "k": channels})
        else:
            channels = max(channels, 4) if channels <= 4 else max(channels, 8)  # for wide loads
            problem = self.problem("conv2d", sizes | {"channels": channels})
        shape = self._shape(values)
        x, weight = (values[node].shape for node in (self.x, self.weight))
        check_counts(x, shape, *((item[0], channels, *item[2:]) for item in (x, weight)))
        form = weights.Form(self.dtype, CHANNELS_LAST, channels if channels != x[1] else None)
        return _ProductTask(problem, shape, CHANNELS_LAST, self.dtype, self, form)

    def flops(self, values: Values) -> int:
        return int(2 * math.prod(self._shape(values)) * math.prod(values[self.weight].shape[1:]))

    def _sizes(self, values: Values) -> dict[str, Any]:
        batch, channels, height, width = values[self.x].shape
        filters, _, *kernel = values[self.weight].shape
        window = resolve(self.window, values)
        stride, dilation = _pair(window["stride"]), _pair(window["dilation"])
        padding: Any = 0 if window["padding"] == "valid" else window["padding"]
        if padding == "same":
            reaches = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
            padding = None if any(reach % 2 for reach in reaches) else [r // 2 for r in reaches]
        return {
            **{"batch": batch, "height": height, "width": width, "channels": channels},
            **{"filters": filters, "kernel": kernel, "stride": stride},
            **{"padding": None if padding is None else _pair(padding), "dilation": dilation},
        }

    def _shape(self, values: Values) -> tuple[int, ...]:
        sizes = self._sizes(values)
        if sizes["padding"] is None:
            return sizes["batch"], sizes["filters"], sizes["height"], sizes["width"]
        problem = self.problem("conv2d", sizes)
        batch, height, width, filters = result_shape(problem.identity, problem.case)
        return batch, filters, height, width


@dataclass(frozen=True)
class _ProductTask(Task):
    product: Product
    form: weights.Form
    x_shape: tuple[int, ...] | None = None  # to which x is broadcast

    def bind(self, values: Values, context: Context) -> Kernel:
        product, dtype, channels = self.product, self.dtype, self.form.channels
        device = values[product.x].device
        layer, allocate = self._layer(values), self.allocator(device)
        is_frozen = context.options.freeze and layer.is_constant
        call = call_for(self.problem, device, context.precision, keeps_copies=is_frozen)
        order = self.order if isinstance(product, Convolution) else None
        x_shape = None if self.x_shape == values[product.x].shape else self.x_shape
        read_weights, remark = reader_for(layer, call, values, context)

        def in_order(tensor: Tensor) -> Tensor:
            return tensor if order is None else tensor.permute(order)

        def run(values: Values, copies: Copies) -> Tensor:
            x = in_order(values[product.x])
            if x_shape is not None:
                x = x.expand(x_shape)
            x = dense(x, dtype) if channels is None else pad_channels(x, channels, dtype)
            operand = product.operand and dense(in_order(values[product.operand]), dtype)
            weight, bias = read_weights(values, copies)
            y = allocate()
            call(in_order(y), x=x, weight=weight, bias=bias, operand=operand)
            return y

        return kernel_of(run, call, remark)

    def _layer(self, values: Values) -> Layer:
        product, norm = self.product, self.product.norm
        return Layer(
            weight=product.weight,
            bias=product.bias,
            norm=() if norm is None else norm.tensors,
            eps=None if norm is None else resolve(norm.eps, values),
            form=self.form,
            constants=product.constants,
        )


def _pair(value: Any) -> list[int]:
    items = list(value) if isinstance(value, tuple | list) else [value]
    return items * 2 if len(items) == 1 else items
