"""What `Linear` and `Experts` share: a prepared tensor that follows `to`, and is never stored."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from precast._spec.errors import InputError
from precast.torch._operators import HALVES
from precast.torch._preparing import resolve_device

Portable = TypeVar("Portable")


class PreparedModule(nn.Module, Generic[Portable]):  # type: ignore[misc]
    """A module whose buffer `prepared` is made from portable weights, anew for each device."""

    prepared: Tensor
    layout: str
    _dtype: torch.dtype  # of the model around it
    _input_dtypes: tuple[torch.dtype, ...]  # those that the kernels take

    def _adopt(self, weight: Portable, device: Any, dtype: torch.dtype) -> None:
        """Prepares the weight, and sets all of the attributes above."""
        raise NotImplementedError

    def _stored_weight(self) -> Portable:
        raise NotImplementedError

    def _serves(self, dtype: torch.dtype) -> bool:
        """Whether `prepared` is also right for a model of this float type."""
        raise NotImplementedError

    def _for_pickle(self) -> Any:
        raise NotImplementedError

    def _from_pickle(self, stored: Any) -> Portable:
        raise NotImplementedError

    def _start(self, weight: Portable, device: Any, dtype: Any) -> None:
        """`device` and `dtype` are a constructor's arguments, with torch's defaults."""
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if dtype not in (*HALVES, torch.float32):
            raise InputError(
                f"dtype is {dtype!r}: pass torch.float16, torch.bfloat16 or torch.float32, "
                "and name the weight's type with weight_dtype"
            )
        self._adopt(weight, torch.empty(0).device if device is None else device, dtype)

    def _may_round(self, x: Tensor) -> bool:
        """For an x whose type the kernels do not take."""
        is_autocast = x.dtype in HALVES and torch.is_autocast_enabled(x.device.type)
        return x.dtype is torch.float32 or is_autocast

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """What `to` and its like go through. A tensor that moves otherwise is refused when used."""
        probe = fn(self.prepared.new_empty(1, dtype=self._dtype))
        self._follow(resolve_device(probe.device), probe.dtype)
        return super()._apply(lambda tensor: self._converted(tensor, fn), *args, **kwargs)

    def _follow(self, device: torch.device, dtype: torch.dtype) -> None:
        if device != self.prepared.device or not self._serves(dtype):
            self._adopt(self._stored_weight(), device, dtype)
        self._dtype = dtype

    def _converted(self, tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
        return tensor if tensor is self.prepared else fn(tensor)

    def _can_load(self, format: Tensor, assign: bool) -> bool:
        """`format` is that entry of a state dict."""
        if not self.prepared.is_meta:
            return True
        if not (format.is_meta or assign):
            warnings.warn(
                f"{type(self).__name__} on the meta device loads nothing: pass assign=True",
                stacklevel=2,
            )
        return assign and not format.is_meta

    def __getstate__(self) -> dict[str, Any]:
        """Without the prepared layout, which another wheel or another GPU could not read."""
        state = dict(super().__getstate__())
        state["_buffers"] = {n: b for n, b in state["_buffers"].items() if n != "prepared"}
        # An empty tensor marks the place, so that `map_location` applies.
        state["_place"] = self.prepared.new_empty(0)
        state["_portable"] = self._for_pickle()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        place, portable = state.pop("_place"), state["_portable"]
        super().__setstate__(state)
        self._adopt(self._from_pickle(portable), place.device, self._dtype)
