"""One engine: python -m engines.worker JOB CHECKPOINT."""

from __future__ import annotations

import os
import statistics
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams

from engines.jobs import FOLDER_VARIABLE, KERNELS, Folder, Job, random_prompts
from engines.steps import describe_step

BATCHES, DECODED_AFTER, DECODED_TOKENS = (1, 16, 64), 128, 128
PREFILLS = {128: 15, 1024: 9, 4096: 3}  # how often a round times each length
ROUNDS, CHECKED_TOKENS = 3, 32
CACHED_TOKENS = 9 * 2048  # which the largest batch needs, with some to spare
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens"


class Engine:
    def __init__(self, job: Job, checkpoint: str, extension: str) -> None:
        cache_bytes = CACHED_TOKENS * job.shape.cache_bytes_per_token if job.is_timed else 2**28
        self._job, self._has_drafts = job, "speculative_config" in KERNELS[job.kernels]
        self.llm = LLM(
            checkpoint,
            skip_tokenizer_init=True,
            gpu_memory_utilization=0.05,  # only checked against what is free
            kv_cache_memory_bytes=cache_bytes,
            max_num_seqs=max(BATCHES),
            max_num_batched_tokens=8192,
            disable_log_stats=not self._has_drafts,
            worker_extension_cls=extension,
            **{"enable_prefix_caching": False} | KERNELS[job.kernels],
        )

    def generate(self, prompts: list[list[int]], count: int, **options: Any) -> list[Any]:
        greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **options)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return list(self.llm.generate(requests, greedy, use_tqdm=False))

    def seconds(self, batch: int, length: int, count: int) -> float:
        prompts = random_prompts([length] * batch)
        began = time.perf_counter()
        self.generate(prompts, count)
        return time.perf_counter() - began

    def answers(self) -> dict[str, Any]:
        """One prompt alone and then the others together, so that both kinds of kernel run."""
        prompts = self._job.checked_prompts
        options = {"logprobs": 0, "allowed_token_ids": self._job.allowed_tokens}
        replies = self.generate(prompts[:1], CHECKED_TOKENS, **options)
        replies += self.generate(prompts[1:], CHECKED_TOKENS, **options)
        outputs = [reply.outputs[0] for reply in replies]
        steps = [zip(output.token_ids, output.logprobs, strict=True) for output in outputs]
        found: dict[str, Any] = {
            "tokens": [list(output.token_ids) for output in outputs],
            "logprobs": [[step[token].logprob for token, step in answer] for answer in steps],
        }
        if cached := sum(reply.num_cached_tokens for reply in replies):
            found["cached_tokens"] = cached
        if self._has_drafts:
            counts = (metric for metric in self.llm.get_metrics() if metric.name == _ACCEPTED)
            found["accepted_drafts"] = sum(count.value for count in counts)
        return found

    def tokens_per_second(self, batch: int) -> float:
        first = self.seconds(batch, DECODED_AFTER, 1)
        whole = self.seconds(batch, DECODED_AFTER, 1 + DECODED_TOKENS)
        return batch * DECODED_TOKENS / (whole - first)

    def layers_ms(self, batch: int) -> float:
        """The GPU's own time for a step's layers, without the head, the sampling and the host."""
        self.llm.collective_rpc("begin_timing_graphs")
        try:
            self.seconds(batch, DECODED_AFTER, DECODED_TOKENS)
        finally:
            (times,) = self.llm.collective_rpc("end_timing_graphs")
        return float(statistics.median(times))

    def host_us(self, batch: int) -> dict[str, float]:
        """The host's time in each part of a decoding step."""
        self.llm.collective_rpc("begin_timing_host")
        try:
            self.seconds(batch, DECODED_AFTER, DECODED_TOKENS // 2)
        finally:
            (medians,) = self.llm.collective_rpc("end_timing_host")
        return dict(medians)

    def step_kernels(self, batch: int) -> list[str]:
        self.llm.collective_rpc("begin_listing_kernels")
        try:
            self.seconds(batch, DECODED_AFTER, DECODED_TOKENS)
        finally:
            (kernels,) = self.llm.collective_rpc("end_listing_kernels")
        return describe_step(kernels)


def time_parts(engine: Engine, folder: Folder) -> None:
    """The GPU and the host work at once, so a step takes as long as the slower of the two."""
    try:
        folder.record(layers_ms={batch: engine.layers_ms(batch) for batch in BATCHES})
        folder.record(host_us={batch: engine.host_us(batch) for batch in BATCHES})
    except Exception:  # The other figures are still wanted.
        traceback.print_exc()


def list_kernels(engine: Engine, folder: Folder) -> None:
    """It comes last, since a process that has been profiled launches more slowly."""
    try:
        folder.record(step_kernels={batch: engine.step_kernels(batch) for batch in BATCHES})
    except Exception:  # The other figures are still wanted.
        traceback.print_exc()


def time_in_turns(engine: Engine, folder: Folder) -> None:
    """The figures are recorded after each round, since time may run out before the last."""
    rates: dict[int, list[float]] = {batch: [] for batch in BATCHES}
    prefills: dict[int, list[float]] = {length: [] for length in PREFILLS}
    for batch in BATCHES:
        engine.seconds(batch, DECODED_AFTER, 8)
    for length in PREFILLS:
        engine.seconds(1, length, 1)
    for round in range(ROUNDS):
        with folder.alone(f"round {round}"):
            for batch in BATCHES:
                rates[batch].append(engine.tokens_per_second(batch))
            for length, repeats in PREFILLS.items():
                prefills[length] += [engine.seconds(1, length, 1) * 1e3 for _ in range(repeats)]
            folder.record(
                rounds=round + 1,
                tokens_per_second={batch: statistics.median(rates[batch]) for batch in BATCHES},
                prefill_ms={length: statistics.median(prefills[length]) for length in PREFILLS},
            )
            if round == 0:
                time_parts(engine, folder)
    with folder.alone("listing"):
        list_kernels(engine, folder)


def main() -> None:
    job, folder = Job.parse(sys.argv[1]), Folder(Path(os.environ[FOLDER_VARIABLE]))
    while not Path(sys.argv[2]).exists():  # It is written while the engines import vLLM.
        time.sleep(0.1)
    engine = Engine(job, sys.argv[2], "engines.hooks.Extension")
    folder.record(**engine.answers())
    if job.is_timed:
        time_in_turns(engine, folder)
    folder.mark("done")


if __name__ == "__main__":
    main()
