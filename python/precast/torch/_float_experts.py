"""transformers' modules of stacked experts, read without importing transformers."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from precast._spec.errors import blaming
from precast.torch._blank import blank_weight
from precast.torch._expert_matrices import Matrices, Matrix, by_role
from precast.torch._float_layers import HOOK_TABLES, without_wrapper
from precast.torch._quantizing import quantize_tensor


def is_llama4(module: nn.Module) -> bool:
    """Llama 4's experts lack transformers' common interface: each gets every token."""
    return type(module).__name__ == "Llama4TextExperts"


def projection_names(module: nn.Module) -> tuple[str, ...]:
    """The stacked weights of one of transformers' expert modules. Other modules have none."""
    if is_llama4(module):
        return "gate_up_proj", "down_proj"
    if not hasattr(module, "has_gate") or not hasattr(module, "is_transposed"):
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def has_float_stacks(module: nn.Module) -> bool:
    """Whether it is an expert module that no other tool has quantised or parametrized."""
    stacks = [module._parameters.get(name) for name in projection_names(module)]
    return bool(stacks) and all(
        type(stack) is nn.Parameter
        and stack.ndim == 3
        and stack.is_floating_point()
        and stack.itemsize > 1
        for stack in stacks
    )


def has_transposed_stacks(module: nn.Module) -> bool:
    """Whether an expert module's weights are [E, K, N]."""
    return is_llama4(module) or bool(module.is_transposed)


def has_gate(module: nn.Module) -> bool:
    return is_llama4(module) or bool(module.has_gate)


def is_interleaved(module: nn.Module) -> bool:
    """Whether the rows of the gate and of the up projection take turns, as in gpt-oss."""
    return not getattr(module, "is_concatenated", True)


def joined(module: nn.Module, parts: Sequence[Tensor]) -> Tensor:
    """Joins a gate and its up projection along their last axis, in the module's own order."""
    return torch.stack(parts, -1).flatten(-2) if is_interleaved(module) else torch.cat(parts, -1)


def activate(module: Any, sums: Sequence[Tensor]) -> Tensor:
    """What the module computes from the results of any gate and of the up projection."""
    if not has_gate(module):
        return module.act_fn(sums[0])
    if is_llama4(module):
        return module.act_fn(sums[0]) * sums[1]
    return module._apply_gate(joined(module, sums))


def expert_of(module: nn.Module, first: Sequence[Matrix], down: Matrix) -> dict[str, Matrix]:
    """`first` has a gate and an up projection, or one matrix of the module's first stack."""
    if has_gate(module) and len(first) == 1:
        first = first[0].split(is_interleaved(module))
    return by_role(*first, down)


def quantize_stacks(module: nn.Module, dtype: str, group_size: int | None) -> Matrices:
    first, down = (_quantized(module, name, dtype, group_size) for name in projection_names(module))
    return [expert_of(module, [up], last) for up, last in zip(first, down, strict=True)]


def without_stacks(module: nn.Module) -> Any:
    """A copy without hooks, whose stacks are plain meta tensors that its initialiser can touch."""
    rest = copy.copy(module)
    rest.__dict__ = without_wrapper(module) | {table: OrderedDict() for table in HOOK_TABLES}
    rest._parameters = dict(module._parameters)
    for name in projection_names(module):
        for key in {name, f"{name}_bias"} & rest._parameters.keys():
            if (stack := rest._parameters.pop(key)) is not None:
                setattr(rest, key, torch.empty_like(stack, device="meta"))
    return rest


def _quantized(module: nn.Module, name: str, dtype: str, group_size: int | None) -> list[Matrix]:
    stack = getattr(module, name).detach()
    stack = stack.mT if has_transposed_stacks(module) else stack
    count, n, k = stack.shape
    has_bias = getattr(module, "has_bias", False)
    if stack.is_meta:
        parts = blank_weight(n, k, dtype, group_size)._parts
        return [Matrix(parts, np.zeros(n, np.float32) if has_bias else None)] * count
    matrices = []
    for expert, values in enumerate(stack):
        with blaming(f"{name}[{expert}]"):
            bias = getattr(module, f"{name}_bias")[expert] if has_bias else None
            matrices.append(Matrix.of(quantize_tensor(values, dtype, group_size)._parts, bias))
    return matrices
