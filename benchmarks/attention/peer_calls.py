"""The other projects' kernels. Whatever they plan on the host is done outside the timing."""

from __future__ import annotations

import enum
import functools
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention.cases import HEAD_SIZE, HEADS, KV_HEADS, PAGE_SIZE
from attention.problems import SCALE, TOLERANCE, Contender, Problem, cold_copies
from rounding import BF16, FP8

FP8_TOLERANCE = 0.1  # They round the softmax's weights to FP8.
TRITON_SEGMENTS, TRITON_SPLIT_SEQUENCES = 16, 128 // KV_HEADS  # as vLLM sets them


def _tolerance(p: Problem) -> float:
    return FP8_TOLERANCE if p.dtype == FP8 else TOLERANCE


@functools.cache
def _vllm_folder() -> str:
    """It is remembered, since a stand-in for the package hides it."""
    if (package := importlib.util.find_spec("vllm")) is None:
        raise ImportError("the peers are missing: docs/benchmarks.md lists them")
    return package.submodule_search_locations[0]


@functools.cache
def _fa3_operators() -> Any:
    """vLLM's build of FlashAttention-3, without importing vLLM."""
    torch.ops.load_library(f"{_vllm_folder()}/vllm_flash_attn/_vllm_fa3_C.abi3.so")
    return torch.ops._vllm_fa3_C


def _by_name(operator: Any, **given: Any) -> Callable[..., Any]:
    """Binds an operator whose many optional arguments have no defaults."""
    names = [argument.name for argument in operator.default._schema.arguments]
    return lambda **more: operator(*map((given | more).get, names))


def _fa3_way(p: Problem, splits: int) -> Callable[[Tensor, Tensor], Tensor]:
    common = {
        "max_seqlen_q": p.queries,
        "max_seqlen_k": p.longest,
        "cu_seqlens_q": p.query_starts,
        "seqused_k": p.lengths,
        "is_causal": True,
        "num_splits": splits,
        "sm_margin": 0,
        "window_size_left": -1,
        "window_size_right": -1,
    }
    schedule = _by_name(_fa3_operators().get_scheduler_metadata, **common)(
        batch_size=p.batch,
        num_heads=HEADS,
        num_heads_k=KV_HEADS,
        headdim=HEAD_SIZE,
        headdim_v=HEAD_SIZE,
        qkv_dtype=p.dtype,
        has_softcap=False,
        page_size=PAGE_SIZE,
        max_seqlen_k_new=0,
    )
    forward = _by_name(
        _fa3_operators().fwd,
        **common,
        q=p.q.to(p.dtype),
        out=p.output(),
        page_table=p.table,
        scheduler_metadata=schedule,
        softmax_scale=SCALE,
        softcap=0.0,
        is_rotary_interleaved=True,
        cp_world_size=1,
        cp_rank=0,
    )
    return lambda keys, values: forward(k=keys, v=values)[0]


def fa3(p: Problem) -> Contender:
    """With the best limit on its splits for each case, which one captured graph could not have."""
    limits = (0, 1) if p.queries == p.longest else (0, 1, 4, 8, 16, 32)
    return Contender([_fa3_way(p, limit) for limit in limits], p.copies, _tolerance(p))


def _flashinfer() -> Any:
    os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
    return importlib.import_module("flashinfer.decode")


def _workspace() -> Tensor:
    return torch.zeros(2**28, dtype=torch.uint8, device="cuda")


def xqa(p: Problem) -> Contender:
    """TensorRT-LLM's kernel for decoding, as FlashInfer ships it."""
    attend, y = _flashinfer().xqa_batch_decode_with_kv_cache, p.output()
    rest = _workspace(), p.table, p.lengths, p.longest, SCALE

    def way(keys: Tensor, values: Tensor) -> Tensor:
        return attend(p.q, (keys, values), *rest, out=y, enable_pdl=False)

    return Contender([way], p.copies, _tolerance(p))


def flashinfer(p: Problem) -> Contender:
    """Set up for a graph, and on tensor cores."""
    pages, y = (p.starts(p.page_counts), p.pages, (p.lengths - 1) % PAGE_SIZE + 1), p.output()
    wrapper = _flashinfer().BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), "NHD", True, True, *(tensor.clone() for tensor in pages)
    )
    wrapper.plan(*pages, HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE, q_data_type=BF16)
    return Contender([lambda *cache: wrapper.run(p.q, cache, out=y, enable_pdl=False)], p.copies)


@functools.cache
def _unified_attention() -> Any:
    """vLLM's Triton kernel. Stand-ins take the place of the rest of vLLM."""
    platform = types.SimpleNamespace(fp8_dtype=lambda: FP8)
    platform.is_rocm = platform.is_xpu = platform.is_device_capability_family = lambda *_: False
    modes = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"
    library, language = map(importlib.import_module, ("triton", "triton.language"))
    stand_ins = {
        "vllm": {"__path__": [_vllm_folder()]},
        "vllm.envs": {"VLLM_BATCH_INVARIANT": False},
        "vllm.logger": {"init_logger": lambda name: None},
        "vllm.platforms": {"current_platform": platform},
        "vllm.triton_utils": {"triton": library, "tl": language},
        "vllm.v1.kv_cache_interface": {"KVQuantMode": enum.IntEnum("Mode", modes, start=0)},
    }
    for name, members in stand_ins.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(members)
    module = importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")
    return module.unified_attention


def triton(p: Problem) -> Contender:
    attend, y = _unified_attention(), p.output()
    rows = TRITON_SPLIT_SEQUENCES * p.queries
    partial = functools.partial(torch.empty, rows, HEADS, TRITON_SEGMENTS, device="cuda")
    batch = p.query_starts, p.queries, p.lengths, p.longest
    options = SCALE, True, (-1, -1), p.table, 0, None, None, None  # causal, and nothing else
    split = TRITON_SPLIT_SEQUENCES, TRITON_SEGMENTS, partial(HEAD_SIZE), partial(), partial()

    def way(keys: Tensor, values: Tensor) -> Tensor:
        attend(p.q, keys, values, y, *batch, *options, *split)
        return y

    return Contender([way], p.copies)


def cudnn(p: Problem) -> Contender:
    """It has no pages, and the length is part of its shape, so a graph serves only one length."""
    tokens = torch.stack([p.tokens_of(sequence) for sequence in range(p.batch)])
    cache = torch.stack(tokens.transpose(1, 2).chunk(2, dim=3)).contiguous()
    q = p.q.unflatten(0, (p.batch, -1)).transpose(1, 2)

    def way(keys: Tensor, values: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            y = torch.nn.functional.scaled_dot_product_attention(
                q, keys, values, is_causal=p.queries > 1, enable_gqa=True
            )
        return y.transpose(1, 2)

    return Contender([way], [copy.unbind() for copy in cold_copies(cache)])
