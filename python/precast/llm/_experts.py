"""A layer's experts, which a checkpoint holds in stacks or one by one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._operators.moe.preparation import PreparedExperts, prepare_experts
from precast._spec.errors import blaming_layer
from precast.llm._description import Decoder
from precast.llm._source import Matrix, Source


def load_experts(source: Source, name: str, decoder: Decoder, device: str) -> PreparedExperts:
    read = _stacks if source.has_layer(f"{name}.gate_up_proj") else _one_by_one
    if source.has_layer(f"{name}.up_proj"):
        read = _three_stacks
    matrices, arguments = read(source, name, decoder)
    # The experts' operator has one activation type, and no static scales.
    declared = {m.inputs and (m.inputs.dtype, m.inputs.group_size) for m in matrices}
    activation, group_size = next(iter(declared)) or (source.dtype, None)
    if len(declared) > 1 or activation == "int4":
        source.warn_of_wide_inputs(f"the experts of {name} declare several types, or int4")
        activation, group_size = source.dtype, None
    function = decoder.function
    with blaming_layer(name):
        return prepare_experts(
            **arguments,
            device=device,
            activation=activation,
            activation_group_size=group_size,
            function=function.name,
            limit=function.limit,
            slope=function.slope,
            offset=function.offset,
        )


def _stacks(source: Source, name: str, decoder: Decoder) -> tuple[list[Matrix], dict[str, Any]]:
    """The matrices, and the arguments of `prepare_experts` that hold them."""
    assert decoder.mixture is not None
    count, inner, hidden = decoder.mixture.experts, decoder.mixture.inner, decoder.hidden
    is_gpt_oss = decoder.family.is_gpt_oss
    form: dict[str, Any] = {"has_bias": is_gpt_oss, "is_transposed": is_gpt_oss}
    gate_up = source.matrix(f"{name}.gate_up_proj", (count, 2 * inner, hidden), **form)
    down = source.matrix(f"{name}.down_proj", (count, hidden, inner), **form)
    return [gate_up, down], {
        "gate_up": gate_up.weight,
        "down": down.weight,
        "gate_up_bias": gate_up.bias,
        "down_bias": down.bias,
        "interleaved": is_gpt_oss,
    }


def _three_stacks(
    source: Source, name: str, decoder: Decoder
) -> tuple[list[Matrix], dict[str, Any]]:
    assert decoder.mixture is not None
    count, inner, hidden = decoder.mixture.experts, decoder.mixture.inner, decoder.hidden
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    gate, up, down = (
        source.matrix(f"{name}.{part}_proj", (count, *shape), has_bias=decoder.family.is_gpt_oss)
        for part, shape in shapes.items()
    )
    halves = [np.zeros((count, inner)) if item.bias is None else item.bias for item in (gate, up)]
    return [gate, up, down], {
        "gate_up": (gate.weight, up.weight),
        "down": down.weight,
        "gate_up_bias": None if gate.bias is None and up.bias is None else np.hstack(halves),
        "down_bias": down.bias,
    }


def _one_by_one(source: Source, name: str, decoder: Decoder) -> tuple[list[Matrix], dict[str, Any]]:
    assert decoder.mixture is not None
    count, inner, hidden = decoder.mixture.experts, decoder.mixture.inner, decoder.hidden
    is_numbered = source.has_layer(f"{name}.0.w1")
    parts = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    has_bias = decoder.family.is_gpt_oss
    gates, ups, downs = (
        [source.matrix(f"{name}.{e}.{part}", shape, has_bias=has_bias) for e in range(count)]
        for part, shape in zip(parts, shapes, strict=True)
    )
    pairs = list(zip(gates, ups, strict=True))
    return [*gates, *ups, *downs], {
        "gate_up": [(gate.weight, up.weight) for gate, up in pairs],
        "down": [down.weight for down in downs],
        "gate_up_bias": _biases([matrix for pair in pairs for matrix in pair], count),
        "down_bias": _biases(downs, count),
    }


def _biases(matrices: Sequence[Matrix], experts: int) -> NDArray[np.float32] | None:
    """A row for each expert. A matrix without a bias gets zeros, if any other has one."""
    if all(matrix.bias is None for matrix in matrices):
        return None
    biases = np.zeros((len(matrices), matrices[0].weight.shape[0]), np.float32)
    for row, matrix in zip(biases, matrices, strict=True):
        if matrix.bias is not None:
            row[:] = matrix.bias
    return biases.reshape(experts, -1)
