"""Finds a layer's experts in a checkpoint, before any tensor has arrived."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from precast._spec.errors import UnsupportedError
from precast.integrations.vllm._index import CODES, INPUT_TENSORS, OUTPUT_AXES, Form, Index

Shapes = Mapping[str, Sequence[int]]  # of a float checkpoint's experts, by layer

_UNKNOWN = "the checkpoint has them under other names"
_MIXTRAL_NAMES = ("w1", "w3", "w2")
# vLLM's names for a stack of gates and up projections, and for one of down projections.
_STACK_NAMES = (("gate_up_proj", "down_proj"), ("w13_weight", "w2_weight"))
# By what follows a stack's name in the files: what vLLM calls the tensor.
_FP8_STACK = {"": "weight", "_scale_inv": "weight_scale_inv"}
_MXFP4_STACK = {"_blocks": "weight", "_scales": "weight_scale"}


class Matrix(NamedTuple):
    """One projection of one expert."""

    layer: str  # the checkpoint's name for it, or for its stack
    form: Form | None  # which a float checkpoint lacks
    tensors: tuple[str, ...]  # vLLM's names for those that its weight is made of
    spare: tuple[str, ...] = ()  # and for those that arrive, but are not needed


class Sources(NamedTuple):
    projections: list[list[Matrix]]  # the gate, if any, up and down, each with all its experts
    inner: int  # the rows of one uncut up projection


def find_experts(
    checkpoint: Index | Shapes,
    layers: Mapping[str, str],
    prefix: str,
    names: Sequence[str],
    count: int,
    hidden: int,
) -> Sources:
    """`layers` has the checkpoint's name by vLLM's, and `names` are an expert's projections."""
    for spelling in (names, _MIXTRAL_NAMES) if len(names) == 3 else (names,):
        found = [[layers.get(f"{prefix}.{e}.{name}") for e in range(count)] for name in spelling]
        if any(map(any, found)):
            projections = [[_matrix(checkpoint, layer) for layer in row] for row in found]
            return Sources(projections, _rows_of(checkpoint, projections[0][0].layer))
    for stack_names in _STACK_NAMES if len(names) == 3 else ():
        stacks = [layers.get(f"{prefix}.{name}") for name in stack_names]
        if any(stacks):
            (gate_up, _), (down, values) = (_stack(checkpoint, layer) for layer in stacks)
            projections = [[matrix] * count for matrix in (gate_up, gate_up, down)]
            return Sources(projections, values // (count * hidden))
    raise UnsupportedError(_UNKNOWN)


def _matrix(checkpoint: Index | Shapes, layer: str | None) -> Matrix:
    if layer is None:
        raise UnsupportedError(_UNKNOWN)
    if not isinstance(checkpoint, Index):
        return Matrix(layer, None, ("weight",))
    form = _form_of(checkpoint, layer)
    names = [name for name, _, _ in form.tensors]
    needed = tuple(name for name in names if name not in INPUT_TENSORS)
    return Matrix(layer, form, needed, tuple(name for name in names if name in INPUT_TENSORS))


def _stack(checkpoint: Index | Shapes, layer: str | None) -> tuple[Matrix, int]:
    """Also the number of values in the stack."""
    if layer is None:
        raise UnsupportedError(_UNKNOWN)
    if not isinstance(checkpoint, Index):
        return Matrix(layer, None, ("weight",)), math.prod(checkpoint[layer])
    form, entries = _form_of(checkpoint, layer), checkpoint.stack_entries(layer)
    for suffixes in (_FP8_STACK, _MXFP4_STACK):
        # vLLM halves a stack's scales by rows, which those of a whole matrix lack.
        if entries.keys() - {"_bias"} == suffixes.keys() and form.weights.group_size:
            codes = entries[next(iter(suffixes))]
            values = math.prod(codes.shape) * 8 // form.weights.bits
            return Matrix(layer, form, tuple(suffixes.values())), values
    raise UnsupportedError("the checkpoint stacks them in a way of its own")


def _form_of(index: Index, layer: str) -> Form:
    if layer not in index.quantised:
        raise UnsupportedError("not all of a layer's experts are quantised")
    return index.form(layer)


def _rows_of(checkpoint: Index | Shapes, layer: str) -> int:
    if not isinstance(checkpoint, Index):
        return checkpoint[layer][0]
    entries = checkpoint.entries(layer)
    name = "scales" if "scales" in entries else next(name for name in CODES if name in entries)
    return entries[name].shape[OUTPUT_AXES[name] or 0]
