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

LaidOut = TypeVar("LaidOut")


class _Copy(NamedTuple):
    laid_out: CpuWeight | CpuExperts
    source: bytes  # the tensor's, when it was laid out
    kernels: object


# By a tensor's storage, and then by its offset there and its layout.
_COPIES: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, str], _Copy]] = WeakKeyDictionary()


def weight_on_cpu(tensor: Tensor, layout: str) -> CpuWeight | QuantizedWeight:
    def lay_out() -> CpuWeight | QuantizedWeight:
        return for_cpu(QuantizedWeight._of(parts_of(tensor, layout)), parse_layout(layout).kind)

    return _kept(tensor, layout, lay_out)


def experts_on_cpu(tensor: Tensor, layout: str) -> CpuExperts | Layer:
    return _kept(tensor, layout, lambda: experts_for_cpu(layer_on_host(tensor, layout)))


def _kept(tensor: Tensor, layout: str, lay_out: Callable[[], LaidOut]) -> LaidOut | Any:
    """Every byte is compared, since torch's version misses writes such as those to `data`."""
    storage, key = tensor.untyped_storage(), (tensor.storage_offset(), layout)
    if copy := _COPIES.get(storage, {}).get(key):
        check_bytes(tensor, len(copy.source))
        # They have one length, so this is equality, without a copy of either.
        if copy.kernels == chosen_name() and copy.source.startswith(tensor.numpy().data):
            return copy.laid_out
        _COPIES[storage].pop(key, None)
    laid_out = lay_out()
    # What the reference takes is a view of the tensor, and would keep its storage alive.
    if isinstance(laid_out, CpuWeight | CpuExperts):
        source = tensor.numpy().tobytes()
        _COPIES.setdefault(storage, {})[key] = _Copy(laid_out, source, chosen_name())
    return laid_out
