"""A portable weight as the entries of a state dict: the arrays of `Parts`, and its sizes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from precast._arrays.host import to_numpy
from precast._weights.file import FORMAT_VERSION
from precast._weights.parts import Parts
from precast._weights.state import FORMAT, parts_from_state
from precast.torch._layout import Form


def to_state(parts: Parts, device: torch.device) -> dict[str, torch.Tensor]:
    """The arrays are copies on the host. `format` is on `device`, and so records the place."""
    text = json.dumps({"version": FORMAT_VERSION, **Form.of(parts).sizes})
    state = {FORMAT: torch.tensor(list(text.encode()), dtype=torch.uint8, device=device)}
    for name, array in parts.arrays().items():
        stored = array.view(np.uint8) if array.itemsize == 1 else array  # old files lack E8M0
        if device.type == "meta":
            dtype = getattr(torch, stored.dtype.name)
            state[name] = torch.empty(stored.shape, dtype=dtype, device=device)
        else:
            state[name] = from_numpy(stored.copy())
    return state


def from_state(state: Mapping[str, Any]) -> Parts:
    """Copies the arrays, since their owner may write to them later."""
    return parts_from_state({name: to_numpy(tensor, name).copy() for name, tensor in state.items()})


def for_pickle(parts: Parts, is_meta: bool) -> Form | dict[str, torch.Tensor]:
    return Form.of(parts) if is_meta else to_state(parts, torch.device("cpu"))


def from_pickle(stored: Form | dict[str, torch.Tensor]) -> Parts:
    return stored.blank() if isinstance(stored, Form) else from_state(stored)


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    """Shares its memory. torch takes only NumPy's own types, so the values cross as bytes."""
    raw = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)
