"""Humming's two kinds of layer, with the steps that vLLM 0.35 takes on one GPU."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

import torch

from experts.problems import OSS_LIMIT, OSS_SLOPE, Call, Contender, Problem, Stack
from experts.vllm_modules import vllm_moe
from rounding import BF16

_WEIGHT_TYPES = {"w4a16": "int4", "mxfp4": "float4e2m1", "fp8_block": "float8e4m3"}


class _Projection:
    def __init__(self, problem: Problem, stack: Stack) -> None:
        from humming.layer import HummingLayer

        format, (experts, n, k) = problem.format, stack.codes.shape
        weight_config = {"dtype": _WEIGHT_TYPES[problem.name], "group_size": format.group_size}
        input_config = None
        tensors = {"weight": stack.words(format.bits), "weight_scale": stack.scales.to(BF16)}
        if problem.name == "mxfp4":
            weight_config["scale_dtype"] = "float8e8m0"
            tensors["weight_scale"] = stack.scales.to(torch.float8_e8m0fnu)
        elif problem.name == "fp8_block":
            weight_config["group_size_n"] = 128
            input_config = {"dtype": "float8e4m3", "group_size": 128}
            tensors["weight_scale"] = stack.block_scales()
        if stack.bias is not None:
            tensors["bias"] = stack.bias
        with torch.device("cuda"):
            self._layer = HummingLayer(
                shape_n=n,
                shape_k=k,
                weight_config=weight_config,
                input_config=input_config,
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                num_experts=experts,
                has_bias=stack.bias is not None,
                torch_dtype=BF16,
            )
        self._layer.load_from_tensors(tensors)
        del tensors  # to leave room for the transform
        self._layer.transform()

    def chosen(self, rows: int, gemm_type: str) -> tuple[int, Callable[..., torch.Tensor]]:
        """The tokens in a tile, and the product, with Humming's own kernel for so many rows."""
        from humming.tune import get_heuristics_config

        choice = get_heuristics_config(self._layer.humming_config, rows, gemm_type=gemm_type)
        return choice["block_shape"][0], functools.partial(
            self._layer,
            valid_shape_m=rows,
            compute_config=json.dumps({"gemm_type": gemm_type}),
            tuning_config=json.dumps(choice),
        )

    def inputs(self, x: torch.Tensor, **activation: str) -> Any:
        """x after any activation, and its scales or None. It takes one kernel or none."""
        from humming.forward import may_process_input

        return may_process_input(self._layer.humming_config, x, **activation)[:2]


def _stacks(problem: Problem) -> tuple[Stack, Stack]:
    return problem.padded(256, 128) if problem.name == "fp8_block" else (problem.up, problem.down)


def _activation(problem: Problem) -> dict[str, str]:
    kind, formula = "binary_split", "b * __fdividef(a, 1.f + __expf(-a))"
    if problem.shape.is_oss:
        gate, up = f"fminf(a, {OSS_LIMIT}f)", f"fminf(fmaxf(b, -{OSS_LIMIT}f), {OSS_LIMIT}f)"
        kind = "binary_interleaved"
        formula = f"({up} + 1.f) * __fdividef({gate}, 1.f + __expf(-{OSS_SLOPE}f * {gate}))"
    return {"activation_type": kind, "activation_impl": formula}


def indexed(problem: Problem) -> Contender:
    """Its kernels gather the rows by index."""
    align = vllm_moe("moe_align_block_size").moe_align_block_size
    weighted_sum = vllm_moe("moe_fused_mul_sum").moe_fused_mul_sum
    stacks, activation = _stacks(problem), _activation(problem)
    up, down = (_Projection(problem, stack) for stack in stacks)

    def bind(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> list[Call]:
        x = stacks[0].widened(x)
        up_tile, multiply_up = up.chosen(ids.numel(), "indexed")
        down_tile, multiply_down = down.chosen(ids.numel(), "indexed")

        def order(tile: int) -> dict[str, torch.Tensor]:
            names = "sorted_ids", "expert_ids", "num_tokens_padded"
            return dict(zip(names, align(ids, tile, problem.shape.experts), strict=True))

        def call() -> torch.Tensor:
            orders = {tile: order(tile) for tile in {up_tile, down_tile}}
            rows, scales = up.inputs(x)
            both = multiply_up(rows, input_scale=scales, top_k=ids.shape[1], **orders[up_tile])
            rows, scales = down.inputs(both, **activation)
            parts = multiply_down(rows, input_scale=scales, top_k=1, **orders[down_tile])
            return weighted_sum(parts.view(*ids.shape, -1), weights)

        return [call]

    return bind


def grouped(problem: Problem) -> Contender:
    """The rows are first copied into their experts' order, as under expert parallelism."""
    sorting, count = vllm_moe("moe_permute_unpermute"), problem.shape.experts
    stacks, activation = _stacks(problem), _activation(problem)
    up, down = (_Projection(problem, stack) for stack in stacks)

    def bind(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> list[Call]:
        x = stacks[0].widened(x)
        copied, y = up.inputs(x)[0], torch.empty_like(x)
        scratch = sorting.MoEPermuteScratch(
            len(copied), ids.shape[1], count, count, copied.device, copied.shape[1], copied.dtype
        )
        _, multiply_up = up.chosen(ids.numel(), "grouped_contiguous")
        _, multiply_down = down.chosen(ids.numel(), "grouped_contiguous")

        def call() -> torch.Tensor:
            rows, scales, starts, places, _ = sorting.moe_permute(
                *up.inputs(x), ids, count, scratch=scratch
            )
            both = multiply_up(rows, input_scale=scales, expert_layout=starts)
            rows, scales = down.inputs(both, **activation)
            parts = multiply_down(rows, input_scale=scales, expert_layout=starts)
            sorting.moe_unpermute(y, parts, weights, places, starts)
            return y

        return [call]

    return bind
