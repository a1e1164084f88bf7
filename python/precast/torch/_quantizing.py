"""`precast.quantize` on a tensor's own device. It gives the same bits, much sooner on a GPU."""

from __future__ import annotations

import logging
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from precast._arrays.host import to_numpy
from precast._spec.weight_types import WeightType
from precast._weights import QuantizedWeight
from precast._weights.formats import field_values, packed_bytes
from precast._weights.quantize import nvfp4_global_scale, sorted_levels
from precast.torch._blank import blank_weight, quantize_with
from precast.torch._device_weight import DeviceWeight

log = logging.getLogger("precast")

_CHUNK_ELEMENTS = 2**24  # whose temporaries take about 600 MB
_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_LARGEST_ORDINARY = 2.0**100  # below this, no level can overflow float32


def quantize_tensor(w: Tensor, dtype: str, group_size: int | None) -> QuantizedWeight:
    """`precast.quantize` of a matrix, which a GPU works out if the matrix lies there."""
    if w.is_cuda and w.numel() and w.dtype in _FLOAT_TYPES:
        try:
            return QuantizedWeight._of(quantize_on_device(w.detach(), dtype, group_size).on_host())
        except torch.cuda.OutOfMemoryError:  # as when the float model all but fills the GPU
            log.warning("Quantising a weight %s on the host, since the GPU is full", list(w.shape))
    return quantize_with(w, dtype, group_size)


def quantize_on_device(w: Tensor, dtype: str, group_size: int | None) -> DeviceWeight:
    """`w` is a matrix of floats of 16 or 32 bits. `group_size` may be `USUAL`."""
    n, k = w.shape
    blank = blank_weight(n, k, dtype, group_size)._parts
    code_type, farthest = blank.code_type, float(w.abs().max())
    if code_type.is_dense or not farthest < _LARGEST_ORDINARY:
        # A dense weight needs no arithmetic, and only the host knows extremes and names a NaN.
        return DeviceWeight.of(quantize_with(w, dtype, group_size)._parts, w.device)

    global_scale = nvfp4_global_scale(farthest) if code_type.needs_global_scale else None
    groups, width = blank.scales.shape[1], min(blank.group_size or k, k)
    packed, scales, zeros = [], [], []
    for rows in w.split(max(_CHUNK_ELEMENTS // k, 1)):
        padded = functional.pad(rows.contiguous().float(), (0, groups * width - k))
        values = padded.view(-1, groups, width)
        if code_type.is_integer:
            fields, chunk_scales, chunk_zeros = _round_to_integers(values, code_type)
            zeros.append(chunk_zeros)
        else:
            factor = 1.0 if global_scale is None else float(global_scale)
            fields, chunk_scales = _round_to_levels(values, code_type, factor)
        packed.append(_pack_bits(fields.flatten(1)[:, :k].to(torch.uint8), code_type.bits))
        scales.append(chunk_scales.float())

    terms: dict[str, Any] = {"global_scale": global_scale}
    terms["scales"] = to_numpy(torch.cat(scales), "scales").astype(blank.scales.dtype)
    if code_type.has_zeros:
        terms["zeros"] = to_numpy(torch.cat(zeros).to(torch.uint8), "zeros")
    return DeviceWeight.with_codes(blank, torch.cat(packed), **terms)


def _round_to_integers(values: Tensor, code_type: WeightType) -> tuple[Tensor, Tensor, Tensor]:
    """The stored fields, scales and zero points of values [rows, groups, width]."""
    lowest, highest = values.aminmax(dim=2)
    below, above = -lowest.clamp(max=0).double(), highest.clamp(min=0).double()
    if code_type.has_zeros:
        scales = _round_up_to_bfloat16(_divide(below + above, code_type.max_code))
    else:
        far_side = _divide(torch.maximum(below, above), -code_type.min_code)
        near_side = _divide(torch.minimum(below, above), code_type.max_code + 0.5)
        steps = _round_up_to_bfloat16(torch.maximum(far_side, near_side))
        scales = torch.where(above > below, -steps, steps)
    divisors = torch.where(scales == 0, 1, scales).float()
    zeros = (below / divisors).round().float() if code_type.has_zeros else torch.zeros_like(lowest)
    codes = (values / divisors[..., None]).round_().add_(zeros[..., None])
    fields = codes.clamp_(code_type.min_code, code_type.max_code).sub_(code_type.min_code)
    return fields, scales, zeros


def _round_to_levels(values: Tensor, code_type: WeightType, factor: float) -> tuple[Tensor, Tensor]:
    """The stored fields and scales of values [rows, groups, width], for uneven levels."""
    levels, codes = sorted_levels(field_values(code_type))
    needed = _divide(values.abs().amax(dim=2).double(), levels[-1] * factor)
    if code_type.scale_type is None:
        scales = _round_up_to_bfloat16(needed)
    else:
        every_scale, _ = sorted_levels(np.arange(256, dtype=np.uint8).view(code_type.scale_type))
        choices = needed.new_tensor(every_scale)
        scales = choices[torch.searchsorted(choices[:-1], needed)]
    steps = torch.where(scales == 0, 1, scales * factor)
    midpoints = needed.new_tensor((levels[:-1] + levels[1:]) / 2)
    nearest = torch.searchsorted(midpoints, values / steps[..., None])
    return values.new_tensor(codes, dtype=torch.uint8)[nearest], scales


def _divide(values: Tensor, divisor: float) -> Tensor:
    """Given a plain number, a GPU would multiply by its reciprocal, which rounds otherwise."""
    return values / values.new_full((), divisor)


def _round_up_to_bfloat16(steps: Tensor) -> Tensor:
    nearest = steps.abs().bfloat16()
    too_small = nearest.double() < steps
    return (nearest.view(torch.int16) + too_small).view(torch.bfloat16).double()


def _pack_bits(fields: Tensor, bits: int) -> Tensor:
    """Each row as a little-endian bit stream."""
    if bits == 8:
        return fields
    rows, count = fields.shape
    period_bits = math.lcm(bits, 8)  # after which a field starts on a byte boundary again
    period = period_bits // bits
    runs = functional.pad(fields, (0, -count % period)).view(rows, -1, period)
    shifts = torch.arange(0, period_bits, bits, dtype=torch.int32, device=fields.device)
    words = (runs.int() << shifts).sum(dim=2, keepdim=True, dtype=torch.int32)
    stream = words.view(torch.uint8)[..., : period_bits // 8].reshape(rows, -1)
    return stream[:, : packed_bytes(count, bits)]
