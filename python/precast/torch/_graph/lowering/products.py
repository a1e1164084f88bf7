"""Dense convolutions and matrix products, as calls of the routines or of the CPU's product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from precast._spec.catalog_text import Problem
from precast._spec.epilogues import CASE_CODES
from precast._spec.model_graph import CPU
from precast._spec.routines import CONV_PAIRS
from precast.torch._graph.layouts import CHANNELS_LAST
from precast.torch._graph.lowering import terms
from precast.torch._graph.lowering.calls import Call, Calls
from precast.torch._graph.lowering.movement import spread
from precast.torch._graph.lowering.rules import Declined, Site, rule
from precast.torch._graph.lowering.sizes import Shape, product, quotient, tidy
from precast.torch._graph.lowering.tensors import Tensor, computed, constant, in_memory
from precast.torch._graph.lowering.terms import Memory, Term
from precast.torch._graph.lowering.windows import Window, convolve_in_groups
from precast.torch._graph.values import type_name

_STRIP = 16  # filters that lie side by side in the weight of the CPU's product
_CHANNELS_FIRST = (0, 3, 1, 2)


@dataclass(frozen=True)
class Epilogue:
    """`function(product + bias + residual) * gate`."""

    bias: Tensor | None = None
    function: str = "none"
    role: str = "none"
    operand: Tensor | None = None


def _multiply(
    site: Site, kind: str, sizes: dict[str, Any], x: Tensor, weight: Tensor, epilogue: Epilogue
) -> Memory:
    """The operands have the shapes that the routine of this kind takes, up to reshaping."""
    calls, dtype = site.calls, site.dtype
    if not dtype.is_floating_point:
        raise Declined
    identity: dict[str, Any] = {"dtype": type_name(dtype)}
    weight, y = calls.converted(weight, dtype), Memory(dtype, product(site.shape))
    case = sizes | {"epilogue": epilogue.function, "operand": epilogue.role}
    needs: Any
    if calls.target == CPU:
        case = _for_cpu(kind, case)
        weight = _in_strips(
            calls, weight if kind == "batch_matmul" else weight.expanded((1, *weight.shape))
        )
        operator, needs = "_cpu_product", {"kind": "cpu_product", "dtypes": identity["dtype"]}
    else:
        if kind == "batch_matmul":
            identity["transposed"] = not weight.transposed().is_dense
            weight = weight if identity["transposed"] else weight.transposed()
        operator, needs = kind, Problem({"kind": kind, **identity}, case)
    inputs = {"x": calls.dense(x.cast(dtype)), "weight": calls.dense(weight)}
    if epilogue.bias:
        inputs["bias"] = calls.dense(calls.converted(epilogue.bias, torch.float32))
    if epilogue.operand:
        inputs[epilogue.role] = calls.dense(epilogue.operand)
    calls.add(Call(operator, needs, _flat(case), inputs, {"y": y}, identity))
    return y


def _for_cpu(kind: str, case: dict[str, Any]) -> dict[str, Any]:
    """A matrix is a batch of images of one pixel."""
    names = {"batch": "matrices", "m": "batch", "n": "filters", "k": "channels"}
    return case if kind == "conv2d" else {names.get(key, key): v for key, v in case.items()}


def _flat(case: dict[str, Any]) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    for key, value in case.items():
        if key in CONV_PAIRS:
            sizes |= {f"{key}.{axis}": size for axis, size in enumerate(value)}
        else:
            sizes[key] = CASE_CODES[key][value] if key in CASE_CODES else value
    return sizes


def _in_strips(calls: Calls, weight: Tensor) -> Tensor:
    """`weight` has an axis of matrices, one of filters, and then those of a filter."""
    matrices, filters, *others = weight.shape
    strips = quotient(filters + _STRIP - 1, _STRIP)
    if weight.data is not None:
        data = torch.nn.functional.pad(weight.data.flatten(2), (0, 0, 0, -filters % _STRIP))
        return constant(data.unflatten(1, (strips, _STRIP)).mT)
    weight = calls.reusable(weight).padded(1, 0, strips * _STRIP, 0)
    return computed(
        (matrices, strips, *others, _STRIP),
        weight.dtype,
        lambda matrix, strip, *at: weight.at(matrix, strip * _STRIP + at[-1], *at[:-1]),
    )


def linear(site: Site, x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """The weight is [n, k]."""
    n, k = weight.shape
    sizes = {"m": product(site.shape[:-1]), "n": n, "k": k}
    return in_memory(_multiply(site, "linear", sizes, x, weight, epilogue), site.shape)


def matmul(site: Site, x: Tensor, other: Tensor, epilogue: Epilogue) -> Tensor:
    """Both have at least two axes."""
    if other.rank == 2 and other.data is not None:
        return linear(site, x, other.transposed(), epilogue)
    *batch, m, n = site.shape
    calls, k = site.calls, x.shape[-1]
    if other.rank == 2:  # Every matrix of x meets the same one.
        batch, m = [], product(site.shape[:-1])
    else:
        x = calls.broadcast(x, (*batch, m, k))
    weight = calls.broadcast(other, (*batch, k, n)).transposed()
    weight = calls.reshaped(weight, (product(batch), n, k))
    sizes = {"batch": product(batch), "m": m, "n": n, "k": k}
    return in_memory(_multiply(site, "batch_matmul", sizes, x, weight, epilogue), site.shape)


def window_of(weight: Tensor, stride: Any, padding: Any, dilation: Any) -> Window:
    kernel = weight.shape[2:]
    window = Window.of(
        len(kernel), kernel, stride, 0 if isinstance(padding, str) else padding, dilation
    )
    if padding != "same":
        return window
    reaches = (step * (size - 1) for step, size in zip(window.dilation, kernel, strict=True))
    return replace(window, padding=tuple(reach // 2 for reach in reaches))


def convolve(site: Site, x: Tensor, weight: Tensor, window: Window, epilogue: Epilogue) -> Tensor:
    """Of one group, over a batch of images with two axes."""
    calls, (batch, filters, *results) = site.calls, site.shape
    x, weight = x.permuted(CHANNELS_LAST), weight.permuted(CHANNELS_LAST)
    if epilogue.operand:
        epilogue = replace(epilogue, operand=epilogue.operand.permuted(CHANNELS_LAST))
    for axis in range(2):  # The routine pads both sides alike, which "same" may not.
        reach = window.dilation[axis] * (window.kernel[axis] - 1)
        keeps_size = window.stride[axis] == 1 and results[axis] == x.shape[axis + 1]
        if keeps_size and reach == 2 * window.padding[axis] + 1:
            x = x.padded(axis + 1, 0, x.shape[axis + 1] + 1, 0)
    is_tiling = window.kernel == window.stride and window.dilation == (1, 1)
    if is_tiling and window.padding == (0, 0) and (window.kernel == (1, 1) or not x.is_dense):
        x, weight = _as_patches(x, weight, results)
        sizes = {"m": product((batch, *results)), "n": filters, "k": product(weight.shape[1:])}
        y = _multiply(site, "linear", sizes, x, weight, epilogue)
    else:
        if calls.target != CPU and isinstance(x.shape[3], int) and x.shape[3] not in (4, 8):
            x, weight = (_with_channels(item) for item in (x, weight))
        sizes = dict(zip(("batch", "height", "width", "channels"), x.shape, strict=True))
        sizes |= {"filters": filters} | {pair: list(getattr(window, pair)) for pair in CONV_PAIRS}
        y = _multiply(site, "conv2d", sizes, x, weight, epilogue)
    return in_memory(y, (batch, *results, filters)).permuted(_CHANNELS_FIRST)


def _as_patches(x: Tensor, weight: Tensor, results: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Where windows do not overlap, the copy that orders x can make a row of each."""
    weight = weight.permuted(_CHANNELS_FIRST)
    height, width = weight.shape[2:]

    def element(image: Term, down: Term, across: Term, channel: Term, *tap: Term) -> Term:
        return x.at(image, down * height + tap[0], across * width + tap[1], channel)

    return computed((x.shape[0], *results, *weight.shape[1:]), x.dtype, element), weight


def _with_channels(tensor: Tensor) -> Tensor:
    """A GPU's wide loads need at least 4 or 8 of them."""
    channels = tensor.shape[3]
    wanted = max(channels, 4 if channels <= 4 else 8)
    if wanted == channels:
        return tensor
    if tensor.data is not None:
        return constant(torch.nn.functional.pad(tensor.data, (0, wanted - channels)))
    return tensor.padded(3, 0, wanted, 0)


def resized(site: Site, shape: Shape, dtype: torch.dtype | None = None) -> Site:
    result = site.results[0]._replace(shape=shape, dtype=dtype or site.dtype)
    return replace(site, results=(result,))


@rule("conv1d conv2d conv3d")
def _convolution(site: Site, x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
    calls, (*sizes, groups), shape = site.calls, settings, site.shape
    if not site.dtype.is_floating_point:
        raise Declined
    window = window_of(weight, *sizes)
    if x.rank < weight.rank:
        x, shape = calls.reshaped(x, (1, *x.shape)), (1, *shape)
    if groups != 1 or x.rank > 4:
        y = convolve_in_groups(calls, x.cast(site.dtype), weight, window, groups, shape)
        if bias is not None:
            bias = calls.reshaped(bias, (shape[1], *[1] * (x.rank - 2)))
            y = resized(site, shape).elementwise(Term.__add__, y, bias)
        return calls.reshaped(y, site.shape)
    if x.rank == 3:
        x, weight = (
            calls.reshaped(item, (*item.shape[:2], 1, item.shape[2])) for item in (x, weight)
        )
        shape = (*shape[:2], 1, shape[2])
        window = Window(*((int(p != "padding"), *getattr(window, p)) for p in CONV_PAIRS))
    y = convolve(resized(site, shape), x, weight, window, Epilogue(bias))
    return calls.reshaped(y, site.shape)


@rule("convolution")
def _any_convolution(site: Site, x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Any:
    """A transposed one is a plain one over x with zeros between its pixels."""
    *sizes, is_transposed, _, groups = settings
    if not is_transposed:
        return _convolution(site, x, weight, bias, *sizes, groups)
    window, x = window_of(weight, *sizes), site.calls.reusable(x)
    for axis, (size, stride, padding, dilation) in enumerate(
        zip(window.kernel, window.stride, window.padding, window.dilation, strict=True), 2
    ):
        reach = dilation * (size - 1)
        x = spread(x, axis, stride).padded(axis, reach - padding, tidy(site.shape[axis] + reach), 0)
    flipped = _flipped(site.calls, weight, groups)
    return _convolution(site, x, flipped, bias, 1, 0, window.dilation, groups)


def _flipped(calls: Calls, weight: Tensor, groups: int) -> Tensor:
    """Its taps are reversed, and within each group its channels and its filters change places."""
    if weight.data is not None:
        data = weight.data.flip(list(range(2, weight.rank))).unflatten(0, (groups, -1))
        return constant(data.transpose(1, 2).flatten(0, 1))
    channels, each, *taps = weight.shape
    for axis, size in enumerate(taps, 2):
        weight = weight.sliced(axis, size - 1, size, -1)
    weight = calls.reshaped(weight, (groups, quotient(channels, groups), each, *taps))
    return calls.reshaped(weight.transposed(1, 2), (groups * each, weight.shape[1], *taps))


@rule("matmul mm bmm mv dot")
def _matmul(site: Site, x: Tensor, other: Tensor) -> Tensor:
    calls, shape = site.calls, list(site.shape)
    if other.rank == 1:
        other, shape = calls.reshaped(other, (*other.shape, 1)), [*shape, 1]
    if x.rank == 1:
        x, shape = calls.reshaped(x, (1, *x.shape)), [*shape[:-1], 1, shape[-1]]
    return calls.reshaped(matmul(resized(site, tuple(shape)), x, other, Epilogue()), site.shape)


@rule("linear")
def _linear(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.rank != 2 or (bias and bias.shape != site.shape[-1:]):
        raise Declined
    return linear(site, x, weight, Epilogue(bias))


@rule("addmm baddbmm")
def _addmm(site: Site, addend: Tensor, x: Tensor, other: Tensor, *factors: Any) -> Tensor:
    beta, alpha = factors
    if (beta, alpha) == (1, 1) and addend.shape == site.shape[-1:]:
        return matmul(site, x, other, Epilogue(addend))

    def total(term: Term, extra: Term) -> Any:
        return term * alpha + (0 if beta == 0 else terms.to(terms.FLOAT, extra) * beta)

    return site.elementwise(total, matmul(site, x, other, Epilogue()), addend)
