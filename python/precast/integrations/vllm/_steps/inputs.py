"""Keeps a step's inputs for the next, while the same requests each decode one token.

vLLM would upload and fill six tensors anew, although they come out as they were.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from vllm.v1.worker.gpu.input_batch import combine_sampled_and_draft_tokens, prepare_pos_seq_lens

# By a runner's input buffers: the decoding batch that they hold, and its graph's descriptor.
_HELD: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()


def repeat_inputs(
    prepare: Callable[..., Any], runner: Any, scheduled: Any, requests: Any, graph: Any, loras: int
) -> Any:
    held, its_graph = _HELD.pop(runner.input_buffers, (None, None))
    if requests.has_prefill or requests.num_tokens != len(requests.req_ids):
        return prepare(runner, scheduled, requests, graph, loras)
    if its_graph == graph and np.array_equal(held.idx_mapping_np, requests.idx_mapping_np):
        batch = _advanced(held, runner, scheduled, requests)
    else:
        batch = prepare(runner, scheduled, requests, graph, loras)
    _HELD[runner.input_buffers] = batch, graph
    return batch


def forgetting(make_dummy: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the only other method that writes those buffers."""

    @functools.wraps(make_dummy)
    def call(*arguments: Any, **options: Any) -> Any:
        _HELD.clear()
        return make_dummy(*arguments, **options)

    return call


def _advanced(held: Any, runner: Any, scheduled: Any, requests: Any) -> Any:
    """Two of vLLM's kernels write all that does change: positions, lengths and tokens."""
    states, buffers = runner.req_states, runner.input_buffers
    prepare_pos_seq_lens(
        held.idx_mapping,
        held.query_start_loc,
        states.num_computed_tokens.gpu,
        buffers.positions,
        buffers.seq_lens,
    )
    logits_indices = combine_sampled_and_draft_tokens(
        buffers.input_ids,
        held.idx_mapping,
        states.last_sampled_tokens,
        held.query_start_loc,
        held.seq_lens,
        states.prefill_len.gpu,
        states.draft_tokens,
        held.cu_num_logits,
        held.num_reqs,
    )
    computed = states.num_computed_tokens_np[held.idx_mapping_np]
    lengths = np.zeros(held.num_reqs_after_padding, np.int32)
    lengths[: held.num_reqs] = computed + 1
    return replace(
        held,
        req_ids=requests.req_ids,
        logits_indices=logits_indices,
        num_computed_tokens_np=computed,
        seq_lens_cpu_upper_bound=torch.from_numpy(lengths),
        has_structured_output_reqs=scheduled.has_structured_output_requests,
    )
