"""Precast, and the peers that do not come from vLLM's compiled operators."""

from __future__ import annotations

import functools
import json
from typing import Any

import torch

import precast
from operands import Layer
from rotation import Contender, Ways, rotate
from rounding import BF16, column_major, pack_words
from timing import Call, copies_for_cold_l2


def prepared_copies(layer: Layer, **options: bool) -> list[precast.PreparedWeight]:
    format, weight = layer.format, layer.portable()
    groups = {"activation_group_size": format.activation_group_size}
    return [
        precast.prepare(weight, "cuda:0", format.activation, **groups, **options)
        for _ in range(copies_for_cold_l2(layer.n * layer.k * format.bits / 8))
    ]


def ours(layer: Layer, **options: bool) -> Contender:
    copies = prepared_copies(layer, **options)

    def bind(x: torch.Tensor, x_scales: torch.Tensor | None) -> list[list[Call]]:
        if x_scales is not None and layer.format.activation_group_size:
            x_scales = column_major(x_scales)
        return [[functools.partial(precast.matmul, x, copy, x_scale=x_scales) for copy in copies]]

    return bind


def ours_portable(layer: Layer) -> Contender:
    probe = precast.prepare(layer.portable(), "cuda:0", layer.format.activation)
    if not precast.explain(probe, 4096).schedule.startswith("mma_"):
        raise RuntimeError("this wheel has Hopper's kernels: install one of portable.toml")
    return ours(layer)


def ours_quantizing(layer: Layer) -> Contender:
    """An 8-bit layer that is given x in bfloat16."""
    contender = ours(layer)
    return lambda x, _: contender(layer.wide_x[: len(x)], None)


def cublas(layer: Layer) -> Contender:
    return rotate((layer.dequantized(),), lambda x, _: [lambda w: torch.nn.functional.linear(x, w)])


def tinygemm(layer: Layer) -> Contender:
    codes = torch._convert_weight_to_int4pack(layer.codes[:, ::2] << 4 | layer.codes[:, 1::2], 8)
    offsets = (8 - layer.zeros.float()) * layer.scales * layer.has_zeros
    terms = torch.stack([layer.scales.T, offsets.T], -1).bfloat16().contiguous()
    group_size = layer.format.group_size
    return rotate(
        (codes, terms), lambda x, _: [lambda w, s: torch._weight_int4pack_mm(x, w, group_size, s)]
    )


def scaled_mm(layer: Layer) -> Contender:
    in_blocks = layer.format.block_rows > 1
    options = {"out_dtype": BF16, "use_fast_accum": not in_blocks}

    def bind(x: torch.Tensor, x_scales: torch.Tensor) -> Ways:
        x_scales = column_major(x_scales) if in_blocks else x_scales
        return [lambda w, s: torch._scaled_mm(x, w, x_scales, s, **options)]

    return rotate(layer.transposed_byte_operands(), bind)


def deepgemm(layer: Layer) -> Contender:
    from vllm.third_party import deep_gemm

    def bind(x: torch.Tensor, x_scales: torch.Tensor) -> Ways:
        left = (x, deep_gemm.get_mn_major_tma_aligned_tensor(x_scales))
        y = x.new_full((len(x), layer.n), torch.nan, dtype=BF16)
        return [lambda w, s: deep_gemm.fp8_gemm_nt(left, (w, s), y, disable_ue8m0_cast=True) or y]

    return rotate((layer.byte_weights(), layer.stored_scales()), bind)


def bitsandbytes(layer: Layer) -> Contender:
    """It quantises values that are NF4 already, and so finds the layer's own codes and scales."""
    import bitsandbytes as library

    values = layer.dequantized()
    torch.cuda.synchronize()  # it quantises on the default stream, whichever is current
    codes, state = library.functional.quantize_4bit(
        values, blocksize=layer.format.group_size, quant_type="nf4"
    )
    torch.cuda.synchronize()

    def multiply(x: torch.Tensor, w: torch.Tensor, absmax: torch.Tensor) -> torch.Tensor:
        state.absmax = absmax
        return library.matmul_4bit(x, w, state)

    return rotate((codes, state.absmax), lambda x, _: [functools.partial(multiply, x)])


def _humming_layer(layer: Layer) -> Any:
    from humming.layer import HummingLayer

    format = layer.format
    floats = {"fp8_e4m3": "float8e4m3", "mxfp4": "float4e2m1", "nvfp4": "float4e2m1"}
    weight_type = floats.get(format.weight, f"int{format.bits}")
    weight_config: dict[str, Any] = {"dtype": weight_type, "group_size": format.group_size or 0}
    inputs = {"fp8_e4m3": {"dtype": "float8e4m3"}, "int8": {"dtype": "int8"}}
    input_config: Any = inputs.get(format.activation)
    tensors = {
        "weight": pack_words(layer.codes, format.bits),
        "weight_scale": layer.scales.to(layer.result_dtype),
    }
    if layer.has_zeros:
        weight_config["has_zero_point"] = True
        tensors["zero_point"] = pack_words(layer.zeros.T, format.bits).T
    if format.weight == "mxfp4":
        weight_config["scale_dtype"] = "float8e8m0"
        tensors["weight_scale"] = layer.stored_scales()
    elif format.weight == "nvfp4":
        weight_config |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
        tensors["weight_scale"] = layer.stored_scales()
        tensors["weight_scale_2"] = layer.scales.new_tensor([format.scale_unit])
    elif format.block_rows > 1:
        weight_config["group_size_n"] = format.block_rows
        input_config["group_size"] = format.activation_group_size
        tensors["weight_scale"] = layer.scales[:: format.block_rows]
    with torch.device("cuda"):
        module = HummingLayer(
            shape_n=layer.n,
            shape_k=layer.k,
            weight_config=weight_config,
            input_config=input_config,
            torch_dtype=layer.result_dtype,
        )
    module.load_from_tensors(tensors)
    module.transform()
    return module


def humming(layer: Layer) -> Contender:
    """With its own choice of kernel, compiled only for the values of M that are timed."""
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    module = _humming_layer(layer)
    config = module.humming_config

    def bind(x: torch.Tensor, x_scales: torch.Tensor | None) -> Ways:
        choice = json.dumps(get_heuristics_config(config, shape_m=len(x)))
        options = {"input_scale": x_scales, "locks": module.locks, "tuning_config": choice}
        return [lambda *weights: humming_forward(config, x, *weights, **options)]

    names = ("weight", "weight_scale", "zero_point", "bias", "weight_scale_2")
    return rotate(tuple(getattr(module, name, None) for name in names), bind)
