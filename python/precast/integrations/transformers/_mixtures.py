"""Makes a mixture's module of experts from a checkpoint's stacks, or from its separate layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from precast._spec.errors import InputError, blaming_layer
from precast._weights.quantize import quantize
from precast.checkpoints._activation import Activation
from precast.integrations.transformers._plan import Piece
from precast.integrations.transformers._reading import Read, Reader, check_side_by_side
from precast.integrations.transformers._sources import Source
from precast.torch._conversion import replace_experts
from precast.torch._expert_matrices import Matrix
from precast.torch._float_experts import expert_of, has_transposed_stacks, joined, projection_names
from precast.torch._model_experts import LoopWarning, ModelExperts
from precast.torch._state import from_numpy

Stack = list[list[Read]]  # each expert's matrices, which lie side by side


def fill_experts(
    model: Any, name: str, pieces: dict[str, list[Piece]], reader: Reader, warning: LoopWarning
) -> None:
    module = model.get_submodule(name)
    stacks = {key: _stack(module, key, pieces[key], reader) for key in projection_names(module)}
    every = [matrix for stack in stacks.values() for expert in stack for matrix in expert]
    has_bias = getattr(module, "has_bias", False)
    if all(matrix.is_float and (has_bias or matrix.bias is None) for matrix in every):
        for key, stack in stacks.items():
            _restore_floats(module, key, stack)
        return
    dtype = module.down_proj.dtype

    def build(options: dict[str, Any], is_narrow: bool) -> ModelExperts:
        def matrix_of(read: Read) -> Matrix:
            weight = _dense(read.weight, dtype, reader.source) if read.is_float else read.weight
            return Matrix.of(weight._parts, read.bias, read.input_scale if is_narrow else None)

        matrices = [
            expert_of(module, [matrix_of(read) for read in first], matrix_of(down))
            for first, (down,) in zip(*stacks.values(), strict=True)
        ]
        return ModelExperts(module, matrices, reader.device, dtype, options, warning)

    with blaming_layer(name):
        experts = reader.as_declared(name, _common_activation(name, every, reader.source), build)
    replace_experts(model, name, experts)


def _stack(module: nn.Module, key: str, pieces: list[Piece], reader: Reader) -> Stack:
    placeholder, transposed = getattr(module, key), has_transposed_stacks(module)
    count, *shape = (placeholder.mT if transposed else placeholder).shape
    needs_bias = getattr(module, "has_bias", False)
    by_expert: dict[int, dict[int, Read]] = {}
    for first, position, layer in pieces:
        # An expert that is stored apart is a linear layer's [N, K] in any model.
        is_stack = first is None
        matrices = reader.read(
            layer, transposed=transposed and is_stack, needs_bias=needs_bias, is_stack=is_stack
        )
        for expert, matrix in enumerate(matrices, first or 0):
            if by_expert.setdefault(expert, {}).setdefault(position, matrix) is not matrix:
                raise InputError(f"layer {layer!r} is stored twice: remove the stale one")
    if odd := by_expert.keys() ^ set(range(count)):
        raise InputError(
            f"the model has experts 0 to {count - 1}, but the layers beside "
            f"{pieces[0].layer!r} {'lack' if min(odd) < count else 'include'} expert "
            f"{min(odd)}: check that the config fits the files"
        )
    experts = [[found[p] for p in sorted(found)] for _, found in sorted(by_expert.items())]
    for matrices in experts:
        check_side_by_side(pieces[0].layer, matrices, shape)
    return experts


def _restore_floats(module: nn.Module, key: str, stack: Stack) -> None:
    """Gives the model's own module the stack that transformers could not put together."""
    dtype = getattr(module, key).dtype

    def stacked(arrays: list[list[Any]]) -> torch.Tensor:
        return torch.stack(
            [joined(module, [from_numpy(a).to(dtype) for a in expert]) for expert in arrays]
        )

    weights = stacked([[matrix.weight.T for matrix in expert] for expert in stack])
    weights = weights if has_transposed_stacks(module) else weights.mT.contiguous()
    setattr(module, key, nn.Parameter(weights))
    if getattr(module, "has_bias", False):
        biases = stacked([[matrix.bias for matrix in expert] for expert in stack])
        setattr(module, f"{key}_bias", nn.Parameter(biases))


def _dense(values: Any, dtype: torch.dtype, source: Source) -> Any:
    """A float matrix among quantised ones, as a weight of 16 bits."""
    is_half = values.dtype.name == "float16" if dtype == torch.float32 else dtype == torch.float16
    weight = quantize(values, "float16" if is_half else "bfloat16")
    source.has_rounded_floats |= weight.dtype != values.dtype.name
    return weight


def _common_activation(name: str, matrices: list[Read], source: Source) -> Activation | None:
    """A layer's experts all multiply in one type."""
    declared = [
        matrix.activation
        for matrix in matrices
        if not (matrix.is_float or matrix.weight._parts.code_type.is_dense)
    ]
    if len({None if one is None else (one.dtype, one.group_size) for one in declared}) > 1:
        source.keep_wide_activations(f"{name}, whose experts declare several types")
        return None
    return declared[0] if declared else None
