"""`prepare`: from a portable weight to one that is laid out for a device's kernels."""

from __future__ import annotations

import itertools
import re
import sys
from typing import Any, NoReturn

from precast import _driver
from precast._operators.matmul import cpu_weight
from precast._operators.matmul.activations import activation_name, check_pair, has_integer_sums
from precast._operators.matmul.cpu_weight import CpuWeight
from precast._operators.matmul.kernel_weight import Arrays, for_kernels, lay_out
from precast._packs.cpu import or_else_the_reference
from precast._packs.installed import serving_packs
from precast._packs.pack import Pack, Site, WeightKind, built_in_pack, shared_site
from precast._spec.errors import InputError, UnsupportedError
from precast._weights import QuantizedWeight

_ALIGNMENT = 256


class PreparedWeight:
    """A weight that is bound to one device and one activation type. `prepare` makes one."""

    __slots__ = ("__weakref__", "_address", "_buffer", "_dtype", "_kind", "_on_cpu", "_site")

    _dtype: str
    _kind: WeightKind
    _on_cpu: CpuWeight | QuantizedWeight | None  # the rest are set on a GPU
    _site: Site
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
        return "cpu" if self._on_cpu is not None else f"cuda:{self._site.ordinal}"

    @property
    def nbytes(self) -> int:
        return self._on_cpu.nbytes if self._on_cpu is not None else self._buffer.size

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a PreparedWeight cannot be copied or stored, since its layout is private to this "
            "wheel: store the QuantizedWeight, and prepare it again"
        )

    def __repr__(self) -> str:
        return (
            f"PreparedWeight(shape={self.shape}, dtype={self._dtype!r}, "
            f"activation={self.activation!r}, device={self.device!r})"
        )


def prepare(
    weight: QuantizedWeight,
    device: Any = "cuda",
    activation: Any = None,
    *,
    activation_group_size: int | None = None,
    batch_invariant: bool = False,
    dependent_launch: bool = False,
) -> PreparedWeight:
    """Lay `weight` out on `device` and load its kernels. It is ready for any stream on return.

    `device` is "cuda:N" or "cpu", or such a torch device. "cuda" is the current GPU.
    `activation` is the type in which x is multiplied: "float16", "bfloat16", "int8", "fp8_e4m3",
    "fp8_e5m2" or "int4". Left out, it is "bfloat16", or "float16" for a weight of that type.
    With `activation_group_size` 128, an 8-bit x has a scale for each token and 128 columns.
    With `batch_invariant`, a row's result has the same bits whatever else is in the batch.
    With `dependent_launch`, a matmul may start up while the kernel before it ends.
    """
    kind = requested_kind(
        weight, activation, activation_group_size, batch_invariant, dependent_launch
    )
    if (ordinal := parse_device(device)) is not None:
        prepared, arrays = place_on_gpu(weight, kind, ordinal)
        _fill(prepared, arrays)
        return prepared
    prepared = object.__new__(PreparedWeight)
    prepared._dtype, prepared._kind = weight._parts.dtype, kind
    prepared._on_cpu = for_cpu(weight, kind)
    return prepared


def place_on_gpu(
    weight: QuantizedWeight, kind: WeightKind, ordinal: int
) -> tuple[PreparedWeight, Arrays]:
    """Gives it kernels and memory. The arrays have yet to be laid out there."""
    prepared = object.__new__(PreparedWeight)
    pack, prepared._kind, arrays = for_kernels(weight._parts, kind, packs_in_use(), ordinal)
    prepared._dtype, prepared._on_cpu = weight._parts.dtype, None
    prepared._site = shared_site(pack, prepared._kind, ordinal)
    prepared._buffer = _driver.Buffer(_driver.device(ordinal), prepared._site.plan.prepared_bytes())
    prepared._address = prepared._buffer.address
    return prepared, arrays


def refuse_unprepared(weight: object) -> NoReturn:
    raise InputError(f"weight is a {type(weight).__name__}: pass the result of precast.prepare")


def packs_in_use() -> tuple[Pack, ...]:
    """The packs that may serve a weight: the installed ones, and then the built-in one."""
    return *serving_packs(), built_in_pack()


def requested_kind(
    weight: QuantizedWeight,
    activation: Any,
    activation_group_size: int | None,
    batch_invariant: bool,
    dependent_launch: bool,
) -> WeightKind:
    """Checks what `prepare` is asked for, as far as that is the same on every device."""
    if not isinstance(weight, QuantizedWeight):
        raise InputError(
            f"weight is a {type(weight).__name__}: pass a QuantizedWeight, "
            "from precast.quantize or QuantizedWeight.from_codes"
        )
    if activation is None:
        activation = "float16" if weight.dtype == "float16" else "bfloat16"
    parts, activation = weight._parts, activation_name(activation)
    if len(parts.shape) != 2:
        raise UnsupportedError(
            f"the weight is a stack of experts {list(parts.shape)}: pass it to "
            "precast.prepare_experts, or prepare each weight[e]"
        )
    check_pair(parts, activation, activation_group_size)
    return WeightKind(
        parts.dtype,
        parts.group_size,
        activation,
        parts.shape[0],
        parts.k,
        activation_group_size=activation_group_size and int(activation_group_size),
        integer_sums=has_integer_sums(parts, activation, activation_group_size),
        batch_invariant=bool(batch_invariant),
        dependent_launch=bool(dependent_launch),
    )


def for_cpu(weight: QuantizedWeight, kind: WeightKind) -> CpuWeight | QuantizedWeight:
    """The weight laid out for the kernels, or else as it is for the reference."""
    with or_else_the_reference():
        cpu_weight.check_kind(kind)
        return cpu_weight.lay_out(
            lambda _: weight._parts, 1, kind.activation, kind.activation_group_size
        )
    return weight


def _fill(prepared: PreparedWeight, arrays: Arrays) -> None:
    device = _driver.device(prepared._site.ordinal)
    stream = _driver.stream_of(device)
    sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()]
    staging = _driver.Buffer(device, sum(sizes))
    starts = itertools.accumulate(sizes[:-1], initial=staging.address)
    addresses = dict(zip(arrays, starts, strict=True))
    for name, array in arrays.items():
        stream.upload(addresses[name], array)
    lay_out(prepared._site.plan, arrays, addresses, prepared._address, stream.handle)
    stream.synchronize()


def parse_device(device: Any) -> int | None:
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
