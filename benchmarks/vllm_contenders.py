"""The peers among vLLM's compiled operators: Marlin, Machete and its CUTLASS kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from operands import Layer
from rotation import Contender, Ways, rotate
from rounding import BF16, FP8, column_major, pack_words
from vllm_library import operators, swap_axes


def _type_number(layer: Layer) -> int:
    """The integer by which the operators name a weight type."""
    floats = {"fp8_e4m3": (4, 3, 2), "mxfp4": (2, 1, 0), "nvfp4": (2, 1, 0)}
    if layer.format.weight in floats:
        exponent, mantissa, nan_style = floats[layer.format.weight]
        return exponent | mantissa << 8 | 1 << 16 | 1 << 49 | nan_style << 50
    bias = 0 if layer.has_zeros else 2 ** (layer.format.bits - 1)
    return layer.format.bits << 8 | bias << 17 | 1 << 50


def marlin(layer: Layer) -> Contender:
    ops, format, n, k = operators(), layer.format, layer.n, layer.k
    is_int8_x = format.activation == "int8"
    no_order = torch.empty(0, dtype=torch.int32, device="cuda")
    words = pack_words(layer.codes, format.bits).T.contiguous()
    codes = ops.gptq_marlin_repack(words, no_order, k, n, format.bits, is_int8_x)
    order = (8, 8) if format.group_size and not is_int8_x else (4, 4, 2)
    scales, zeros, global_scale = swap_axes(layer.scales.T, *order), None, None
    if layer.has_zeros:
        zeros = pack_words(swap_axes(swap_axes(layer.zeros.T, 8, 8), 4, 2), format.bits)
    if format.weight == "mxfp4":
        scales = swap_axes(scales, 2, 2).to(torch.float8_e8m0fnu)
    elif format.weight == "nvfp4":  # five exponent and three mantissa bits, and no sign
        halves = (swap_axes(scales, 2, 2) / format.scale_unit * 2**7).half()
        scales = (halves.view(torch.int16) >> 7).to(torch.uint8).view(FP8)
        global_scale = torch.tensor([format.scale_unit * 2.0**119], device="cuda")
    elif format.weight == "fp8_e4m3":  # the kernel leaves the exponent's bias to the scale
        scales = (scales * 2.0**120).to(BF16)
    elif is_int8_x:  # the scales are integers, whose unit joins x's scales
        unit = scales.max() / 4096
        scales = (scales / unit).round().to(torch.int16).view(BF16)
    else:
        scales = scales.to(layer.result_dtype)
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    locks = torch.zeros(processors, dtype=torch.int32, device="cuda")

    def bind(x: torch.Tensor, x_scales: torch.Tensor) -> Ways:
        factors = (x_scales * unit if is_int8_x else None, global_scale)
        # The four flags: all of K, no atomics, a float32 reduction, integer zero points.
        rest = (None, None, locks, _type_number(layer), len(x), n, k, True, False, True, False)
        return [lambda w, s, z: ops.marlin_gemm(x, None, w, None, s, *factors, z, *rest)]

    return rotate((codes, scales.contiguous(), zeros), bind)


def machete(layer: Layer) -> Contender:
    """With every schedule that it has, since its own heuristic often misses the best."""
    ops, dtype, kind = operators(), layer.result_dtype, _type_number(layer)
    codes = ops.machete_prepack_B(pack_words(layer.codes, layer.format.bits).T, dtype, kind, dtype)
    offsets = (-layer.scales * layer.zeros).T.to(dtype).contiguous() if layer.has_zeros else None
    offset_type = None if offsets is None else dtype
    schedules = ops.machete_supported_schedules(dtype, kind, dtype, offset_type, None, None, None)

    def way(x: torch.Tensor, schedule: str) -> Callable[..., Any]:
        rest = (layer.format.group_size, None, None, schedule)
        return lambda w, s, z: ops.machete_mm(x, w, kind, None, s, z, *rest)

    scales = layer.scales.T.to(dtype).contiguous()
    return rotate((codes, scales, offsets), lambda x, _: [way(x, name) for name in schedules])


def cutlass(layer: Layer) -> Contender:
    ops = operators()

    def bind(x: torch.Tensor, x_scales: torch.Tensor) -> Ways:
        x_scales = column_major(x_scales) if layer.format.block_rows > 1 else x_scales
        y = x.new_full((len(x), layer.n), torch.nan, dtype=BF16)
        return [lambda w, s: ops.cutlass_scaled_mm(y, x, w, x_scales, s, None) or y]

    return rotate(layer.transposed_byte_operands(), bind)


def cutlass_w4a8(layer: Layer) -> Contender:
    ops, unit, group_size = operators(), layer.format.scale_unit, layer.format.group_size
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream()):  # on any other, the packing goes wrong
        codes = ops.cutlass_encode_and_reorder_int4b(pack_words(layer.codes ^ 8, 4).T)
        scales = ops.cutlass_pack_scale_fp8((layer.scales.T / unit).contiguous().to(FP8))
    torch.cuda.synchronize()
    units = torch.full((layer.n, 1), unit, device="cuda")

    def bind(x: torch.Tensor, x_scales: torch.Tensor) -> Ways:
        return [lambda w, s: ops.cutlass_w4a8_mm(x, w, s, group_size, units, x_scales, None, None)]

    contender = rotate((codes, scales), bind)
    torch.cuda.synchronize()  # the copies are made before the default stream has its memory back
    return contender
