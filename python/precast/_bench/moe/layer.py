"""A random layer of experts on a GPU, and every result that one of its experts can give.

As in the matmul's trial, each matrix repeats a few rows, and so does x. The experts share their
codes and repeat a few factors and biases, so the reference stays small at any size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast import _driver
from precast._operators.matmul import bounds
from precast._operators.matmul.activations import activation_values, quantize_activations
from precast._operators.matmul.epilogues import Floats
from precast._operators.matmul.kernel_weight import arrays_of, lay_out
from precast._operators.matmul.operands import random_weight, random_x
from precast._operators.moe.function import Function
from precast._packs.operators import PackedOperator
from precast._packs.pack import Pack, WeightKind
from precast._spec.dtypes import ACTIVATION_TYPES, HALF_TYPES
from precast._spec.experts import MATRIX_ALIGNMENT
from precast._spec.expression import round_up
from precast._weights.formats import group_count
from precast._weights.parts import GROUP_ARRAYS

ROW_PERIOD, BLOCK_PERIOD, TOKEN_PERIOD, EXPERT_PERIOD = 67, 3, 5, 11
L2_MULTIPLE = 2.5  # this many times the L2 cache passes between two uses of an expert
_MOST_COPIES = 64
_FP8_ROUNDOFF = {"fp8_e4m3": 2.0**-4, "fp8_e5m2": 2.0**-3}
_SMALLEST_STEP = 2.0**-24  # between float16's numbers


class Estimate(NamedTuple):
    """Exact values [experts, tokens, columns], and the variance of a right kernel's errors."""

    values: Floats
    variance: Floats

    def rounded(self, roundoff: float) -> Estimate:
        error = bounds.AVERAGE_ROUNDING * roundoff * np.abs(self.values) + _SMALLEST_STEP
        return Estimate(self.values, self.variance + np.square(error))


def uploaded(device: _driver.Device, period: NDArray[Any], rows: int = 0) -> _driver.Buffer:
    """A buffer with the array, or with its rows repeated up to `rows`."""
    stream, rows = _driver.stream_of(device), rows or len(period)
    buffer = _driver.Buffer(device, rows * period[0].nbytes)
    stream.upload(buffer.address, period[:rows])
    stream.repeat(buffer.address, period[:rows].nbytes, buffer.size)
    return buffer


def _wrapped(array: NDArray[Any], columns: int) -> NDArray[Any]:
    return array.take(np.arange(columns), axis=-1, mode="wrap")


class _Matrix:
    """One of an expert's two or three matrices."""

    def __init__(
        self, pack: Pack, kind: WeightKind, device: _driver.Device, seed: int, has_biases: bool
    ) -> None:
        self._device, self._kind = device, kind
        self.plan = pack.plan(kind, device.ordinal)
        self.size = round_up(self.plan.prepared_bytes(), MATRIX_ALIGNMENT)
        self._roundings = pack.family(kind, device.ordinal)["roundings"]
        rows = ROW_PERIOD if kind.block_rows == 1 else BLOCK_PERIOD * kind.block_rows
        random = np.random.default_rng([kind.n, kind.k, seed])
        self._period = random_weight(replace(kind, n=min(kind.n, rows)), random)
        if self._period.table is not None:  # which a layer's matrices must share
            self._period = replace(self._period, table=np.arange(-2, 2, 0.25, dtype=np.float32))
        self._factors = random.permutation(np.linspace(0.5, 1, EXPERT_PERIOD, dtype=np.float32))
        self._biases = random.standard_normal((EXPERT_PERIOD, self._period.shape[0]), np.float32)
        self._biases *= has_biases

    def biases(self) -> NDArray[np.float32]:
        return _wrapped(self._biases, self._kind.n)

    def lay_out(self, target: int, stride: int, experts: int) -> None:
        """Only the first period of experts."""
        stream, arrays = _driver.stream_of(self._device), arrays_of(self._period)
        rows = dict.fromkeys(GROUP_ARRAYS, group_count(self._kind.n, self._kind.block_rows))
        rows["codes"] = self._kind.n
        sources = {
            name: uploaded(self._device, np.atleast_2d(array), rows.get(name, 1))
            for name, array in arrays.items()
        }
        addresses = {name: buffer.address for name, buffer in sources.items()}
        for expert, factor in enumerate(self._factors[:experts]):
            stream.upload(addresses["global_scale"], arrays["global_scale"] * factor)
            lay_out(self.plan, arrays, addresses, target + expert * stride, stream.handle)
        stream.synchronize()

    def product(self, x: Estimate) -> Estimate:
        """x has one period of its columns, whose repeats may or may not share their errors."""
        kind, factors = self._kind, self._factors[:, None, None]
        weight = self._period.dequantize_rows(slice(None))
        squares = bounds.squared_sizes(self._period, weight)

        def folded(array: NDArray[Any]) -> NDArray[Any]:
            period = x.values.shape[-1]
            whole = np.pad(array, ((0, 0), (0, -kind.k % period)))
            return np.asarray(whole.reshape(len(array), -1, period).sum(1, np.float64).T)

        sums = x.values @ folded(weight) * factors
        spread = np.sqrt(np.square(x.values) @ folded(squares)) * factors
        own = bounds.slack(sums, spread, kind.k, kind.activation, "float32", self._roundings)
        carried = x.variance @ np.maximum(np.square(folded(weight)), folded(squares))
        variance = np.square(own / bounds.DEVIATIONS) + carried * np.square(factors)
        return Estimate(sums + self._biases[:, None], variance)


class RandomLayer:
    """Only a `cold` one holds the copies of its weights that timing needs."""

    def __init__(
        self,
        row: PackedOperator,
        device: _driver.Device,
        sizes: Mapping[str, int],
        function: Function,
        *,
        has_biases: bool = False,
        cold: bool = False,
    ) -> None:
        self.row, self.device, self.sizes, self.function = row, device, sizes, function
        self.dtype, format = row.identity["dtype"], row.identity["format"]
        hidden, inner, experts = sizes["hidden"], sizes["inner"], sizes["experts"]
        self._kind = row.pack.kind(format, inner, hidden)
        first = [
            _Matrix(row.pack, self._kind, device, half, has_biases)
            for half in range(1 + sizes["gated"])
        ]
        down = _Matrix(row.pack, row.pack.kind(format, hidden, inner), device, 2, has_biases)
        self.expert_bytes = sum(matrix.size for matrix in (*first, down))
        needed = math.ceil(L2_MULTIPLE * device.l2_bytes / (self.expert_bytes * experts))
        self.copies = min(needed, _MOST_COPIES) if cold else 1
        self._stacks = {"gate_up": self._stack(first), "down": self._stack([down])}
        self._biases = {
            name: uploaded(device, np.hstack([matrix.biases() for matrix in matrices]), experts)
            for name, matrices in (("gate_up_bias", first), ("down_bias", [down]))
            if has_biases
        }
        self.plan = down.plan
        x = random_x(TOKEN_PERIOD, hidden, np.random.default_rng(hidden))
        self.x = x.astype(ACTIVATION_TYPES[self.dtype].storage)
        inner_values = self._activated([matrix.product(self._first_x()) for matrix in first])
        self.results = down.product(inner_values).rounded(bounds.UNIT_ROUNDOFF[self.dtype])

    def addresses(self, copy: int) -> dict[str, int]:
        """Of the operands that a layer holds."""
        found = {name: buffer.address for name, buffer in self._biases.items()}
        for name, buffer in self._stacks.items():
            found[name] = buffer.address + buffer.size // self.copies * (copy % self.copies)
        return found

    def _stack(self, matrices: list[_Matrix]) -> _driver.Buffer:
        experts, stride = self.sizes["experts"], matrices[0].size * len(matrices)
        stream = _driver.stream_of(self.device)
        buffer = _driver.Buffer(self.device, self.copies * experts * stride)
        for half, matrix in enumerate(matrices):
            matrix.lay_out(buffer.address + half * matrix.size, stride, experts)
        stream.repeat(buffer.address, EXPERT_PERIOD * stride, experts * stride)
        stream.repeat(buffer.address, experts * stride, buffer.size)
        return buffer

    def _first_x(self) -> Estimate:
        """The kernels quantise it exactly as the host does."""
        activation, group_size = self._kind.activation, self._kind.activation_group_size
        values = self.x.astype(np.float64)
        if activation not in HALF_TYPES:
            codes, scales = quantize_activations(self.x, activation, group_size, 0)
            values = activation_values(codes, activation, self._kind.k, group_size, 0, scales)
        return Estimate(values, np.zeros_like(values))

    def _activated(self, halves: list[Estimate]) -> Estimate:
        def apply(operands: list[Floats]) -> Floats:
            return self.function.apply(operands[0], operands[1] if len(operands) > 1 else None)

        exact = [half.values for half in halves]
        inner = Estimate(values := apply(exact), np.zeros_like(values))
        for number, half in enumerate(halves):
            reach = bounds.DEVIATIONS * np.sqrt(half.variance)
            moved = [
                [*exact[:number], half.values + s * reach, *exact[number + 1 :]] for s in (-1, 1)
            ]
            change = np.maximum(*(np.abs(apply(operands) - values) for operands in moved))
            inner.variance[...] += np.square(change / bounds.DEVIATIONS)
        inner = inner.rounded(bounds.UNIT_ROUNDOFF[self.dtype])
        if self._kind.activation in _FP8_ROUNDOFF:
            return inner.rounded(_FP8_ROUNDOFF[self._kind.activation])
        if self._kind.activation == "int8":
            step = np.abs(values).max(-1, keepdims=True) / 127
            inner.variance[...] += np.square(step) / 12
        return inner
