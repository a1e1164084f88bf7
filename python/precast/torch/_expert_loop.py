"""Experts that run one after another, for a model whose layer the fused kernels cannot serve."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import asdict

import torch
from torch import Tensor, nn
from torch.nn import functional

from precast._weights import QuantizedWeight
from precast.torch._expert_matrices import Matrices, Matrix
from precast.torch._float_experts import activate
from precast.torch._linear import Linear, Options


class ExpertLoop:
    """It is no module, since the layer that owns it stores the weights and moves them."""

    def __init__(
        self, matrices: Matrices, device: torch.device, dtype: torch.dtype, options: Options
    ) -> None:
        self._experts = [
            [_product(matrix, device, dtype, options) for matrix in expert.values()]
            for expert in matrices
        ]

    def run(
        self, module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor, weights_on_input: bool
    ) -> Tensor:
        """`module` is the model's own, whose function lies between the two products."""
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            if not 0 <= expert < len(self._experts):
                continue
            tokens, slots = torch.where(ids == expert)
            rows, factors = x[tokens], weights[tokens, slots, None]
            if weights_on_input:
                rows = (rows * factors).to(x.dtype)
            *first, down = self._experts[expert]
            y = down(activate(module, [product(rows) for product in first])).float()
            total.index_add_(0, tokens, y if weights_on_input else y * factors)
        return total.to(x.dtype)


def _product(
    matrix: Matrix, device: torch.device, dtype: torch.dtype, options: Options
) -> Callable[[Tensor], Tensor]:
    weight = QuantizedWeight._of(matrix.parts)
    if not matrix.parts.code_type.is_dense:
        return Linear.from_weight(
            weight, matrix.bias, device, dtype, input_scale=matrix.input_scale, **asdict(options)
        )
    values = torch.from_numpy(weight.dequantize()).to(device, dtype)
    bias = None if matrix.bias is None else torch.tensor(matrix.bias, dtype=dtype, device=device)
    return functools.partial(functional.linear, weight=values, bias=bias)
