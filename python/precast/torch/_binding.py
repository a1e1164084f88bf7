"""Checks that a tensor is what its layout says, and finds the kernels or arrays behind it."""

from __future__ import annotations

from typing import Any

import torch

from precast._operators.matmul import preparation
from precast._operators.matmul.cpu_panels import read_panels
from precast._packs.pack import Pack, Site, shared_site
from precast._spec.errors import InputError, UnsupportedError
from precast._weights.parts import Parts
from precast.torch._layout import Layout, kernels_for, parse_layout

# By layout and GPU: the site, and the shape of a prepared tensor.
SITES: dict[tuple[str, int], tuple[Site, tuple[int]]] = {}


def site_of(weight: Any, layout: str) -> Site:
    """For a tensor on a GPU. The first call for a layout loads its kernels."""
    ordinal = weight.get_device()
    if (layout, ordinal) not in SITES:
        check_place(weight, layout)
        wanted = parse_layout(layout)
        site = shared_site(writer_of(wanted, ordinal), wanted.kind, ordinal)
        SITES[layout, ordinal] = site, (site.plan.prepared_bytes(),)
    site, (nbytes,) = SITES[layout, ordinal]
    check_bytes(weight, nbytes)
    return site


def writer_of(layout: Layout, ordinal: int) -> Pack:
    """Precedence plays no part, so a layout stays valid when more packs are installed."""
    packs = [pack for pack in preparation.packs_in_use() if pack.serves(layout.kind, ordinal)]
    here = {kernels_for(pack, layout.kind, ordinal): pack for pack in packs}
    if layout.kernels not in here:
        raise UnsupportedError(
            f"the weight was laid out for the kernels {layout.kernels}, but cuda:{ordinal} "
            f"runs {', '.join(here) or 'none for its format'}: prepare it again, and export or "
            "compile the model again, with this wheel and these packs on this kind of GPU"
        )
    return here[layout.kernels]


def parts_of(weight: Any, text: str) -> Parts:
    """For a tensor on the CPU. The arrays share its memory if it holds the portable ones."""
    layout = parse_layout(text)
    check_place(weight, text)
    check_bytes(weight, layout.nbytes)
    assert layout.form is not None
    if layout.stacks is None:
        return layout.form.view(weight.numpy())
    (arrays,) = layout.stacks.views(weight.numpy())
    return read_panels(layout.form.blank(), layout.kind.activation_group_size, arrays, 0)


def check_place(weight: Any, layout: str) -> None:
    check_device(weight, is_for_gpu=parse_layout(layout).form is None)


def check_device(weight: Any, is_for_gpu: bool) -> None:
    if weight.device.type not in ("cuda" if is_for_gpu else "cpu", "meta"):
        raise InputError(
            f"the weight was prepared for {'a GPU' if is_for_gpu else 'the CPU'}, but its tensor "
            f"is on {weight.device}: prepare it there, or move its module with that one's own `to`"
        )


def check_together(weight: Any, inputs: dict[str, Any]) -> None:
    for name, tensor in inputs.items():
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{name} is a {type(tensor).__name__}: pass a torch tensor")
        if tensor.device != weight.device:
            fix = "load the weight first" if weight.is_meta else f"move {name} there"
            raise InputError(
                f"{name} is on {tensor.device}, but the weight is on {weight.device}: {fix}"
            )


def check_bytes(weight: Any, nbytes: int) -> None:
    if weight.dtype != torch.uint8 or weight.shape != (nbytes,) or not weight.is_contiguous():
        raise InputError(
            f"weight is {weight.dtype} {list(weight.shape)}, but the layout needs {nbytes} "
            "contiguous bytes: pass the tensor that was prepared with it"
        )
