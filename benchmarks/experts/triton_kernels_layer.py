"""The layer of OpenAI's `triton_kernels`, from vLLM's copy, with the activation fused."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from experts.problems import OSS_LIMIT, OSS_SLOPE, Call, Contender, Problem, Stack
from experts.vllm_modules import vllm_layers, vllm_moe
from precast._spec.expression import ceil_div
from rounding import BF16
from vllm_library import swap_axes


def triton_kernels(problem: Problem) -> Contender:
    """Its own top-k kernel writes the routing's bit matrix, so making that is not timed."""
    vllm_moe("experts.gpt_oss_triton_kernels_moe")  # which gives vLLM's copy its usual name
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels import routing, swiglu, tensor
    from triton_kernels.matmul_ogs_details import opt_flags

    from experts.paired_swiglu import paired_swiglu

    shape, swizzle = problem.shape, vllm_layers("quantization.utils.mxfp4_utils")._swizzle_mxfp4
    opt_flags.reset_opt_flags_constraints()

    def product(stack: Stack) -> Callable[..., torch.Tensor]:
        weights, precision = stack.codes.mT, None
        if problem.name == "mxfp4":
            scales = stack.scales.to(torch.float8_e8m0fnu).view(torch.uint8)
            weights, flex, scales = swizzle(stack.words(4).view(torch.uint8), scales)
            precision = ogs.PrecisionConfig(
                weight_scale=scales, flex_ctx=ogs.FlexCtx(rhs_data=flex)
            )
        bias = None if stack.bias is None else stack.bias.float()
        return functools.partial(ogs.matmul_ogs, w=weights, bias=bias, precision_config=precision)

    if shape.is_oss:
        up, function = problem.up, ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"))
        activation = ogs.FusedActivation(function, (OSS_SLOPE, OSS_LIMIT), 2)
    else:
        halves = problem.up.codes, problem.up.scales
        up = Stack(*(swap_axes(t, 2, shape.inner, t.shape[2]) for t in halves), None)
        function = ogs.FnSpecs("paired_swiglu", paired_swiglu, ("unused",))
        activation = ogs.FusedActivation(function, (0.0,), 2)
    multiply_up, multiply_down = product(up), product(problem.down)

    def bind(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> list[Call]:
        words, wide = ceil_div(shape.experts, 32), ids.long()
        bits = wide.new_zeros(len(x), words).scatter_add_(1, wide // 32, 1 << (wide % 32))
        bits, ids, weights = bits.int().view(torch.uint32), ids.short(), weights.to(BF16)

        def call() -> torch.Tensor:
            matrix = tensor.Bitmatrix(bits, [len(x), words * 32], [len(x), None])
            plan, gather, scatter = routing.routing_from_bitmatrix(
                matrix, weights, ids, shape.experts, shape.top_k
            )
            rows = multiply_up(
                x, routing_data=plan, gather_indx=gather, fused_activation=activation
            )
            return multiply_down(
                rows, routing_data=plan, scatter_indx=scatter, gammas=plan.gate_scal
            )

        return [call]

    return bind
