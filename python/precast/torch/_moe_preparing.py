"""Lays a layer of experts out in one tensor, so that torch's allocator accounts for it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from precast import _driver
from precast._operators.matmul.cpu_weight import check_activation
from precast._operators.moe.layer import Layer, read_layer
from precast._operators.moe.site import STORED, Site
from precast._packs.cpu import NoKernelsError
from precast._spec.errors import InputError, UnsupportedError
from precast.torch._cpu_layout import Stacks
from precast.torch._device_weight import upload_array
from precast.torch._layout import Form, Layout, kernels_for
from precast.torch._moe_binding import matrix_memories
from precast.torch._moe_layout import GpuLayout, HostLayout, layout_text
from precast.torch._preparing import filling, queue_lay_out, resolve_device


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
) -> tuple[Tensor, str]:
    """Like `precast.prepare_experts`, but gives a uint8 tensor and its layout, as `moe` takes them.

    `device` may also be "meta".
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
    return prepare_layer(layer, resolve_device(device))


def prepare_layer(
    layer: Layer, device: torch.device, input_dtype: str | None = None
) -> tuple[Tensor, str]:
    """With `input_dtype`, a GPU's kernels must take an x of that type."""
    if device.type != "cuda":
        return _on_host(layer, device)
    site = Site(layer, device.index)
    layout = _layout_of(site)
    if input_dtype not in (None, *layout.input_dtypes):
        raise UnsupportedError(
            f"the kernels for experts of {layout.format} take no {input_dtype} x: use "
            f"{layout.input_dtypes[0]}, or build a pack whose table of experts has it in `dtypes`"
        )
    tensor = torch.empty(layout.nbytes, dtype=torch.uint8, device=device)
    _fill(layer, site, layout, tensor)
    return tensor, layout_text(layout)


def reload_on_gpu(tensor: Tensor, text: str, layer: Layer) -> None:
    """The tensor's address and layout stay as they are, so captured graphs use the new values."""
    site = Site(layer, tensor.get_device())
    layout = _layout_of(site)
    if layout_text(layout) != text:
        raise InputError(
            "the new experts cannot take the old ones' memory, since they have another format or "
            "another amount of padding: load with assign=True, and capture graphs again"
        )
    _fill(layer, site, layout, tensor)


def _on_host(layer: Layer, device: torch.device) -> tuple[Tensor, str]:
    matrices = [
        parts
        for expert in range(layer.settings.experts)
        for parts in (*layer.gate_up.of_expert(expert), *layer.down.of_expert(expert))
    ]
    every = [Form.of(parts) for parts in matrices]
    forms = {repr(form): form for form in every}
    places = {text: place for place, text in enumerate(forms)}
    biases = Form({}, {name: ("float32", bias.shape) for name, bias in layer.biases().items()})
    choices = [places[repr(form)] for form in every]
    settings, count = layer.settings, len(matrices) // layer.settings.experts
    by_role, stacks = [matrices[first::count] for first in range(count)], None
    with suppress(NoKernelsError):  # of which a call warns
        check_activation(settings.activation)
        stacks = Stacks.of(by_role, settings.activation_group_size)
    layout = HostLayout(settings, biases, list(forms.values()), choices, stacks)
    tensor = torch.zeros(layout.nbytes, dtype=torch.uint8, device=device)
    if device.type == "cpu":
        memory = tensor.numpy()
        for name, target in layout.biases_in(memory).items():
            target[...] = layer.biases()[name]
        if stacks is not None:
            stacks.write(by_role, settings.activation_group_size, memory)
        else:
            for parts, piece in zip(matrices, matrix_memories(layout, memory), strict=True):
                Form.of(parts).write(parts, piece)
    return tensor, layout_text(layout)


def _layout_of(site: Site) -> GpuLayout:
    """The stacks come first, since they need the tensor's own alignment."""
    kind, offer = site.stacks["down"].kind, site.offer
    return GpuLayout(
        settings=site.settings,
        operands=Form({}, {name: site.layouts[name] for name in STORED if name in site.layouts}),
        writer=Layout(kind, kernels_for(offer.pack, kind, site.ordinal)),
        format=offer.format,
        sizes=site.sizes,
        input_dtypes=[row.identity["dtype"] for row in offer.rows(_driver.device(site.ordinal))],
    )


def _fill(layer: Layer, site: Site, layout: GpuLayout, tensor: Tensor) -> None:
    starts = layout.operands.starts()
    with filling(tensor):
        for name, bias in layer.biases().items():
            part = tensor.narrow(0, starts[name], bias.nbytes)
            # Through `data`, even a tensor that was made in inference mode can be written.
            part.data.copy_(upload_array(bias, tensor.device))
        for projection in (layer.gate_up, layer.down):
            name = projection.name
            target, (_, (_, stride)) = tensor.data_ptr() + starts[name], site.layouts[name]
            for expert in range(projection.count):
                for matrix in projection.of_expert(expert):
                    arrays = site.stacks[name].arrays_of(matrix)
                    queue_lay_out(matrix, arrays, site.plans[name], target, tensor.device)
                    target += stride
