"""Keeps a batch out of the graphs for decoding if its sequences may share new keys.

vLLM's prefix cache offers a page as soon as its last token is scheduled. So a prompt that starts in
some step may read a key that another sequence stores in that same step. One launch that both stores
and attends cannot order the two, and the graphs for decoding hold such launches. vLLM would replay
one for a prompt whose cached part lacks only one token.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def without_prompts(gather: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the runner's method that says whether a batch may replay such a graph."""

    @functools.wraps(gather)
    def call(runner: Any, *arguments: Any, **options: Any) -> tuple[Any, int | None]:
        batch, uniform_tokens = gather(runner, *arguments, **options)
        has_prompt = batch is not None and batch.has_prefill
        if has_prompt and len(batch.req_ids) > 1 and runner.cache_config.enable_prefix_caching:
            return batch._replace(decode_graph_eligible=False), None
        return batch, uniform_tokens

    return call


@functools.cache
def keep_prompts_out_of_decoding_graphs() -> None:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    GPUModelRunner.gather_batch_req_state = without_prompts(GPUModelRunner.gather_batch_req_state)
