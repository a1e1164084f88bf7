"""vLLM's Triton, DeepGEMM and Marlin layers, called as its engine calls them on one GPU."""

from __future__ import annotations

import functools
from typing import Any

import torch

from experts.problems import Call, Contender, Problem, Stack
from experts.vllm_modules import vllm_layers, vllm_moe
from rounding import BF16, FP8, pack_words
from vllm_library import swap_axes

_TILE_FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")


def _activation(problem: Problem) -> Any:
    kinds = vllm_moe("activation").MoEActivation
    return kinds.SWIGLUOAI if problem.shape.is_oss else kinds.SILU


def _layer_of(problem: Problem, experts_class: type) -> Contender:
    configs, is_fp8 = vllm_moe("config"), problem.name == "fp8_block"
    up, down = problem.padded(128, 128) if is_fp8 else (problem.up, problem.down)
    w1, w2 = (stack.codes.view(FP8) if is_fp8 else stack.codes for stack in (up, down))
    config = configs.biased_moe_quant_config(up.bias, down.bias)
    if is_fp8:
        options = {"w1_bias": up.bias, "w2_bias": down.bias, "block_shape": [128, 128]}
        config = configs.fp8_w8a8_moe_quant_config(
            up.block_scales(), down.block_scales(), **options
        )
    experts, activation = experts_class(None, config), _activation(problem)
    quantize, count = vllm_moe("utils").moe_kernel_quantize_input, problem.shape.experts

    def bind(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> list[Call]:
        x = up.widened(x)
        sizes = len(x), *w1.shape[1:], ids.shape[1], count, count, None, activation
        *scratch, y = map(x.new_empty, experts.workspace_shapes(*sizes))

        def call() -> torch.Tensor:
            rows, scales = quantize(x, None, config.quant_dtype, False, config.block_shape)
            operands = y, rows, w1, w2, weights, ids, activation, count, None, scales, None
            experts.apply(*operands, *scratch, None, False)
            return y

        return [call]

    return bind


def _triton_tiles(format: str, rows_per_expert: float) -> list[tuple[int, ...]]:
    """The kinds that win in vLLM's tables for the H200. It has none for these layers on an H100."""
    if rows_per_expert <= 24:
        tokens = 16 if rows_per_expert <= 12 else 32
        third = (tokens, 64, 256, 4, 3) if format == "bf16" else (16, 32, 128, 4, 4)
        return [(tokens, 64, 128, 4, 5), (tokens, 128, 128, 4, 3), third]
    if format == "bf16":
        return [(64, 128, 64, 4, 4), (128, 256, 64, 8, 4)]
    return [(64, 128, 128, 4, 3), (64, 128, 128, 4, 4)]


def triton(problem: Problem) -> Contender:
    """With its default tile, and with a few more in place of a user's hours of tuning."""
    as_shipped = _layer_of(problem, vllm_moe("experts.triton_moe").TritonExperts)
    package = vllm_layers("fused_moe")

    def with_tile(call: Call, tile: tuple[int, ...]) -> torch.Tensor:
        with package.override_config(dict(zip(_TILE_FIELDS, tile, strict=True), GROUP_SIZE_M=16)):
            return call()

    def bind(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> list[Call]:
        (call,) = as_shipped(x, ids, weights)
        tiles = _triton_tiles(problem.name, ids.numel() / problem.shape.experts)
        return [call, *(functools.partial(with_tile, call, tile) for tile in tiles)]

    return bind


def deepgemm(problem: Problem) -> Contender:
    """The contiguous layout, in which each expert's rows are padded to a multiple of 128."""
    return _layer_of(problem, vllm_moe("experts.deep_gemm_moe").DeepGemmExperts)


def _marlin_operands(stack: Stack, format: str) -> tuple[torch.Tensor | None, ...]:
    """Its weights, bias and scales."""
    _, n, k = stack.codes.shape
    no_order = torch.empty(0, dtype=torch.int32, device="cuda")
    matrices = (pack_words(codes, 4).T.contiguous() for codes in stack.codes)
    weights = [torch.ops._C.gptq_marlin_repack(w, no_order, k, n, 4, False) for w in matrices]
    scales = swap_axes(stack.scales.mT, 8, 8)
    if format == "mxfp4":
        scales = swap_axes(scales, 2, 2).to(torch.float8_e8m0fnu)
    else:
        scales = scales.to(BF16)
    bias = None if stack.bias is None else swap_axes(stack.bias, 4, 4, 2)
    return torch.stack(weights), bias, scales.contiguous()


def marlin(problem: Problem) -> Contender:
    module = vllm_moe("experts.marlin_moe")
    types = module.scalar_types
    code = (types.uint4b8 if problem.name == "w4a16" else types.float4_e2m1f).id
    up, down = problem.padded(256, 128)
    pairs = zip(*(_marlin_operands(stack, problem.name) for stack in (up, down)), strict=True)
    operands = [tensor for pair in pairs for tensor in pair]
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    options = {
        "activation": _activation(problem),
        "workspace": torch.zeros(4 * processors, dtype=torch.int32, device="cuda"),
        "moe_sum": lambda parts, y, *_: module.ops.moe_sum(parts, y) or y,
    }

    def bind(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> list[Call]:
        x = up.widened(x)
        return [lambda: module.fused_marlin_moe(x, *operands, weights, ids, code, **options)]

    return bind
