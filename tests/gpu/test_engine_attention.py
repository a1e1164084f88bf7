"""Attention as vLLM, transformers and BitBLAS call it. The shared cases are in support/."""

import pytest

from support.decoder_kernels import formats_of
from support.gpu import torch

pytest.importorskip("transformers", minversion="5")

# isort: split
from precast.integrations.vllm._attention.layer import LayerAttention
from support.attention_batches import Format
from support.bitblas_attention_cases import *  # noqa: F403
from support.bitblas_attention_cases import flash_atten
from support.transformers_attention_cases import *  # noqa: F403
from support.transformers_attention_cases import DECODERS, MASKS, TOKENS, assert_near, twins
from support.vllm_attention_cases import *  # noqa: F403
from support.vllm_attention_cases import DECODING, Step, rotation_of

NEEDED = {
    Format("bfloat16", "bfloat16", 128),
    Format("bfloat16", "fp8_e4m3", 128),
    Format("bfloat16", "bfloat16", 64),
    Format("float16", "float16", 64),
}
pytestmark = pytest.mark.skipif(
    not NEEDED.issubset(formats_of("attention")), reason="the pack lacks attention's usual formats"
)


def test_a_graph_for_decoding_follows_vllms_tensors(device):
    """It is captured as vLLM does it, with every sequence on page 0."""
    step, layer = Step(device, DECODING), LayerAttention(0.1, read_ahead=True)
    rotation, q, k = rotation_of(step, step.batch.positions)
    changed = step.batch.lengths, step.batch.page_table, *step.cache[:2]
    saved = [tensor.clone() for tensor in changed]
    step.batch.lengths.fill_(1), step.batch.page_table.zero_()
    layer.append(*step.arguments(), rotation)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layer.append(*step.arguments(), rotation)
    for tensor, values in zip(changed, saved, strict=True):
        tensor.copy_(values)
    graph.replay()
    step.check(layer, q, k)


def test_a_transformers_model_never_waits_for_the_gpu_in_a_graph(device):
    ours, right = twins("gemma2", device, **DECODERS["gemma2"])
    tokens, mask = TOKENS.to(device), MASKS["none"].to(device)
    ours(tokens, mask, use_cache=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = ours(tokens, mask, use_cache=False)[0]
    mask.copy_(MASKS["left"])
    graph.replay()
    assert_near(found, right(tokens, mask)[0], mask.bool())


def test_flash_attens_latency_is_in_milliseconds():
    assert 1e-4 < flash_atten(layout="ntn").profile_latency() < 1
