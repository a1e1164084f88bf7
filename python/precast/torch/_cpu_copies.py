"""Keeps the CPU kernels' layout of each prepared tensor, for as long as the tensor's storage lives.

On the CPU a tensor holds the portable arrays, so that any wheel on any processor can use it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from precast._operators.matmul.cpu_weight import CpuWeight
from precast._operators.matmul.preparation import for_cpu
from precast._operators.moe.cpu import CpuExperts, experts_for_cpu
from precast._operators.moe.layer import Layer
from precast._packs.cpu import chosen_name
from precast._weights import QuantizedWeight
from precast.torch._binding import check_bytes, parts_of
from precast.torch._layout import parse_layout
from precast.torch._moe_binding import layer_on_host

_SAMPLED_BYTES = 512

LaidOut = TypeVar("LaidOut")


class _Copy(NamedTuple):
    laid_out: CpuWeight | CpuExperts
    nbytes: int  # of the tensor
    stamp: object


# By a tensor's storage, and then by its offset there and its layout.
_COPIES: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, str], _Copy]] = WeakKeyDictionary()


def weight_on_cpu(tensor: Tensor, layout: str) -> CpuWeight | QuantizedWeight:
    def lay_out() -> CpuWeight | QuantizedWeight:
        return for_cpu(QuantizedWeight._of(parts_of(tensor, layout)), parse_layout(layout).kind)

    return _kept(tensor, layout, lay_out)


def experts_on_cpu(tensor: Tensor, layout: str) -> CpuExperts | Layer:
    return _kept(tensor, layout, lambda: experts_for_cpu(layer_on_host(tensor, layout)))


def forget(tensor: Tensor, layout: str) -> None:
    """For a write that torch does not count."""
    _COPIES.get(tensor.untyped_storage(), {}).pop((tensor.storage_offset(), layout), None)


def _kept(tensor: Tensor, layout: str, lay_out: Callable[[], LaidOut]) -> LaidOut | Any:
    storage, key = tensor.untyped_storage(), (tensor.storage_offset(), layout)
    if copy := _COPIES.get(storage, {}).get(key):
        check_bytes(tensor, copy.nbytes)
        if copy.stamp == _stamp(tensor):
            return copy.laid_out
        forget(tensor, layout)
    laid_out = lay_out()
    # What the reference takes is a view of the tensor, and would keep its storage alive.
    if isinstance(laid_out, CpuWeight | CpuExperts):
        _COPIES.setdefault(storage, {})[key] = _Copy(laid_out, tensor.numel(), _stamp(tensor))
    return laid_out


def _stamp(tensor: Tensor) -> object:
    """It has some of the bytes, since torch's version misses writes such as those to `data`."""
    memory = tensor.numpy()
    sample = memory[:: len(memory) // _SAMPLED_BYTES | 1].tobytes()
    return chosen_name(), None if tensor.is_inference() else tensor._version, sample
