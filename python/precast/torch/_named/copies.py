"""Copies the tensors whose place in memory an operator's kernels may refuse."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 256  # in bytes. Every new tensor on a GPU has it


def plain_copies(arguments: Mapping[str, Any], updated: Collection[str]) -> dict[str, Tensor]:
    """A new contiguous tensor for each one that a compiler may have laid out in its own way."""
    tensors = {
        name: value
        for name, value in arguments.items()
        if isinstance(value, Tensor) and _has_memory(value)
    }
    written = {_storage(tensor) for name, tensor in tensors.items() if name in updated}
    copies = {}
    for name, tensor in tensors.items():
        is_plain = tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0
        if name in updated:
            is_copied = not is_plain and not _is_expanded(tensor)
        else:
            # A compiler may drop the clone that kept an input apart from an updated operand.
            is_copied = not is_plain or _storage(tensor) in written
        if is_copied:
            copies[name] = tensor.clone(memory_format=torch.contiguous_format)
    return copies


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and _storage(tensor) != 0


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _is_expanded(tensor: Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in axes)
