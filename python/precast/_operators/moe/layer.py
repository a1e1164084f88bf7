"""A layer of experts in host memory, checked, and with its matrices told apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import is_float, to_numpy
from precast._operators.matmul.activations import activation_name, check_pair
from precast._operators.moe.function import Function
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.experts import MOST_EXPERTS
from precast._weights import QuantizedWeight
from precast._weights.parts import Parts, check_finite
from precast._weights.slicing import row_terms


class Projection:
    """Every expert's matrices for one product: one each, or else a gate and an up projection."""

    def __init__(self, weights: Any, name: str) -> None:
        self.name = name
        self._is_fused = self._is_interleaved = False
        self._stack: Parts | None = None
        self._listed: list[tuple[Parts, ...]] = []
        if _is_stack(weights):
            self._stack = weights._parts
            self.count, self.rows, self.columns = weights.shape
        else:
            self._listed = _read_list(weights, name)
            self.count, (self.rows, self.columns) = len(self._listed), self._listed[0][0].shape
        self.is_gated = bool(self._listed) and len(self._listed[0]) == 2
        self.is_cut_along_n = any(
            isinstance(item, QuantizedWeight) and item._is_cut_along_n
            for item in ([weights] if self._stack else weights)
        )

    def split_in_two(self, is_interleaved: bool) -> None:
        """From now on, each matrix stands for a gate and an up projection."""
        self._is_fused, self._is_interleaved, self.is_gated = True, is_interleaved, True
        self.rows //= 2

    @property
    def nbytes(self) -> int:
        sources = [self._stack] if self._stack else [m for item in self._listed for m in item]
        return sum(array.nbytes for parts in sources for array in parts.arrays().values())

    def of_expert(self, expert: int) -> tuple[Parts, ...]:
        """They share the source's memory, unless their rows alternate in it."""
        matrices = (_expert_of(self._stack, expert),) if self._stack else self._listed[expert]
        if not self._is_fused:
            return matrices
        if self._is_interleaved:
            return tuple(_every_other_row(matrices[0], first) for first in range(2))
        halves = slice(0, self.rows), slice(self.rows, 2 * self.rows)
        return tuple(_run_of_rows(matrices[0], rows) for rows in halves)

    def samples(self) -> list[tuple[Parts, ...]]:
        """Experts that show all the types, groups and column orders that there are."""
        return [self.of_expert(expert) for expert in range(1 if self._stack else self.count)]

    def read_bias(self, bias: Any) -> NDArray[np.float32] | None:
        """A row for each matrix."""
        if bias is None:
            return None
        name, halves = f"{self.name}_bias", 1 + self.is_gated
        given, shape = to_numpy(bias, name), (self.count, halves * self.rows)
        if given.shape != shape or not is_float(given.dtype):
            raise InputError(
                f"{name} is {given.dtype} {list(given.shape)}: pass floats of shape {list(shape)}"
            )
        with np.errstate(over="ignore"):
            values = given.astype(np.float32)
        check_finite(values, name, given)
        if self._is_interleaved:
            values = values.reshape(self.count, self.rows, halves).swapaxes(1, 2)
        return values.reshape(self.count * halves, self.rows)


@dataclass(frozen=True)
class Settings:
    """All of a layer but its weights and biases."""

    experts: int
    hidden: int
    inner: int
    is_gated: bool
    function: Function
    weights_on_input: bool
    activation: str
    activation_group_size: int | None
    batch_invariant: bool


@dataclass(frozen=True)
class Layer:
    settings: Settings
    gate_up: Projection
    down: Projection
    gate_up_bias: NDArray[np.float32] | None
    down_bias: NDArray[np.float32] | None

    def biases(self) -> dict[str, NDArray[np.float32]]:
        named = {"gate_up_bias": self.gate_up_bias, "down_bias": self.down_bias}
        return {name: bias for name, bias in named.items() if bias is not None}


def read_layer(
    gate_up: Any,
    down: Any,
    activation: Any = None,
    *,
    function: str = "silu",
    limit: float | None = None,
    slope: float = 1.0,
    offset: float = 0.0,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    interleaved: bool = False,
    weights_on_input: bool = False,
    activation_group_size: int | None = None,
    batch_invariant: bool = False,
) -> Layer:
    """Checks the arguments of `prepare_experts`, as far as that is the same on every device."""
    first, second = Projection(gate_up, "gate_up"), Projection(down, "down")
    _match(first, second, bool(interleaved))
    samples = [parts for item in (*first.samples(), *second.samples()) for parts in item]
    if activation is None:
        activation = "float16" if samples[0].dtype == "float16" else "bfloat16"
    if (activation := activation_name(activation)) == "int4":
        raise UnsupportedError("experts take no int4 activations: use activation='int8'")
    for parts in samples:
        check_pair(parts, activation, activation_group_size)
    settings = Settings(
        experts=second.count,
        hidden=second.rows,
        inner=second.columns,
        is_gated=first.is_gated,
        function=Function.checked(function, limit, slope, offset, first.is_gated),
        weights_on_input=bool(weights_on_input),
        activation=activation,
        activation_group_size=activation_group_size and int(activation_group_size),
        batch_invariant=bool(batch_invariant),
    )
    return Layer(
        settings, first, second, first.read_bias(gate_up_bias), second.read_bias(down_bias)
    )


def _match(first: Projection, second: Projection, is_interleaved: bool) -> None:
    """The shapes say whether there is a gate."""
    if second.is_gated:
        raise InputError("down has pairs of matrices: pass one weight for each expert")
    count, hidden, inner = second.count, second.rows, second.columns
    if count > MOST_EXPERTS:
        raise UnsupportedError(
            f"there are {count} experts, and one layer may have {MOST_EXPERTS}: "
            "prepare them in parts, and give each part an expert_map"
        )
    is_fused = not first.is_gated and first.rows == 2 * inner
    if (first.count, first.columns) != (count, hidden) or not (is_fused or first.rows == inner):
        raise InputError(
            f"gate_up is {[first.count, first.rows, first.columns]}, but down is [E, H, I] = "
            f"{[count, hidden, inner]}: pass gate_up as [E, 2I, H] = {[count, 2 * inner, hidden]}, "
            "or as [E, I, H] if there is no gate"
        )
    if is_fused and first.is_cut_along_n and not is_interleaved:
        raise InputError(
            "gate_up was cut along its rows by shard, so its halves are not a gate and its up "
            "projection: pass the pair (whole.shard(axis, rank, 2 * world), "
            "whole.shard(axis, world + rank, 2 * world))"
        )
    if is_fused:
        first.split_in_two(is_interleaved)
    elif is_interleaved:
        raise InputError("interleaved is set, but gate_up is not [E, 2I, H]: leave it out")


def _read_list(weights: Any, name: str) -> list[tuple[Parts, ...]]:
    advice = "pass a QuantizedWeight [E, N, K], or a list with a matrix for each expert"
    if not isinstance(weights, Sequence) or isinstance(weights, str) or not weights:
        found = "a single matrix" if isinstance(weights, QuantizedWeight) else _described(weights)
        raise InputError(f"{name} is {found}: {advice}")
    if len(weights) == 2 and all(map(_is_stack, weights)):
        return _read_two_stacks(weights[0]._parts, weights[1]._parts, name)
    listed = []
    for expert, item in enumerate(weights):
        matrices = tuple(item) if isinstance(item, Sequence) and len(item) == 2 else (item,)
        for matrix in matrices:
            if not isinstance(matrix, QuantizedWeight) or len(matrix.shape) != 2:
                raise InputError(f"{name}[{expert}] is {_described(matrix)}: {advice}")
        listed.append(tuple(matrix._parts for matrix in matrices))
        shapes, wanted = [list(m.shape) for m in matrices], list(listed[0][0].shape)
        if shapes != [wanted] * len(listed[0]):
            raise InputError(
                f"{name}[{expert}] has the shapes {shapes}, but the first is {wanted}: "
                "give all the experts, and each gate and its up projection, one shape"
            )
    return listed


def _read_two_stacks(gates: Parts, ups: Parts, name: str) -> list[tuple[Parts, ...]]:
    if gates.shape != ups.shape:
        raise InputError(
            f"{name} has stacks of the shapes {list(gates.shape)} and {list(ups.shape)}: "
            "give the gates and the up projections one shape"
        )
    return [(_expert_of(gates, e), _expert_of(ups, e)) for e in range(gates.shape[0])]


def _is_stack(value: object) -> bool:
    return isinstance(value, QuantizedWeight) and len(value.shape) == 3


def _described(value: object) -> str:
    if isinstance(value, QuantizedWeight):
        return "a stack"
    return "empty" if isinstance(value, list | tuple) and not value else f"a {type(value).__name__}"


def _expert_of(stack: Parts, expert: int) -> Parts:
    shared = ("group_index", "table")
    own = {name: array for name, array in stack.arrays().items() if name not in shared}
    changes: dict[str, Any] = {name: array[expert, ...] for name, array in own.items()}
    return replace(stack, **changes)


def _run_of_rows(parts: Parts, rows: slice) -> Parts:
    return replace(parts, packed=parts.packed[rows], **row_terms(parts, rows))


def _every_other_row(parts: Parts, first: int) -> Parts:
    rows = slice(first, None, 2)
    changes: dict[str, Any] = {
        "block_rows": parts.block_rows // 2,
        "row_offset": parts.row_offset // 2,
    }
    if parts.block_rows % 2 or parts.row_offset % 2:
        blocks = parts.row_blocks(rows)
        changes = {name: array[blocks] for name, array in parts.group_arrays().items()}
        changes |= {"block_rows": 1, "row_offset": 0}
    return replace(parts, packed=parts.packed[rows], **changes)
