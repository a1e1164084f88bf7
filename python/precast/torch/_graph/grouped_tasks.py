"""A convolution in narrow groups, with its norm and its epilogue, as one formula.

The kernel takes any batch, and has the other sizes built in. It reads the norm's own tensors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from precast._operators.routines.reference import FUNCTIONS
from precast.torch._graph.copies import Copies
from precast.torch._graph.formula_tasks import (
    FormulaTask,
    Operand,
    free_size,
    laid_out,
    new_calls,
    problem_of,
)
from precast.torch._graph.layouts import CHANNELS_LAST, Order
from precast.torch._graph.lowering import tensors, terms
from precast.torch._graph.lowering.formulas import formula_of
from precast.torch._graph.lowering.windows import Window, sums_in_groups
from precast.torch._graph.product_tasks import Convolution
from precast.torch._graph.tasks import Task, Unfit, check_counts
from precast.torch._graph.values import Values, resolve
from precast.torch._graph.weights import Form

WIDEST_GROUP = 4  # channels. The kernel uses no tensor cores, as PyTorch's for wider groups do.

_BATCH = free_size(0)
_IMAGES = ("x", "operand")
_ORDERS = {"weight": (1, 2, 3, 0)} | dict.fromkeys(_IMAGES, CHANNELS_LAST)
_NORM = ("mean", "variance", "scale", "shift")


@dataclass(frozen=True)
class Grouped(Convolution):
    limits: tuple[float | None, float | None] | None = None  # of a clamp, as the last step

    @property
    def tf32_flag(self) -> None:
        return None

    def _operands(self) -> Iterator[tuple[str, Node, Order]]:
        """Each with the order of its axes in the kernel's memory."""
        named = {"x": self.x, "weight": self.weight, "bias": self.bias, "operand": self.operand}
        named |= dict(zip(_NORM, self.norm.tensors if self.norm else (), strict=False))
        return ((name, node, _ORDERS.get(name, (0,))) for name, node in named.items() if node)

    def task(self, values: Values) -> Task:
        sizes, shape = self._sizes(values), self._shape(values)
        if sizes["padding"] is None:
            raise Unfit("it pads one side more than the other")
        check_counts(values[self.x].shape, shape)
        given, sources = {}, {}
        for name, node, order in self._operands():
            own = (_BATCH, *values[node].shape[1:]) if name in _IMAGES else values[node].shape
            dtype = self.dtype if name in _ORDERS else values[node].dtype
            memory, given[name] = laid_out(dtype, tuple(own), order)
            is_weight = name == "weight" and node in self.constants
            sources[memory] = Operand(node, Form(dtype, order), is_weight)
        window = Window.of(2, *(sizes[key] for key in ("kernel", "stride", "padding", "dilation")))
        groups = sizes["channels"] // values[self.weight].shape[1]
        sums = sums_in_groups(
            new_calls(_BATCH), given["x"], given["weight"], window, groups, (_BATCH, *shape[1:])
        )
        eps = self.norm and resolve(self.norm.eps, values)
        element = functools.partial(self._element, sums, given, eps)
        table, inputs, _ = formula_of(tensors.computed(sums.shape, self.dtype, element))
        return FormulaTask(
            problem_of(table, {_BATCH: shape[0]}),
            shape,
            CHANNELS_LAST,
            self.dtype,
            operands=tuple(sources[memory] for memory in inputs),
            reference=functools.partial(self._reference, window, groups),
        )

    def _element(self, sums: tensors.Tensor, given: dict[str, Any], eps: Any, *at: Any) -> Any:
        image, *pixel, group, own = at
        channel = group * sums.shape[-1] + own

        def of(name: str) -> Any:
            return given[name].at(*((image, channel, *pixel) if name in _IMAGES else (channel,)))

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

    def _reference(self, window: Window, groups: int, values: Values, _: Copies) -> Tensor:
        given = {name: values[node].float() for name, node, _ in self._operands()}
        settings = (window.stride, window.padding, window.dilation, groups)
        with torch.autocast("cpu", enabled=False):
            z = functional.conv2d(given["x"], given["weight"], given.get("bias"), *settings)
        if self.norm:
            eps = resolve(self.norm.eps, values)
            mean, variance, scale, shift = map(given.get, _NORM)
            z = functional.batch_norm(z, mean, variance, scale, shift, eps=eps)
        z = FUNCTIONS[self.function](z + given["operand"] if self.role == "residual" else z)
        z = z * given["operand"] if self.role == "gate" else z
        return z.clamp(*self.limits) if self.limits else z


def is_limit(argument: Any) -> bool:
    return argument is None or (isinstance(argument, int | float) and not math.isnan(argument))
