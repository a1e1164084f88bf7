"""Runs the installed packs' routines on torch's tensors."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Hashable
from typing import Any

import torch

from precast import _driver, _native
from precast._operators.matmul import preparation
from precast._operators.routines.binding import Bound, WeightLayout, choose_among
from precast._operators.routines.finding import equal_routines, usual_form
from precast._operators.routines.operands import OPTIONAL, Case, Identity, key_of
from precast._operators.routines.precision import EXACT, Precision
from precast._packs.pack import Pack
from precast._spec.errors import InputError
from precast.torch._preparing import resolve_device

_REMEMBERED_CASES = 4096  # of each routine, since dynamic sizes bring ever more
_READS_TENSORS = _native.has_exchange_api(torch.Tensor)  # Before torch 2.10 it needs capsules.


def find(
    identity: Identity,
    device: torch.device,
    precision: Precision = EXACT,
    *,
    keeps_copies: bool = True,
) -> Routine | None:
    """None unless the device is a GPU for which the routine was built, and exact enough.

    A caller that `keeps_copies` lays a weight out once, so that costs a call nothing.
    """
    if device.type != "cuda":
        return None
    packs, place = preparation.packs_in_use(), resolve_device(device)
    return _find(packs, key_of(identity), place, precision, keeps_copies)


@functools.cache
def _find(
    packs: tuple[Pack, ...], key: str, place: torch.device, precision: Precision, keeps_copies: bool
) -> Routine | None:
    gpu, (usual_key, _) = _driver.device(place.index), usual_form(json.loads(key))
    routines = (item for pack in packs for item in equal_routines(pack, gpu).get(usual_key, ()))
    if not any(precision.allows(routine.signature) for routine in routines):
        return None

    def choose(case: Case) -> Bound | None:
        return choose_among(packs, key, case, gpu, precision, keeps_copies=keeps_copies)

    return Routine(choose, place)


class Routine:
    def __init__(self, choose: Callable[[Case], Bound | None], place: torch.device) -> None:
        @functools.lru_cache(maxsize=_REMEMBERED_CASES)
        def bind(key: str) -> Call | None:
            bound = choose(json.loads(key))
            return None if bound is None else Call(bound, place)

        self._bind = bind

    def bind(self, case: Case) -> Call | None:
        """Chooses a variant and loads its kernels. None if no variant can run the case."""
        return self._bind(key_of(case))


class Call:
    """One case of a routine on one GPU. It never changes, so threads and streams can share it.

    Operands are contiguous and aligned to 16 bytes. Any shape with the right element count will do.
    """

    def __init__(self, bound: Bound, place: torch.device) -> None:
        decision = bound.decision
        self.variant, self.source = decision.variant.name, decision.variant.source
        self.origin, self.pack = decision.origin, bound.binding.operator.pack.name
        self.layout: Hashable | None = bound.layout and bound.layout.key
        self.weight_layout, self.copier = bound.layout, bound.copier
        self._names, self._scratch_bytes = bound.names, decision.workspace_bytes
        self._place, self._run = place, bound.binding.run

    def __call__(self, y: torch.Tensor, **operands: Any) -> None:
        """With a `layout`, the bias that counts is the one that `lay_out` was given.

        An int is the address of what the `copier` wrote.
        """
        operands["y"] = y
        if self.weight_layout is not None:
            _address_parts(self.weight_layout, operands)
        values = list(map(operands.get, self._names))  # type: ignore[arg-type]
        if not _READS_TENSORS:
            values = list(map(_capsule, values))
        scratch, address = None, 0
        if size := self._scratch_bytes:
            scratch = torch.empty(size, dtype=torch.uint8, device=self._place)
            address = scratch.data_ptr()
        self._run(values, address, size, current_stream(self._place))

    def lay_out(
        self,
        weight: torch.Tensor,
        into: torch.Tensor | None = None,
        *,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The copy to pass as `weight` to any call with this `layout`. It holds the bias too."""
        layout, place = self.weight_layout, self._place
        if layout is None:
            raise InputError(f"{self.variant} has no layout: pass it the weight as it is")
        if weight.nbytes != layout.source_bytes or not weight.is_contiguous():
            raise InputError(f"weight is not {layout.source_bytes} contiguous bytes: pass its own")
        if into is None:
            into = torch.empty(layout.size(bias is not None), dtype=torch.uint8, device=place)
        _check_copy(layout, into, with_bias=bias is not None)
        if bias is not None:
            # Through `data`, since `into` may have been made in inference mode.
            into.data[layout.bias_offset :].view(weight.dtype).copy_(bias.detach().view(-1))
        layout.prepare(weight.data_ptr(), into.data_ptr(), current_stream(place))
        return into


def current_stream(place: torch.device) -> int:
    """`torch.cuda.current_stream` would take longer than all the rest of a call."""
    return int(torch._C._cuda_getCurrentRawStream(place.index))


def _address_parts(layout: WeightLayout, operands: dict[str, Any]) -> None:
    """Puts the addresses of a copy's two parts in place of the weight and the bias."""
    copy, with_bias = operands["weight"], operands.get(OPTIONAL) is not None
    if type(copy) is not int:
        _check_copy(layout, copy, with_bias)
        operands["weight"] = copy.data_ptr()
    if with_bias:
        operands[OPTIONAL] = operands["weight"] + layout.bias_offset


def _check_copy(layout: WeightLayout, copy: torch.Tensor, with_bias: bool) -> None:
    if copy.dtype is not torch.uint8 or copy.numel() != layout.size(with_bias):
        raise InputError(
            f"the weight is {copy.dtype} {list(copy.shape)}: pass the {layout.size(with_bias)} "
            "bytes from lay_out, which takes a bias if the call does"
        )


def _capsule(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.utils.dlpack.to_dlpack(value.detach())
    return value
