"""`prepare_experts`: from portable weights to a layer that is laid out for a device's kernels."""

from __future__ import annotations

import math
from typing import Any, NoReturn

from precast import _driver
from precast._arrays.capsules import Described
from precast._operators.matmul.preparation import parse_device
from precast._operators.moe.cpu import CpuExperts, experts_for_cpu
from precast._operators.moe.layer import Layer, Settings, read_layer
from precast._operators.moe.site import STORED, Site
from precast._spec.dtypes import OPERAND_BYTES
from precast._spec.errors import InputError


class PreparedExperts:
    """A layer of experts that is bound to one device. `prepare_experts` makes one."""

    __slots__ = ("__weakref__", "_buffers", "_on_cpu", "_settings", "_site", "_stored")

    _settings: Settings
    _on_cpu: CpuExperts | Layer | None  # the rest are set on a GPU
    _site: Site
    _buffers: dict[str, _driver.Buffer]
    _stored: list[Described | None]  # each of `STORED`

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise InputError("PreparedExperts cannot be made directly: call precast.prepare_experts")

    @property
    def shape(self) -> tuple[int, int, int]:
        """(E, H, I), which is the shape of `down`."""
        return self._settings.experts, self._settings.hidden, self._settings.inner

    @property
    def activation(self) -> str:
        return self._settings.activation

    @property
    def device(self) -> str:
        return "cpu" if self._on_cpu is not None else f"cuda:{self._site.ordinal}"

    @property
    def nbytes(self) -> int:
        if (layer := self._on_cpu) is None:
            return sum(buffer.size for buffer in self._buffers.values())
        if isinstance(layer, CpuExperts):
            return layer.nbytes
        biases = sum(bias.nbytes for bias in layer.biases().values())
        return layer.gate_up.nbytes + layer.down.nbytes + biases

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "PreparedExperts cannot be copied or stored, since their layout is private to this "
            "wheel: store the QuantizedWeights, and prepare them again"
        )

    def __repr__(self) -> str:
        return (
            f"PreparedExperts(shape={self.shape}, function={self._settings.function.name!r}, "
            f"activation={self.activation!r}, device={self.device!r})"
        )


def prepare_experts(
    gate_up: Any,
    down: Any,
    device: Any = "cuda",
    activation: Any = None,
    *,
    function: str = "silu",
    limit: float | None = None,
    slope: float = 1.0,
    offset: float = 0.0,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    interleaved: bool = False,
    weights_on_input: bool = False,
    activation_group_size: int | None = None,
    batch_invariant: bool = False,
) -> PreparedExperts:
    """Lay a layer of experts out on `device`. It is ready for any stream on return.

    `gate_up` is a QuantizedWeight [E, 2I, H] with the gate's rows first, or with alternating rows
    if it is `interleaved`. It is [E, I, H] for experts without a gate. `down` is [E, H, I]. Either
    may be a list of matrices instead, and `gate_up` may be a pair (gate, up) of stacks [E, I, H],
    or a list of such pairs of matrices.

    An expert's inner values are `function(min(gate, limit)) * (clamp(up, limit) + offset)`.
    `function` is "silu", "gelu", "gelu_tanh", "relu", "relu2", "swiglustep" or "situ", and SiLU is
    `g * sigmoid(slope * g)`. Biases are floats [E, 2I] and [E, H], in the order of the rows.
    With `weights_on_input`, a routing weight multiplies an expert's x, and not its result.
    The other arguments are those of `prepare`.
    """
    layer = read_layer(
        gate_up,
        down,
        activation,
        function=function,
        limit=limit,
        slope=slope,
        offset=offset,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        interleaved=interleaved,
        weights_on_input=weights_on_input,
        activation_group_size=activation_group_size,
        batch_invariant=batch_invariant,
    )
    prepared = object.__new__(PreparedExperts)
    prepared._settings = layer.settings
    if (ordinal := parse_device(device)) is None:
        prepared._on_cpu = experts_for_cpu(layer)
        return prepared
    site, gpu = Site(layer, ordinal), _driver.device(ordinal)
    buffers = {
        name: _driver.Buffer(gpu, math.prod(shape) * OPERAND_BYTES[dtype])
        for name, (dtype, shape) in site.layouts.items()
    }
    addresses = {name: buffer.address for name, buffer in buffers.items()}
    site.lay_out(layer, addresses, _driver.stream_of(gpu))
    prepared._on_cpu, prepared._site, prepared._buffers = None, site, buffers
    prepared._stored = [
        Described(addresses[name], ordinal, *site.layouts[name]) if name in addresses else None
        for name in STORED
    ]
    return prepared
