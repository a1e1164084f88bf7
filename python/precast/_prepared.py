"""`prepare`: from a portable weight to one that is laid out for a device's kernels."""

from __future__ import annotations

import itertools
import re
import sys
from typing import Any, NoReturn

from precast import _driver, _native
from precast._errors import InputError
from precast._formats import activation_name
from precast._kernel_support import require_kernel, require_matrix
from precast._plans import DTYPE_CODES, WeightKind, shared_plan
from precast._weights import QuantizedWeight

_ALIGNMENT = 256


class PreparedWeight:
    """A weight that is bound to one device and one activation type. `prepare` makes one."""

    __slots__ = ("__weakref__", "_address", "_buffer", "_kind", "_ordinal", "_plan", "_portable")

    _kind: WeightKind
    _portable: QuantizedWeight | None  # on the CPU; the rest are set on a GPU
    _ordinal: int
    _plan: _native.Plan
    _buffer: _driver.Buffer
    _address: int

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise InputError("a PreparedWeight cannot be made directly: call precast.prepare")

    @property
    def shape(self) -> tuple[int, int]:
        return self._kind.n, self._kind.k

    @property
    def activation(self) -> str:
        return self._kind.activation

    @property
    def device(self) -> str:
        return "cpu" if self._portable is not None else f"cuda:{self._ordinal}"

    @property
    def nbytes(self) -> int:
        return self._portable.nbytes if self._portable is not None else self._buffer.size

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a PreparedWeight cannot be copied or stored, since its layout is private to this "
            "wheel: store the QuantizedWeight, and prepare it again"
        )

    def __repr__(self) -> str:
        return (
            f"PreparedWeight(shape={self.shape}, dtype={self._kind.dtype!r}, "
            f"activation={self.activation!r}, device={self.device!r})"
        )


def prepare(
    weight: QuantizedWeight,
    device: Any = "cuda",
    activation: Any = "bfloat16",
    *,
    batch_invariant: bool = False,
    dependent_launch: bool = False,
) -> PreparedWeight:
    """Lay `weight` out on `device` and load its kernels. It is ready for any stream on return.

    `device` is "cuda:N" or "cpu", or such a torch device. "cuda" is the current GPU.
    With `batch_invariant`, a row's result has the same bits whatever else is in the batch.
    With `dependent_launch`, a matmul may start up while the kernel before it ends.
    """
    if not isinstance(weight, QuantizedWeight):
        raise InputError(
            f"weight is a {type(weight).__name__}: pass a QuantizedWeight, "
            "from precast.quantize or QuantizedWeight.from_codes"
        )
    ordinal = _parse_device(device)
    n, k = require_matrix(weight._parts)
    if ordinal is not None:
        require_kernel(weight._parts)
    kind = WeightKind(
        weight.dtype,
        weight.group_size,
        activation_name(activation),
        n,
        k,
        weight._group_offset,
        bool(batch_invariant),
        bool(dependent_launch),
    )
    if ordinal is not None:
        return lay_out(weight, kind, ordinal, shared_plan(kind, ordinal))
    prepared = object.__new__(PreparedWeight)
    prepared._kind, prepared._portable = kind, weight
    return prepared


def lay_out(
    weight: QuantizedWeight, kind: WeightKind, ordinal: int, plan: _native.Plan
) -> PreparedWeight:
    require_kernel(weight._parts)  # tuners and checks come here without `prepare`
    device = _driver.device(ordinal)
    stream = _driver.stream_of(device)
    parts = [part for part in (weight._packed, weight._scales, weight._zeros) if part is not None]
    sizes = [-(-part.nbytes // _ALIGNMENT) * _ALIGNMENT for part in parts]
    with device.current():
        buffer = _driver.Buffer(device, plan.prepared_bytes())
        staging = _driver.Buffer(device, sum(sizes))
        addresses = list(itertools.accumulate(sizes[:-1], initial=staging.address))
        for address, part in zip(addresses, parts, strict=True):
            stream.upload(address, part)
        codes, scales, zeros = [*addresses, 0][:3]
        scale_dtype = DTYPE_CODES[weight._scales.dtype.name]
        plan.prepare(codes, scales, scale_dtype, zeros, buffer.address, stream.handle)
        stream.synchronize()
    prepared = object.__new__(PreparedWeight)
    prepared._kind, prepared._portable, prepared._ordinal = kind, None, ordinal
    prepared._plan, prepared._buffer, prepared._address = plan, buffer, buffer.address
    return prepared


def _parse_device(device: Any) -> int | None:
    """The GPU's ordinal, or None for the CPU."""
    text = str(device).lower()
    if text == "cpu":
        return None
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", text):
        return int(match[1]) if match[1] else _current_gpu()
    raise InputError(f"device {device!r} is not understood: pass 'cuda:0', 'cuda:1', ... or 'cpu'")


def _current_gpu() -> int:
    """torch may put off telling the driver which GPU it has made current."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return _driver.current_ordinal()
