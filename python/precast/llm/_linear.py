"""Prepares a decoder's matrices. Those that share an input are joined, where they are alike."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import untouched_zeros
from precast._operators.matmul.preparation import PreparedWeight
from precast._spec.errors import blaming_layer
from precast._weights.joining import (
    alternating,
    alternating_terms,
    comparable,
    row_facts,
    stacked_terms,
)
from precast._weights.parts import check_finite
from precast.checkpoints._activation import Activation
from precast.llm._codes import WORD_BYTES
from precast.llm._place import Array, Joined, Loader, Place
from precast.llm._source import Matrix


@dataclass(frozen=True)
class Linear:
    weight: PreparedWeight
    bias: Array | None
    inputs: Activation | None
    x_scale: Array | None  # its static scale, on the device


@dataclass(frozen=True)
class Projection:
    """Products of one input, which fill one array's columns from left to right."""

    parts: tuple[Linear, ...]
    alternates: bool = False  # If so, its one part has a gate's and an up projection's rows.

    @property
    def common_inputs(self) -> Activation | None:
        """How the input is quantised, if that is the same for all parts."""
        are_alike = len({_input_facts(part.inputs) for part in self.parts}) == 1
        return self.parts[0].inputs if are_alike else None


class Preparer:
    def __init__(self, place: Place, loader: Loader, dtype: str) -> None:
        self._place, self._loader, self._dtype = place, loader, dtype

    def linear(self, matrix: Matrix) -> Linear:
        return self._prepared([matrix], alternates=False)

    def side_by_side(self, matrices: Sequence[Matrix]) -> Projection:
        runs = (list(run) for _, run in itertools.groupby(matrices, _facts))
        return Projection(tuple(self._prepared(run, alternates=False) for run in runs))

    def gate_and_up(self, gate: Matrix, up: Matrix) -> Projection:
        """Rows that share a scale stay together, since their kernels are the faster ones."""
        has_words = gate.codes.shape[1] % WORD_BYTES == 0
        has_blocks = any(matrix.weight._parts.block_rows > 1 for matrix in (gate, up))
        if _facts(gate) == _facts(up) and has_words and not has_blocks:
            return Projection((self._prepared([gate, up], alternates=True),), alternates=True)
        return self.side_by_side([gate, up])

    def _prepared(self, matrices: Sequence[Matrix], alternates: bool) -> Linear:
        first, parts = matrices[0], [matrix.weight._parts for matrix in matrices]
        terms, inputs = parts[0], first.inputs
        if len(parts) > 1:
            changes = alternating_terms(parts) if alternates else stacked_terms(parts)
            shape = sum(len(part.packed) for part in parts), terms.packed.shape[1]
            terms = replace(terms, packed=untouched_zeros(shape), **changes)
        joined = Joined(terms, [matrix.codes for matrix in matrices], alternates)
        activation = (self._dtype, None) if inputs is None else (inputs.dtype, inputs.group_size)
        with blaming_layer(first.name):
            weight = self._loader.prepared(joined, *activation)
        bias = x_scale = None
        if any(matrix.bias is not None for matrix in matrices):
            biases = [self._bias(matrix) for matrix in matrices]
            bias = self._place.constant(alternating(biases) if alternates else np.hstack(biases))
        if inputs is not None and inputs.scale is not None:
            x_scale = self._place.constant(inputs.scale.reshape(1))
        return Linear(weight, bias, inputs, x_scale)

    def _bias(self, matrix: Matrix) -> NDArray[Any]:
        if matrix.bias is None:
            return np.zeros(matrix.weight.shape[0], self._dtype)
        with blaming_layer(matrix.name), np.errstate(over="ignore"):
            bias = matrix.bias.astype(self._dtype)
            check_finite(bias, "bias", matrix.bias)
        return bias


def _facts(matrix: Matrix) -> object:
    return row_facts(matrix.weight._parts), _input_facts(matrix.inputs)


def _input_facts(inputs: Activation | None) -> tuple[object, ...]:
    return () if inputs is None else tuple(map(comparable, vars(inputs).values()))
