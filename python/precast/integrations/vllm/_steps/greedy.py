"""Chooses a greedy batch's tokens with one call of `precast.sample`, in place of seven launches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from precast._operators.sampling.call import sample
from precast._spec.errors import UnsupportedError


def can_sample(runner: Any) -> bool:
    """Whether a pack has the kernels. Their lack would otherwise stop an engine that is serving."""
    try:
        _likeliest(torch.zeros(1, 256, dtype=runner.model_config.head_dtype, device=runner.device))
    except UnsupportedError:
        return False
    return True


def sample_greedily(
    theirs: Callable[..., Any], runner: Any, hidden: Tensor, batch: Any, grammar: Any
) -> Any:
    """Gives the sampler's output, and each request's counts of sampled and rejected tokens."""
    is_decoding = not batch.has_prefill and batch.num_tokens == batch.num_reqs
    if not is_decoding or grammar is not None or not _is_greedy(runner, batch.idx_mapping_np):
        return theirs(runner, hidden, batch, grammar)
    logits = runner.model_state.compute_sample_logits(hidden[: batch.num_reqs])
    tokens = _likeliest(logits)
    sampled, rejected = _counts(batch.num_reqs, logits.device)
    output = SamplerOutput(
        sampled_token_ids=tokens.view(-1, 1),
        logprobs_tensors=_scores(runner.sampler, logits, tokens, batch),
        num_nans=None,
        num_sampled=sampled,
        num_rejected=rejected,
    )
    return output, sampled, rejected


def _likeliest(logits: Tensor) -> Tensor:
    tokens: Tensor = sample(logits, logits.new_empty(len(logits), dtype=torch.int64))
    return tokens


def _is_greedy(runner: Any, requests: Any) -> bool:
    """Whether each token is the likeliest of the head's own logits, and nothing more is asked."""
    sampler = runner.sampler
    return (
        type(sampler) is Sampler
        and runner.batch_sharder is None
        and runner.masked_token_ids is None
        and sampler.trace_replay_state is None
        and not (sampler.compute_nans or sampler.return_sampling_mask)
        and not sampler.sampling_states.temperature.np[requests].any()
        and not sampler.needs_logits_processing[requests].any()
    )


def _scores(sampler: Any, logits: Tensor, tokens: Tensor, batch: Any) -> Any:
    if (asked := sampler.get_logprobs_dims(batch.idx_mapping_np)) is None:
        return None
    likeliest, named = asked
    return compute_topk_scores(
        logits,
        likeliest,
        tokens,
        logprob_token_ids_state=sampler.logprob_token_ids_state,
        expanded_idx_mapping=batch.expanded_idx_mapping,
        max_per_req_token_ids=named,
        logits_mode=sampler.logprobs_mode in ("raw_logits", "processed_logits"),
    )


@functools.cache
def _counts(requests: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Without drafts, vLLM only reads these."""
    ones = torch.ones(requests, dtype=torch.int32, device=device)
    return ones, torch.zeros_like(ones)
