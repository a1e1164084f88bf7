"""Lays a portable weight out in a tensor, so that torch's allocator accounts for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from precast import _native
from precast._operators.matmul import cpu_weight, preparation
from precast._operators.matmul.kernel_weight import Arrays, for_kernels, lay_out
from precast._packs.cpu import NoKernelsError
from precast._packs.pack import Pack, Site, WeightKind, shared_site
from precast._spec.errors import InputError, UnsupportedError
from precast._weights import QuantizedWeight
from precast._weights.parts import Parts
from precast.torch._binding import check_bytes, check_place, site_of
from precast.torch._cpu_layout import Stacks
from precast.torch._device_weight import DeviceWeight, upload_array
from precast.torch._layout import Form, Layout, kernels_for, parse_layout


def prepare(
    weight: QuantizedWeight,
    device: Any = "cuda",
    activation: Any = None,
    *,
    activation_group_size: int | None = None,
    batch_invariant: bool = False,
    dependent_launch: bool = False,
) -> tuple[torch.Tensor, str]:
    """Like `precast.prepare`, but gives a uint8 tensor and its layout, as `matmul` takes them.

    `device` may also be "meta".
    """
    request = preparation.requested_kind(
        weight, activation, activation_group_size, batch_invariant, dependent_launch
    )
    return prepare_as(request, weight._parts, resolve_device(device))


def prepare_as(
    request: WeightKind, weight: Parts | DeviceWeight, device: torch.device
) -> tuple[torch.Tensor, str]:
    if device.type != "cuda":
        parts = _on_host(weight)
        layout = _for_host(request, parts)
        tensor = torch.zeros(layout.nbytes, dtype=torch.uint8, device=device)
        if device.type == "cpu":
            _write(layout, parts, tensor)
        return tensor, str(layout)
    pack, layout, arrays = _for_gpu(weight, request, preparation.packs_in_use(), device.index)
    site = shared_site(pack, layout.kind, device.index)
    tensor = torch.empty(site.plan.prepared_bytes(), dtype=torch.uint8, device=device)
    _fill(weight, arrays, site, tensor)
    return tensor, str(layout)


def reload(tensor: torch.Tensor, layout: str, weight: QuantizedWeight) -> None:
    """Overwrite a prepared tensor with another weight of the same shape and format.

    Its address and its layout stay as they are, so captured graphs use the new values.
    """
    request = request_like(layout, weight)
    reload_as(request, tensor, layout, weight._parts)


def request_like(layout: str, weight: QuantizedWeight) -> WeightKind:
    """What to ask for, so that the weight gets the same options as the one with this layout."""
    kind = parse_layout(layout).kind
    request = preparation.requested_kind(
        weight,
        kind.activation,
        kind.activation_group_size,
        kind.batch_invariant,
        kind.dependent_launch,
    )
    return replace(request, integer_sums=request.integer_sums and kind.integer_sums)


def reload_as(
    request: WeightKind, tensor: torch.Tensor, layout: str, weight: Parts | DeviceWeight
) -> None:
    old = parse_layout(layout)
    if tensor.is_cuda:
        site = site_of(tensor, layout)
        _, new, arrays = _for_gpu(weight, request, [site.pack], site.ordinal)
        _check_same(old, new)
        _fill(weight, arrays, site, tensor)
        return
    parts = _on_host(weight)
    new = Layout(request, form=Form.of(parts)) if old.stacks is None else _for_host(request, parts)
    _check_same(old, new)
    if not tensor.is_meta:
        check_place(tensor, layout)
        check_bytes(tensor, old.nbytes)
        _write(old, parts, tensor)


def resolve_device(device: Any) -> torch.device:
    """What `precast.prepare` takes, and torch's other names for devices. A GPU has its index."""
    with suppress(RuntimeError, TypeError):  # `parse_device` says what is wrong
        device = torch.device(device)
    if isinstance(device, torch.device) and device.type != "cuda":
        if device.type not in ("cpu", "meta"):
            raise UnsupportedError(
                f"there are no kernels for {device}: use an NVIDIA GPU, or 'cpu'"
            )
        return torch.device(device.type)
    ordinal = preparation.parse_device(device)
    return torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal)


def _on_host(weight: Parts | DeviceWeight) -> Parts:
    return weight.on_host() if isinstance(weight, DeviceWeight) else weight


def _for_host(kind: WeightKind, parts: Parts) -> Layout:
    stacks = None
    with suppress(NoKernelsError):  # of which a call warns
        cpu_weight.check_kind(kind)
        stacks = Stacks.of([[parts]], kind.activation_group_size)
    return Layout(kind, form=Form.of(parts), stacks=stacks)


def _write(layout: Layout, parts: Parts, tensor: torch.Tensor) -> None:
    if layout.stacks is None:
        Form.of(parts).write(parts, tensor.numpy())
    else:
        layout.stacks.write([[parts]], layout.kind.activation_group_size, tensor.numpy())


def _for_gpu(
    weight: Parts | DeviceWeight, request: WeightKind, packs: Sequence[Pack], ordinal: int
) -> tuple[Pack, Layout, Arrays]:
    parts = weight.terms if isinstance(weight, DeviceWeight) else weight
    pack, kind, arrays = for_kernels(parts, request, packs, ordinal)
    return pack, Layout(kind, kernels=kernels_for(pack, kind, ordinal)), arrays


def _fill(weight: Parts | DeviceWeight, arrays: Arrays, site: Site, tensor: torch.Tensor) -> None:
    with filling(tensor):
        queue_lay_out(weight, arrays, site.plan, tensor.data_ptr(), tensor.device)


@contextmanager
def filling(tensor: torch.Tensor) -> Iterator[None]:
    """On the current stream, and so after whatever there still reads the old values."""
    with torch.cuda.device(tensor.device):
        if torch.cuda.is_current_stream_capturing():
            raise InputError(
                "a weight cannot be prepared while a CUDA graph is being captured: do it beforehand"
            )
        tensor.data.zero_()  # the padding, so that equal weights have equal checksums
        yield
        torch.cuda.current_stream().synchronize()


def queue_lay_out(
    weight: Parts | DeviceWeight,
    arrays: Arrays,
    plan: _native.Plan,
    target: int,
    device: torch.device,
) -> None:
    """Within `filling`. torch reuses the staged arrays' memory only later in the same stream."""
    staged = {"codes": weight.codes.contiguous()} if isinstance(weight, DeviceWeight) else {}
    for name in arrays.keys() - staged.keys():
        staged[name] = upload_array(arrays[name], device)
    addresses = {name: part.data_ptr() for name, part in staged.items()}
    lay_out(plan, arrays, addresses, target, torch.cuda.current_stream().cuda_stream)


def _check_same(old: Layout, new: Layout) -> None:
    before, after = _facts(old), _facts(new)
    changes = [
        f"{name} {after.get(name)} in place of {before.get(name)}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    if changes:
        raise InputError(
            f"the new weight cannot take the old one's memory, since it has {', '.join(changes)}: "
            "prepare it anew (for a Linear, load with assign=True), and capture graphs again"
        )


def _facts(layout: Layout) -> dict[str, Any]:
    form = {} if layout.form is None else layout.form.sizes | layout.form.arrays
    if layout.stacks is not None:  # Act-order pads each group to whole runs.
        (panels,) = layout.stacks.panels
        form |= {"run": panels.run, "padded codes": panels.arrays["codes"]}
    return vars(layout.kind) | form
