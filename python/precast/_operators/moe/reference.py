"""The plain NumPy layer: the path for CPU arrays, and the oracle for the kernels."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._operators.matmul.activations import activation_values, quantize_activations
from precast._operators.matmul.epilogues import Floats
from precast._operators.matmul.reference import reference_matmul
from precast._operators.moe.layer import Layer, Settings
from precast._spec.dtypes import HALF_TYPES
from precast._weights import QuantizedWeight
from precast._weights.parts import Parts


def reference_moe(
    x: NDArray[Any],
    layer: Layer,
    ids: NDArray[Any],
    weights: NDArray[Any],
    expert_map: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """Sums are exact. It rounds to x's type where the kernels do: after each product, and in y."""
    local = local_experts(ids, layer.settings.experts, expert_map)
    y = np.zeros(x.shape, np.float64)
    with np.errstate(all="ignore"):  # As in a kernel, NaN and infinity pass without a warning.
        for expert in np.unique(local[local >= 0]):
            tokens, slots = np.nonzero(local == expert)
            rows, factors = x[tokens], weights[tokens, slots, None].astype(np.float32)
            if layer.settings.weights_on_input:
                rows = (rows.astype(np.float32) * factors).astype(x.dtype)
                factors = np.ones_like(factors)
            np.add.at(y, tokens, expert_result(rows, layer, expert).astype(np.float64) * factors)
        return y.astype(x.dtype)


def local_experts(ids: NDArray[Any], count: int, expert_map: NDArray[Any] | None) -> NDArray[Any]:
    """-1 where this layer has no expert for a slot."""
    table = np.arange(count) if expert_map is None else expert_map
    table = np.append(np.where((table >= 0) & (table < count), table, -1), [-1])
    return table.take(np.where((ids >= 0) & (ids < len(table)), ids, -1))


def expert_result(x: NDArray[Any], layer: Layer, expert: int) -> NDArray[Any]:
    matrices = layer.gate_up.of_expert(expert)
    sums = [
        _product(x, matrix, layer.settings, layer.gate_up_bias, expert * len(matrices) + half)
        for half, matrix in enumerate(matrices)
    ]
    inner = layer.settings.function.apply(sums[0], sums[1] if len(sums) > 1 else None)
    (down,) = layer.down.of_expert(expert)
    result = _product(inner.astype(x.dtype), down, layer.settings, layer.down_bias, expert)
    return result.astype(x.dtype)


def _product(
    x: NDArray[Any], matrix: Parts, settings: Settings, biases: NDArray[Any] | None, number: int
) -> Floats:
    if settings.activation not in HALF_TYPES:
        grouping = settings.activation_group_size, matrix.group_offset
        codes, scales = quantize_activations(x, settings.activation, *grouping)
        x = activation_values(codes, settings.activation, matrix.k, *grouping, scales)
    bias = None if biases is None else biases[number]
    return reference_matmul(x, QuantizedWeight._of(matrix), bias, np.float64)
