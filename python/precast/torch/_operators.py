"""The operator `precast::matmul`, and a way around torch's dispatcher."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from precast._operators.matmul.activations import result_type_name, usual_result_type
from precast._operators.matmul.call import result_code
from precast._operators.matmul.cpu import cpu_matmul
from precast._operators.matmul.epilogues import epilogue_of
from precast._operators.matmul.gpu import GPU_CALLS, gpu_call_for
from precast._spec.errors import InputError, UnsupportedError
from precast._weights import QuantizedWeight
from precast.torch._binding import SITES, check_place, parts_of, site_of
from precast.torch._layout import parse_layout
from precast.torch._watchers import has_other_derivatives, is_watched

HALVES = (torch.float16, torch.bfloat16)
_BYTE = torch.uint8
_NO_GRADIENT = (
    "a gradient was asked of a Precast matmul, which is for inference only: "
    "train with float weights and quantise afterwards, or detach the layer's input"
)


def matmul(
    x: Tensor,
    weight: Tensor,
    layout: str,
    bias: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: str | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """`precast.matmul` for the tensor and the layout that `prepare` gave.

    Whatever traces or watches a call sees the operator `torch.ops.precast.matmul`. Any other
    call skips the dispatcher, which would more than double its host time.
    A residual or gate may have any strides, and is copied if the kernels cannot read it.
    """
    if _is_compiling():
        return _operator(x, weight, layout, bias, x_scale, out_dtype, epilogue, residual, gate)
    return _call(x, weight, layout, bias, x_scale, out_dtype, epilogue, residual, gate)


def _call(
    x: Tensor,
    weight: Tensor,
    layout: str,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: str | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Goes through torch's dispatcher only if something there has a part in the call."""
    if (
        type(x) is not Tensor
        or is_watched((x, weight, bias, x_scale, residual, gate))
        or (
            _is_grad_enabled()
            and (
                x.requires_grad
                or (bias is not None and bias.requires_grad)
                or (x_scale is not None and x_scale.requires_grad)
                or (residual is not None and residual.requires_grad)
                or (gate is not None and gate.requires_grad)
            )
        )
    ):
        if has_other_derivatives(x, bias, x_scale, residual, gate):
            raise UnsupportedError(_NO_GRADIENT)
        return _dispatch(x, weight, layout, bias, x_scale, out_dtype, epilogue, residual, gate)
    return _multiply(x, weight, layout, bias, x_scale, out_dtype, epilogue, residual, gate)


def _multiply(
    x: Tensor,
    weight: Tensor,
    layout: str,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: str | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    is_plain = epilogue is None and residual is None and gate is None
    fused = None if is_plain else epilogue_of(epilogue, residual, gate)
    known = SITES.get((layout, weight.get_device()))
    if known and weight.shape == known[1] and weight.dtype is _BYTE and weight.is_contiguous():
        site = known[0]
    elif weight.is_cuda:
        site = site_of(weight, layout)
    elif weight.is_meta:
        return _describe_result(
            x, weight, layout, bias, x_scale, out_dtype, epilogue, residual, gate
        )
    else:
        kind = parse_layout(layout).kind
        return cpu_matmul(
            *(x, QuantizedWeight._of(parts_of(weight, layout)), kind.activation, bias, None),
            activation_group_size=kind.activation_group_size,
            x_scale=x_scale,
            out_dtype=out_dtype,
            epilogue=fused,
        )
    call = GPU_CALLS.get(type(x)) or gpu_call_for(x)
    result = 0 if out_dtype is None else result_code(out_dtype)
    fused = fused and fused.converted(_in_even_rows)
    return call(x, site, weight.data_ptr(), bias, None, x_scale, result, fused)


def _in_even_rows(operand: Any, name: str) -> Any:
    """A compiler chooses the strides of an operator's inputs, so none may be refused."""
    if not isinstance(operand, Tensor) or operand.is_contiguous():
        return operand
    rows = operand.reshape(-1, operand.shape[-1])
    is_readable = rows.stride(1) == 1 and rows.stride(0) >= rows.shape[1]
    return (rows if is_readable else rows.contiguous()).view(operand.shape)


def _describe_result(
    x: Tensor,
    weight: Tensor,
    layout: str,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: str | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """It reads only the layout, so tracing needs no GPU and puts no guard on the rows of x."""
    check_place(weight, layout)
    fused = epilogue_of(epilogue, residual, gate)
    inputs = {"x": x} | (fused.operands() if fused else {})
    for name, tensor in inputs.items():
        if tensor.device != weight.device:
            fix = "load the weight first" if weight.is_meta else f"move {name} there"
            raise InputError(
                f"{name} is on {tensor.device}, but the weight is on {weight.device}: {fix}"
            )
    kind = parse_layout(layout).kind
    is_packed = kind.activation == "int4" and x.dtype not in HALVES
    columns = -(-kind.k // 2) if is_packed else kind.k
    if x.ndim == 0 or x.shape[-1] != columns:
        raise InputError(
            f"x has shape {list(x.shape)}, but the weight has K = {kind.k}: "
            f"pass x of shape [..., {columns}]"
        )
    inputs |= {} if bias is None else {"bias": bias}
    types = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in inputs.items()}
    result_type = usual_result_type(types) if out_dtype is None else result_type_name(out_dtype)
    shape = (*x.shape[:-1], kind.n)
    if fused:
        fused.check(shape, result_type, types)
    return x.new_empty(shape, dtype=getattr(torch, result_type))


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.inputs = [(a.shape, a.dtype) if isinstance(a, Tensor) else None for a in inputs]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """torch.compile traces this even for inference, so the error waits inside an operator."""
    # The dispatcher leaves out trailing arguments that have their defaults.
    return tuple(
        torch.ops.precast.no_gradient(gradient, *description) if is_needed else None
        for description, is_needed in zip(ctx.inputs, ctx.needs_input_grad, strict=False)
    )


def _refuse_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> NoReturn:
    raise UnsupportedError(_NO_GRADIENT)


def _describe_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled

# `torch.library.custom_op` would import Dynamo on the first call, which takes seconds.
_library = torch.library.Library("precast", "DEF")
_library.define(
    "matmul(Tensor x, Tensor weight, str layout, Tensor? bias=None, Tensor? x_scale=None, "
    "ScalarType? out_dtype=None, str? epilogue=None, Tensor? residual=None, Tensor? gate=None) "
    "-> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define("no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")
_library.impl("matmul", _multiply, "CompositeExplicitAutograd")
_library.impl("no_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("precast::matmul", _describe_result, lib=_library)
torch.library.register_fake("precast::no_gradient", _describe_gradient, lib=_library)
torch.library.register_autograd(
    "precast::matmul", _backward, setup_context=_keep_inputs, lib=_library
)
_operator = torch.ops.precast.matmul.default
# A compiled graph calls the operator itself, so that skips the dispatcher too.
_dispatch, _operator._op = _operator._op, _call
