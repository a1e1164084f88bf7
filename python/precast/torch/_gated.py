"""The operators `precast::gated_matmul` and `precast::gated_activation`."""

from __future__ import annotations

import torch
from torch import Tensor

from precast._operators.gated import activation
from precast._operators.gated.matmul import checked_result_type, run_gated
from precast._operators.operands import given_arrays
from precast.torch._binding import check_together, site_of
from precast.torch._layout import parse_layout
from precast.torch._operators import matmul
from precast.torch._registration import register


def gated_matmul(
    x: Tensor,
    weight: Tensor,
    layout: str,
    bias: Tensor | None = None,
    *,
    function: str = "silu",
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`precast.gated_matmul` for the tensor and the layout that `prepare` gave."""
    result: Tensor = _matmul(x, weight, layout, bias, function, x_scale, out_dtype)
    return result


def gated_activation(gate: Tensor, up: Tensor, *, function: str = "silu") -> Tensor:
    """`precast.gated_activation`, as an operator that torch can trace."""
    result: Tensor = _activation(gate, up, function)
    return result


def _multiply(
    x: Tensor,
    weight: Tensor,
    layout: str,
    bias: Tensor | None = None,
    function: str = "silu",
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    def product(dtype: str) -> Tensor:
        return matmul(x, weight, layout, bias, x_scale=x_scale, out_dtype=getattr(torch, dtype))

    arrays = given_arrays({"x": x}, {"bias": bias, "x_scale": x_scale})
    place = (site_of(weight, layout), weight.data_ptr()) if weight.is_cuda else None
    with torch.no_grad():
        y: Tensor = run_gated(
            parse_layout(layout).kind, place, arrays, function, out_dtype, product
        )
    return y


def _describe_product(
    x: Tensor,
    weight: Tensor,
    layout: str,
    bias: Tensor | None = None,
    function: str = "silu",
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    kind, arrays = parse_layout(layout).kind, given_arrays({"x": x}, {"bias": bias})
    check_together(weight, arrays)
    dtype = checked_result_type(kind, arrays, function, out_dtype)
    return x.new_empty((x.shape[0], kind.n // 2), dtype=getattr(torch, dtype))


def _activate(gate: Tensor, up: Tensor, function: str = "silu") -> Tensor:
    result: Tensor = activation.gated_activation(gate, up, function=function)
    return result


def _describe_activation(gate: Tensor, up: Tensor, function: str = "silu") -> Tensor:
    activation.function_code(function)
    activation.check_arrays({"gate": gate, "up": up})
    return gate.new_empty(gate.shape)


_matmul, _ = register(
    'gated_matmul(Tensor x, Tensor weight, str layout, Tensor? bias=None, str function="silu", '
    "Tensor? x_scale=None, ScalarType? out_dtype=None) -> Tensor",
    _multiply,
    _describe_product,
)
_activation, _ = register(
    'gated_activation(Tensor gate, Tensor up, str function="silu") -> Tensor',
    _activate,
    _describe_activation,
)
