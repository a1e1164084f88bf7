"""The operator `precast::matmul`, and a way around torch's dispatcher."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from precast._operators.matmul.activations import result_type_name, usual_result_type
from precast._operators.matmul.call import result_code
from precast._operators.matmul.cpu import cpu_matmul
from precast._operators.matmul.epilogues import epilogue_of
from precast._operators.matmul.gpu import GPU_CALLS, gpu_call_for
from precast._spec.errors import InputError, UnsupportedError
from precast.torch._binding import SITES, check_place, check_together, site_of
from precast.torch._cpu_binding import weight_on_cpu
from precast.torch._layout import parse_layout
from precast.torch._registration import NO_GRADIENT, register
from precast.torch._watchers import has_other_derivatives, is_watched

HALVES = (torch.float16, torch.bfloat16)
_BYTE = torch.uint8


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
            raise UnsupportedError(NO_GRADIENT)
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
        return cpu_matmul(
            x,
            weight_on_cpu(weight, layout),
            parse_layout(layout).kind,
            bias=bias,
            out=None,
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
    check_together(weight, inputs)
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


_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled

_operator, _dispatch = register(
    "matmul(Tensor x, Tensor weight, str layout, Tensor? bias=None, Tensor? x_scale=None, "
    "ScalarType? out_dtype=None, str? epilogue=None, Tensor? residual=None, Tensor? gate=None) "
    "-> Tensor",
    _multiply,
    _describe_result,
    _call,
)
