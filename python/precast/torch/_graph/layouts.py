"""Orders of axes in memory. An order lists the axes from the outermost."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from precast.torch._graph.values import as_traced

Order = tuple[int, ...]

CHANNELS_LAST = (0, 2, 3, 1)
_ALIGNMENT = 16


def traced_order(example: Tensor) -> Order:
    """The order that a dense tensor has in eager PyTorch."""
    sizes, strides = (list(map(as_traced, item)) for item in (example.shape, example.stride()))
    return tuple(sorted(range(example.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def restore_order(tensor: Tensor, order: Order) -> Tensor:
    """The same values with the strides of that order. It copies only if it must."""
    strides = dense_strides(tensor.shape, order)
    if tensor.stride() == strides:
        return tensor
    if tensor.permute(order).is_contiguous():  # they differ only in axes of size 1
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As a routine needs it: contiguous, aligned and of that type."""
    if (
        tensor.dtype is dtype
        and tensor.is_contiguous()
        and not tensor.data_ptr() % _ALIGNMENT
        and not tensor.is_neg()
    ):
        return tensor
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def starts_aligned(tensor: Tensor) -> bool:
    return not tensor.data_ptr() % _ALIGNMENT


def extent_of(tensor: Tensor) -> int:
    """How many elements lie from its first to its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def span_of(tensor: Tensor) -> Tensor:
    """All those elements, which can be copied whatever its strides are."""
    return tensor.detach().as_strided((extent_of(tensor),), (1,))


def pad_channels(tensor: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """A contiguous copy whose last axis is filled up with zeros."""
    padded = tensor.new_zeros((*tensor.shape[:-1], channels), dtype=dtype)
    padded[..., : tensor.shape[-1]] = tensor
    return padded
