"""A layer's experts as separate portable matrices, which is how a module holds and stores them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from precast._arrays.host import to_numpy
from precast._operators.moe.layer import Layer, Projection, read_layer
from precast._spec.errors import InputError
from precast._weights import QuantizedWeight
from precast._weights.parts import Parts, check_finite
from precast._weights.state import NAMES
from precast.torch._layout import Form
from precast.torch._state import from_numpy, from_state, to_state

GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"


class Matrix(NamedTuple):
    """One projection of one expert. Its entries in a state dict are those of a `Linear`."""

    parts: Parts
    bias: NDArray[np.float32] | None = None
    input_scale: float | None = None  # a checkpoint's static one

    @classmethod
    def of(cls, parts: Parts, bias: Any = None, input_scale: Any = None) -> Matrix:
        """Checks and copies the bias, which may be any library's array."""
        if bias is not None:
            bias = to_numpy(bias, "bias").astype(np.float32)
            if bias.shape != parts.shape[:1]:
                raise InputError(
                    f"bias has shape {list(bias.shape)}: pass one of shape [{parts.shape[0]}]"
                )
            check_finite(bias, "bias")
        if input_scale is not None:
            scale = to_numpy(input_scale, "input_scale")
            if scale.size != 1:
                raise InputError(f"input_scale has {scale.size} elements: pass one number")
            input_scale = float(scale.item())
        return cls(parts, bias, input_scale)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Matrix:
        parts = from_state({name: state[name] for name in NAMES if name in state})
        return cls.of(parts, state.get("bias"), state.get("input_scale"))

    def to_state(self, device: torch.device) -> dict[str, Tensor]:
        state, place = to_state(self.parts, device), "meta" if device.type == "meta" else "cpu"
        if self.bias is not None:
            state["bias"] = from_numpy(self.bias.copy()).to(place)
        if self.input_scale is not None:
            state["input_scale"] = torch.tensor(self.input_scale, dtype=torch.float32, device=place)
        return state

    def split(self, is_interleaved: bool) -> list[Matrix]:
        """The gate and the up projection that are joined in this matrix."""
        projection = Projection([QuantizedWeight._of(self.parts)], "gate_up")
        projection.split_in_two(is_interleaved)
        biases = projection.read_bias(None if self.bias is None else self.bias[None])
        halves = _of_expert(projection, biases, 0)
        return [half._replace(input_scale=self.input_scale) for half in halves]


Matrices = list[dict[str, Matrix]]  # each expert's by role, in the order of GATE, UP and DOWN


def by_role(*matrices: Matrix) -> dict[str, Matrix]:
    """An expert of three matrices, or of two if it has no gate."""
    return dict(zip((GATE, UP, DOWN)[-len(matrices) :], matrices, strict=True))


def each_of(matrices: Matrices) -> Iterator[Matrix]:
    return (matrix for expert in matrices for matrix in expert.values())


def matrices_of(layer: Layer) -> Matrices:
    return [
        by_role(
            *_of_expert(layer.gate_up, layer.gate_up_bias, expert),
            *_of_expert(layer.down, layer.down_bias, expert),
        )
        for expert in range(layer.settings.experts)
    ]


def weights_of(matrices: Matrices) -> tuple[list[Any], list[QuantizedWeight]]:
    """`gate_up` and `down`, as `prepare_experts` takes them."""
    experts = [[QuantizedWeight._of(m.parts) for m in expert.values()] for expert in matrices]
    gate_up = [tuple(first) if len(first) == 2 else first[0] for *first, _ in experts]
    return gate_up, [expert[-1] for expert in experts]


def layer_of(matrices: Matrices, **options: Any) -> Layer:
    """`options` are those of `prepare_experts`."""
    experts = [list(expert.values()) for expert in matrices]
    return read_layer(
        *weights_of(matrices),
        gate_up_bias=_stacked_bias([expert[:-1] for expert in experts]),
        down_bias=_stacked_bias([expert[-1:] for expert in experts]),
        **options,
    )


def without_values(matrices: Matrices, keeps_biases: bool = False) -> Matrices:
    """Zeros of the same forms, which take no memory until they are read."""
    blanks: dict[str, Parts] = {}

    def blank(matrix: Matrix) -> Matrix:
        form = Form.of(matrix.parts)
        if repr(form) not in blanks:
            blanks[repr(form)] = form.blank()
        bias = matrix.bias if matrix.bias is None or keeps_biases else np.zeros_like(matrix.bias)
        return matrix._replace(parts=blanks[repr(form)], bias=bias)

    return [{role: blank(matrix) for role, matrix in expert.items()} for expert in matrices]


def _of_expert(projection: Projection, biases: NDArray[Any] | None, expert: int) -> list[Matrix]:
    matrices = projection.of_expert(expert)
    return [
        Matrix(parts, None if biases is None else biases[number])
        for number, parts in enumerate(matrices, expert * len(matrices))
    ]


def _stacked_bias(experts: list[list[Matrix]]) -> NDArray[np.float32] | None:
    """Matrices without a bias get zeros, if any other has one."""
    matrices = [matrix for expert in experts for matrix in expert]
    if all(matrix.bias is None for matrix in matrices):
        return None
    zeros = np.zeros(matrices[0].parts.shape[0], np.float32)
    rows = [zeros if matrix.bias is None else matrix.bias for matrix in matrices]
    return np.concatenate(rows).reshape(len(experts), -1)
