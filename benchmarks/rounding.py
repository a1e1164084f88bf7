"""Quantises and packs on the GPU, since the host would take longer than all the timing."""

from __future__ import annotations

import functools
import math

import torch

from formats import Format
from precast._weights.formats import field_values, weight_type

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
DTYPES = {"bfloat16": BF16, "float16": torch.float16, "int8": torch.int8, "fp8_e4m3": FP8}
LARGEST_FP8 = 448


@functools.cache
def levels(weight: str, device: str | torch.device = "cuda") -> torch.Tensor:
    """What each code stands for. A signed integer's code counts from its lowest value."""
    return torch.tensor(field_values(weight_type(weight)), device=device)


def _scales(format: Format, groups: torch.Tensor) -> torch.Tensor:
    if format.weight in ("int1", "ternary"):  # by the largest, nearly every weight would be zero
        return groups.abs().mean(-1, keepdim=True).to(BF16).float()
    floats = {"fp8_e4m3": LARGEST_FP8, "mxfp4": 6, "nvfp4": 6, "nf4": 1}
    scales = groups.abs().amax(-1, keepdim=True) / floats.get(format.weight, 2 ** (format.bits - 1))
    if format.block_rows > 1:
        blocks = scales.unflatten(0, (-1, format.block_rows)).amax(1)
        scales = blocks.repeat_interleave(format.block_rows, 0)
    if format.weight == "mxfp4":
        scales = scales.log2().ceil().exp2()
    if unit := format.scale_unit:
        scales = (scales / unit).clamp(max=LARGEST_FP8).to(FP8).float() * unit
    return scales.to(BF16).float()


def _nearest(values: torch.Tensor, ascending: torch.Tensor) -> torch.Tensor:
    return torch.bucketize(values, (ascending[1:] + ascending[:-1]) / 2, out_int32=True)


def quantize_weight(format: Format, w: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Codes [N, K], a byte each or dense values; float32 scales and uint8 zeros [N, groups]."""
    groups = w.unflatten(1, (-1, format.group_size or w.shape[1]))
    scales = torch.ones_like(groups[..., :1]) if format.is_dense else _scales(format, groups)
    scaled, zeros = groups / scales, torch.zeros_like(scales)
    if format.is_dense:
        codes = scaled.to(DTYPES[format.weight])
    elif format.weight == "fp8_e4m3":
        codes = scaled.clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8).view(torch.uint8)
    elif format.weight in ("mxfp4", "nvfp4"):
        sizes = levels(format.weight, w.device)[:8]
        codes = (_nearest(scaled.abs(), sizes) + 8 * (scaled < 0)).byte()
    elif format.weight == "nf4":
        codes = _nearest(scaled, levels("nf4", w.device)).byte()
    else:
        integer = weight_type(format.weight)
        if integer.has_zeros:
            zeros = 2 ** (format.bits - 1) + torch.randint_like(scales, -1, 2)
        rounded = (scaled.round() + zeros).clamp(integer.min_code, integer.max_code)
        codes = (rounded - integer.min_code).byte()
    return codes.flatten(1), scales.squeeze(-1), zeros.squeeze(-1).byte()


def quantize_activations(format: Format, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """8-bit values [M, K] and float32 scales [M, groups], as `precast.matmul` would make them."""
    is_integer = format.activation == "int8"
    largest = 127 if is_integer else LARGEST_FP8
    groups = x.float().unflatten(1, (-1, format.activation_group_size or x.shape[1]))
    peaks = groups.abs().amax(-1, keepdim=True)
    scales = peaks / torch.full_like(peaks, largest)  # torch divides by a number inexactly
    scaled = (groups * scales.reciprocal()).clamp(-largest, largest)
    values = (scaled.round() if is_integer else scaled).flatten(1).to(DTYPES[format.activation])
    return values, scales.squeeze(-1)


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Along the last axis, into a little-endian stream of bytes."""
    period_bits = math.lcm(bits, 8)
    lanes = codes.unflatten(-1, (-1, period_bits // bits)).unbind(-1)

    def byte(first_bit: int) -> torch.Tensor:
        shifts = ((lane, index * bits - first_bit) for index, lane in enumerate(lanes))
        parts = (lane << by if by >= 0 else lane >> -by for lane, by in shifts if -bits < by < 8)
        return functools.reduce(torch.bitwise_or, parts)

    return torch.stack([byte(first) for first in range(0, period_bits, 8)], -1).flatten(-2)


def pack_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return pack_bits(codes, bits).contiguous().view(torch.int32)


def column_major(matrix: torch.Tensor) -> torch.Tensor:
    rows, columns = matrix.shape
    return matrix.new_empty(columns, rows).T.copy_(matrix)
