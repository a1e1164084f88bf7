"""Precast and its peers. Each makes copies of a layer's weight, and gives a call for each copy."""

from __future__ import annotations

import functools
import importlib.util
import json
from collections.abc import Callable
from typing import Any

import torch

import precast
from operands import GROUP_SIZE, Layer, pack_nibbles
from timing import Call, copies_for_cold_l2

# From x to the contender's ways of multiplying it, of which the fastest counts.
Contender = Callable[[torch.Tensor], list[list[Call]]]


def _rotate(weights: tuple[Any, ...], bind: Callable[..., list[Callable[..., Any]]]) -> Contender:
    count = copies_for_cold_l2(weights[0].nbytes)
    copies = [[None if part is None else part.clone() for part in weights] for _ in range(count)]
    return lambda x: [[functools.partial(way, *copy) for copy in copies] for way in bind(x)]


def ours(layer: Layer, **options: bool) -> Contender:
    weight = layer.portable()
    copies = [
        precast.prepare(weight, "cuda:0", layer.format.activation, **options)
        for _ in range(copies_for_cold_l2(layer.n * layer.k / 2))
    ]
    return lambda x: [[functools.partial(precast.matmul, x, copy) for copy in copies]]


def cublas(layer: Layer) -> Contender:
    dense = layer.dequantized().to(layer.format.activation)
    return _rotate((dense,), lambda x: [lambda w: torch.nn.functional.linear(x, w)])


def tinygemm(layer: Layer) -> Contender:
    codes = torch._convert_weight_to_int4pack(layer.codes[:, ::2] << 4 | layer.codes[:, 1::2], 8)
    offsets = (8 - layer.zeros.float()) * layer.scales
    terms = torch.stack([layer.scales.T, offsets.T], -1).bfloat16().contiguous()
    return _rotate(
        (codes, terms), lambda x: [lambda w, s: torch._weight_int4pack_mm(x, w, GROUP_SIZE, s)]
    )


@functools.cache
def _vllm() -> Any:
    """vLLM's compiled operators, without importing vLLM."""
    package = importlib.util.find_spec("vllm")
    if package is None:
        raise SystemExit("the peers are missing: pip install -r benchmarks/requirements.txt")
    torch.ops.load_library(f"{package.submodule_search_locations[0]}/_C_stable_libtorch.abi3.so")
    return torch.ops._C


def _vllm_type(layer: Layer) -> int:
    """The integer that names a 4-bit type with a bias of 8, or with none."""
    return 4 << 8 | (0 if layer.format.zero_points else 8) << 17 | 1 << 50


def _words(codes: torch.Tensor) -> torch.Tensor:
    return pack_nibbles(codes).view(torch.int32)


def _swap_axes(tensor: torch.Tensor, outer: int, inner: int) -> torch.Tensor:
    return tensor.reshape(-1, outer, inner).transpose(1, 2).reshape(tensor.shape)


def marlin(layer: Layer) -> Contender:
    ops, n, k = _vllm(), layer.n, layer.k
    no_order = torch.empty(0, dtype=torch.int32, device="cuda")
    codes = ops.gptq_marlin_repack(_words(layer.codes).T.contiguous(), no_order, k, n, 4, False)
    scales = _swap_axes(layer.scales.T, 8, 8).to(layer.format.activation).contiguous()
    zeros = None
    if layer.format.zero_points:
        zeros = _words(_swap_axes(_swap_axes(layer.zeros.T, 8, 8), 4, 2))
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    locks = torch.zeros(processors, dtype=torch.int32, device="cuda")

    def bind(x: torch.Tensor) -> list[Callable[..., Any]]:
        # The four flags: all of K, no atomics, a float32 reduction, integer zero points.
        rest = (None, None, locks, _vllm_type(layer), len(x), n, k, True, False, True, False)
        return [lambda w, s, z: ops.marlin_gemm(x, None, w, None, s, None, None, z, *rest)]

    return _rotate((codes, scales, zeros), bind)


def machete(layer: Layer) -> Contender:
    """With every schedule that it has, since its own heuristic often misses the best."""
    ops, dtype, kind = _vllm(), layer.format.activation, _vllm_type(layer)
    codes = ops.machete_prepack_B(_words(layer.codes).T, dtype, kind, dtype)
    offsets = None
    if layer.format.zero_points:
        offsets = (-layer.scales * layer.zeros).T.to(dtype).contiguous()
    offset_type = None if offsets is None else dtype
    schedules = ops.machete_supported_schedules(dtype, kind, dtype, offset_type, None, None, None)

    def way(x: torch.Tensor, schedule: str) -> Callable[..., Any]:
        rest = (GROUP_SIZE, None, None, schedule)
        return lambda w, s, z: ops.machete_mm(x, w, kind, None, s, z, *rest)

    scales = layer.scales.T.to(dtype).contiguous()
    return _rotate((codes, scales, offsets), lambda x: [way(x, name) for name in schedules])


def humming(layer: Layer) -> Contender:
    """With its own choice of kernel, compiled only for the values of M that are timed."""
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    dtype = layer.format.activation
    weight_config: dict[str, Any] = {"dtype": "int4", "group_size": GROUP_SIZE}
    tensors = {"weight": _words(layer.codes), "weight_scale": layer.scales.to(dtype)}
    if layer.format.zero_points:
        weight_config["has_zero_point"] = True
        tensors["zero_point"] = _words(layer.zeros.T).T
    with torch.device("cuda"):
        module = HummingLayer(
            shape_n=layer.n, shape_k=layer.k, weight_config=weight_config, torch_dtype=dtype
        )
    module.load_from_tensors(tensors)
    module.transform()
    config = module.humming_config

    def bind(x: torch.Tensor) -> list[Callable[..., Any]]:
        choice = json.dumps(get_heuristics_config(config, shape_m=len(x)))
        options = {"input_scale": None, "locks": module.locks, "tuning_config": choice}
        return [lambda *weights: humming_forward(config, x, *weights, **options)]

    names = ("weight", "weight_scale", "zero_point", "bias", "weight_scale_2")
    return _rotate(tuple(getattr(module, name, None) for name in names), bind)
